#include "app/command_line.h"

#include <cmath>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/strategy/hardware.h"
#include "engine/strategy/strategy.h"
#include "kernels/cpu/cpu_backend.h"

namespace ringfold::cli {
namespace {

using CLI::App;
using CLI::Option;

constexpr int kMaxWorkers = 4096;
constexpr int kMaxInt = std::numeric_limits<int>::max();

CLI::IsMember OneOf(const std::vector<std::string>& choices) { return CLI::IsMember(choices); }
CLI::IsMember Strategies() { return OneOf({Strategy::kNames.begin(), Strategy::kNames.end()}); }
CLI::IsMember FloatTypes() { return OneOf({"float32", "float16", "bfloat16"}); }

// A decimal count, perhaps with K, M, G or T for a power of 1024, as in 128K or 4GiB.
CLI::Validator Count(int64_t least) {
  return {
      [least](std::string& text) -> std::string {
        const size_t digits = text.find_first_not_of("0123456789");
        std::string unit =
            digits == std::string::npos ? "" : absl::AsciiStrToUpper(text.substr(digits));
        if (unit.size() == 3 && unit.ends_with("IB")) unit.resize(1);
        const size_t power =
            unit.empty() ? 0 : (unit.size() == 1 ? std::string_view("KMGT").find(unit) + 1 : 0);
        int64_t count = 0;
        if (!absl::SimpleAtoi(text.substr(0, digits), &count) || (power == 0 && !unit.empty()) ||
            __builtin_mul_overflow(count, int64_t{1} << (10 * power), &count) || count < least) {
          return absl::StrCat(Quote(text), " is not a whole number from ", least,
                              " up, such as 4096, 128K or 4GiB");
        }
        text = absl::StrCat(count);
        return "";
      },
      ""};
}

// CLI11 would take an empty value for none, and a NaN for a number within any range.
CLI::Validator Number(double above = -std::numeric_limits<double>::infinity()) {
  return {[above](const std::string& text) -> std::string {
            double value = 0;
            if (absl::SimpleAtod(text, &value) && std::isfinite(value) && value > above) return "";
            return absl::StrCat(Quote(text), " is not a finite number",
                                std::isfinite(above) ? absl::StrCat(" above ", above) : "");
          },
          ""};
}

// CLI11 would wrap a negative number round, and take one with a leading zero for octal.
CLI::Validator Whole(uint64_t least = 0, uint64_t most = std::numeric_limits<uint64_t>::max()) {
  return {[least, most](std::string& text) -> std::string {
            uint64_t value = 0;
            if (!absl::SimpleAtoi(text, &value) || value < least || value > most)
              return absl::StrCat(Quote(text), " is not a whole number from ", least, " to ", most);
            text = absl::StrCat(value);
            return "";
          },
          ""};
}

CLI::Validator NotEmpty() {
  return {
      [](const std::string& text) { return std::string(text.empty() ? "the value is empty" : ""); },
      ""};
}

Option* AddSeconds(App& app, const std::string& name, auto& seconds, const std::string& help) {
  return app.add_option(name, seconds, help)->type_name("SECONDS")->check(Number(0));
}

std::vector<Option*> AddDevice(App& app, DeviceFlags& flags) {
  return {app.add_option("--backend", flags.backend, "What the workers compute on")
              ->check(OneOf({"auto", "cpu", "cuda"})),
          app.add_option("--gpus", flags.gpus, "Each worker's GPU (default: 0, 1 and so on)")
              ->type_name("A,B")
              ->delimiter(',')
              ->allow_extra_args(false)
              ->transform(Whole(0, kMaxWorkers))
              ->default_str(""),
          app.add_option("--kernel", flags.kernel,
                         "On GPUs: force our own attention kernel, or cuDNN's")
              ->check(OneOf({"auto", "ringfold", "cudnn"})),
          app.add_option("--threads", flags.threads,
                         "Compute threads of each CPU worker (default: the cores, shared out)")
              ->transform(Whole(1, cpu::kMaxThreads))
              ->default_str("")};
}

Option* AddFile(App& app, const std::string& name, std::string& path, const std::string& help) {
  return app.add_option(name, path, help)->type_name("FILE")->check(NotEmpty());
}

std::vector<Option*> AddWorkers(App& app, GroupFlags& flags, const std::string& help, int least) {
  Option* workers = app.add_option("--workers", flags.workers, help)
                        ->transform(Whole(least, kMaxWorkers))
                        ->default_str("");
  std::vector<Option*> options = AddDevice(app, flags.device);
  options.push_back(workers);
  options.push_back(
      app.add_option("--memory-limit", flags.memory_limit,
                     "Workspace of each worker, as in 4GiB (default: 80% of memory, shared out)")
          ->type_name("SIZE")
          ->transform(Count(1)));
  return options;
}

std::vector<Option*> AddGroup(App& app, GroupFlags& flags, int least_workers = 1) {
  std::vector<Option*> options = AddWorkers(
      app, flags, "Worker processes (default: one for each GPU, or 2 on CPUs)", least_workers);
  options.push_back(
      app.add_option("--hardware", flags.hardware,
                     absl::StrCat("The rates that auto chooses by: local (measured at start-up), ",
                                  kHardwareNames, ", or a JSON file"))
          ->type_name("PROFILE"));
  return options;
}

void AddJoinSecret(App& app, std::string& path) {
  AddFile(app, "--join-secret-file", path,
          "The secret that all hosts of the group share (default: $RINGFOLD_JOIN_SECRET)");
}

std::vector<Option*> AddCredentials(App& app, CredentialFlags& flags) {
  app.option_defaults()->group("Credentials");
  Option* tls = app.add_flag("--tls", flags.tls, "Use TLS, trusting the system's roots");
  Option* ca = AddFile(app, "--tls-ca", flags.tls_ca, "Use TLS, trusting these roots");
  Option* cert =
      AddFile(app, "--tls-cert", flags.tls_cert, "Use mutual TLS, with this certificate");
  Option* key = AddFile(app, "--tls-key", flags.tls_key, "Its key")->needs(cert);
  cert->needs(key);
  return {
      tls,
      ca,
      cert,
      key,
      app.add_option("--tls-server-name", flags.tls_server_name,
                     "The name in the server's certificate (default: its host)")
          ->type_name("NAME")
          ->check(NotEmpty()),
      AddFile(app, "--token-file", flags.token_file, "A bearer token (default: $RINGFOLD_TOKEN)")};
}

void AddTls(App& app, AccessOptions& access) {
  Option* cert =
      AddFile(app, "--tls-cert", access.tls_cert, "Serve TLS with this certificate chain");
  cert->needs(AddFile(app, "--tls-key", access.tls_key, "Its key")->needs(cert));
  AddFile(app, "--tls-client-ca", access.tls_client_ca,
          "Let in only clients with a certificate from these roots")
      ->needs(cert);
}

void AddShards(App& app, ShardFlags& flags) {
  app.add_option("--shard-listen", flags.listen,
                 "Where workers take shards straight from clients: each at PORT plus its slot, or "
                 "at a free one for 0; or off (default: off, unless the group is on loopback)")
      ->type_name("HOST:PORT");
  app.add_option("--advertise", flags.advertise,
                 "The name or address at which clients reach this very host")
      ->type_name("HOST")
      ->check(NotEmpty());
}

void AddTarget(App& app, TargetFlags& flags) {
  app.option_defaults()->group("Server");
  Option* server = app.add_option("--server", flags.server,
                                  "The server to call (default: start a private group)")
                       ->type_name("HOST:PORT")
                       ->check(NotEmpty());
  app.add_option("--retries", flags.retries, "Further attempts while the server is unavailable")
      ->transform(Whole(0, kMaxInt));
  AddSeconds(app, "--timeout", flags.timeout, "Give up on a call after this long (default: never)");
  app.add_flag("--direct", flags.direct,
               "Stream tensors straight to the workers, if they can be reached")
      ->needs(server);
  for (Option* option : AddCredentials(app, flags.credentials)) option->needs(server);
  app.option_defaults()->group("Private group, without --server");
  for (Option* option : AddGroup(app, flags.group)) option->excludes(server);
}

void AddLog(App& app, LogOptions& flags) {
  app.option_defaults()->group("Logs, on stderr");
  app.add_option("--log-level", flags.level, "The least that is logged")
      ->check(OneOf({"debug", "info", "warning", "error"}));
  app.add_option("--log-format", flags.format, "json is one object to a line")
      ->check(OneOf({"text", "json"}));
}

void AddFormat(App& app, FormatFlags& flags) {
  app.option_defaults()->group("Layout");
  app.add_option("--layout", flags.layout, "Axes of q, k, v and out: batch, sequence, heads, dim")
      ->check(OneOf({"bshd", "bhsd"}));
  app.add_option("--lse-layout", flags.lse_layout,
                 "Axes of lse; padded is [sequences, heads, longest], for packed input")
      ->check(OneOf({"bhs", "bsh", "padded"}));
  app.add_option("--lse-base", flags.lse_base, "The base of lse's logarithm")
      ->check(OneOf({"e", "2"}));
  app.add_option("--out-dtype", flags.out_dtype, "The type of out (default: that of the inputs)")
      ->check(FloatTypes());
}

void AddAttention(App& app, AttentionFlags& flags) {
  app.add_option("--ulysses-degree", flags.ulysses_degree,
                 "For hybrid: workers to a Ulysses team, a divisor of all the workers")
      ->transform(Whole(1, kMaxWorkers))
      ->default_str("");
  app.option_defaults()->group("Attention");
  app.add_flag("--causal", flags.causal, "A query sees no key ahead of it");
  app.add_option("--scale", flags.scale, "Multiplies dot(q, k) (default: 1/sqrt(head size))")
      ->check(Number());
  app.add_option("--window", flags.window,
                 "A query sees L keys behind it and R ahead; -1 is unbounded")
      ->type_name("L,R");
  app.add_option("--diagonal", flags.diagonal,
                 "The key that lines up with a query: bottom-right, top-left, valid-end, or an "
                 "offset to add to the query's index");
  app.add_option("--softcap", flags.softcap, "Above 0, scores become C * tanh(score / C)")
      ->type_name("C")
      ->check(Number());
  app.add_option("--dropout", flags.dropout, "The probability that a weight is dropped")
      ->type_name("P")
      ->check(Number());
  app.add_option("--seed", flags.seed, "Decides which weights are dropped (default: a new one)")
      ->type_name("N")
      ->transform(Whole());
  AddFormat(app, flags.format);
}

void AddShape(App& app, ShapeFlags& flags) {
  Option* input = app.add_option("input", flags.input, "A safetensors file, in place of a shape")
                      ->check(NotEmpty());
  const auto add = [&](const char* name, auto& value, const char* help) {
    app.add_option(name, value, help)
        ->type_name("N")
        ->transform(Count(0))
        ->excludes(input)
        ->group("Shape");
  };
  add("--batch", flags.batch, "Sequences");
  add("--tokens", flags.tokens, "Queries in each sequence, as in 128K");
  add("--kv-tokens", flags.kv_tokens, "Keys in each sequence (default: --tokens)");
  add("--heads", flags.heads, "Query heads");
  add("--kv-heads", flags.kv_heads, "Key and value heads (default: --heads)");
  add("--head-dim", flags.head_dim, "The size of a query and of a key");
  add("--value-dim", flags.value_dim, "The size of a value (default: --head-dim)");
  app.add_option("--documents", flags.documents, "The lengths of packed sequences, as in 8K,500")
      ->type_name("N,N...")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(Count(0))
      ->excludes(input, "--batch", "--tokens", "--kv-tokens")
      ->default_str("")
      ->group("Shape");
  app.add_option("--dtype", flags.dtype, "The type of q, k and v")
      ->check(FloatTypes())
      ->excludes(input)
      ->group("Shape");
}

void AddOutput(App& app, OutputFlags& flags) {
  app.add_option("-o,--output", flags.path, "The safetensors file for the results")
      ->type_name("FILE")
      ->required();
  app.add_option("--trace", flags.trace, "Write the measured timeline, for Perfetto")
      ->type_name("FILE")
      ->check(NotEmpty());
  app.add_flag("--json", flags.json, "Print the call's summary as JSON on stdout");
  app.add_flag("-q,--quiet", flags.quiet, "Print no progress and no summary on stderr");
}

void Declare(App& app, ServeFlags& flags) {
  app.description("Run a coordinator and its workers");
  app.footer(
      "Once the group can serve, the first line on stdout is\n  ready grpc=HOST:PORT "
      "metrics=HOST:PORT\n"
      "SIGTERM or Ctrl-C drains; a second one stops at once.");
  AddGroup(app, flags.group, /*least_workers=*/0);
  app.option_defaults()->group("Listeners (port 0 picks a free one)");
  app.add_option("--listen", flags.listen, "For gRPC")->type_name("HOST:PORT");
  app.add_option("--metrics-listen", flags.metrics_listen, "For /metrics, /healthz and /readyz")
      ->type_name("HOST:PORT")
      ->check(NotEmpty());
  app.option_defaults()->group("Several hosts");
  app.add_option("--world-size", flags.world_size,
                 "Workers in all; those beyond --workers come from `ringfold worker`")
      ->transform(Whole(1, kMaxWorkers));
  app.add_option("--join-listen", flags.join_listen, "For those workers (default: 127.0.0.1:7466)")
      ->type_name("HOST:PORT");
  AddJoinSecret(app, flags.join_secret_file);
  app.option_defaults()->group("Access (the files are read again when they change)");
  AccessOptions& access = flags.access;
  AddTls(app, access);
  AddFile(app, "--token-file", access.token_file,
          "Let in only calls with one of these bearer tokens, one to a line");
  app.add_flag("--allow-unauthenticated", access.allow_unauthenticated,
               "Let --listen go beyond loopback, where anyone who reaches it can call");
  app.option_defaults()->group("Ways round the coordinator");
  AddShards(app, flags.shards);
  app.add_option("--shared-memory", flags.shared_memory,
                 "Take tensors from clients' regions in this folder, such as /dev/shm")
      ->type_name("FOLDER")
      ->check(CLI::ExistingDirectory.description(""));
  app.option_defaults()->group("Load and faults");
  AddSeconds(app, "--context-ttl", flags.context_ttl, "Drop a context that is idle for this long");
  app.add_option("--max-waiting", flags.max_waiting, "Requests that may wait for memory")
      ->transform(Whole(0, 1 << 16));
  AddSeconds(app, "--stall-timeout", flags.stall_timeout,
             "Drop a client that moves under 64 KiB in this long");
  app.add_option("--heartbeat-timeout", flags.heartbeat_timeout,
                 "Replace a worker that is silent for this long")
      ->type_name("SECONDS")
      ->check(Number(1));
  app.add_option("--progress-timeout", flags.progress_timeout,
                 "Form the group anew if no kernel or transfer advances for this long")
      ->type_name("SECONDS")
      ->check(Number(1));
  AddSeconds(app, "--drain-timeout", flags.drain_timeout,
             "How long running calls get to finish on SIGTERM");
  AddLog(app, flags.log);
}

void Declare(App& app, WorkerFlags& flags) {
  app.description("Add this host's workers to a coordinator's group");
  app.footer(
      "It waits for the coordinator, joins again after a fault or a restart, and restarts its\n"
      "workers. SIGTERM or Ctrl-C lets running calls finish; a second one stops at once.");
  app.add_option("--join", flags.join, "The coordinator's --join-listen")
      ->type_name("HOST:PORT")
      ->required();
  AddJoinSecret(app, flags.join_secret_file);
  app.add_option(
         "--data-listen", flags.data_listen,
         "The address of this host that the coordinator should call (default: the one it sees)")
      ->type_name("HOST")
      ->check(NotEmpty());
  AddShards(app, flags.shards);
  AddTls(app, flags.access);
  AddWorkers(app, flags.group, "Worker processes (default: one for each GPU, or 1 on CPUs)", 1);
  AddSeconds(app, "--drain-timeout", flags.drain_timeout,
             "How long running calls get to finish on SIGTERM");
  AddLog(app, flags.log);
}

void Declare(App& app, RankFlags& flags) {
  app.description("One worker process, as serve and worker start them. Not for use by hand")
      ->group("");
  app.add_option("--join", flags.join)->required();
  app.add_option("--data-listen", flags.data_listen);
  AddShards(app, flags.shards);
  AddTls(app, flags.access);
  app.add_flag("--local", flags.local);
  app.add_flag("--loopback-only", flags.loopback_only);
  app.add_flag("--no-reservation", flags.no_reservation);
  app.add_option("--slot", flags.slot)->transform(Whole(0, kMaxWorkers));
  app.add_option("--memory-limit", flags.memory_limit)->transform(Count(1))->required();
  AddDevice(app, flags.device);
  AddLog(app, flags.log);
}

void Declare(App& app, SelftestFlags& flags) {
  app.description("Check the kernels and an exchange, as workers do before they serve");
  AddGroup(app, flags.group);
}

void Declare(App& app, AttendFlags& flags) {
  app.description("Compute attention over the tensors in a file");
  app.footer(
      "The file holds q, k and v and, if wanted, cu_seqlens_q, cu_seqlens_k, position_ids, "
      "kv_valid_length, key_mask, attn_mask, alibi_slopes and sinks.\n\nExample:\n  ringfold "
      "attend in.safetensors "
      "-o out.safetensors --causal");
  app.add_option("input", flags.input, "A safetensors file")->required();
  AddOutput(app, flags.output);
  app.add_option("--strategy", flags.strategy, "How the work is spread")->check(Strategies());
  AddAttention(app, flags.attention);
  AddTarget(app, flags.target);
}

void Declare(App& app, BackwardFlags& flags) {
  Declare(app, static_cast<AttendFlags&>(flags));
  app.description("Compute the gradients of attention");
  app.footer(
      "The file holds attend's inputs, its results out and lse, and dout. Give attend's options "
      "again.\n"
      "The output holds dq, dk and dv and, with sinks, dsinks.");
}

void Declare(App& app, MergeFlags& flags) {
  app.description("Combine results for the same queries over disjoint keys");
  app.footer(
      "The layout options describe the inputs and the output alike.\n\nExample:\n"
      "  ringfold merge a.safetensors b.safetensors -o out.safetensors");
  app.add_option("inputs", flags.inputs, "Safetensors files, each with out and lse")
      ->required()
      ->default_str("");
  AddOutput(app, flags.output);
  app.add_option("--row-offsets", flags.row_offsets,
                 "For inputs that cover only some rows: the row at which each begins")
      ->type_name("A,B")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(Count(0))
      ->default_str("");
  app.add_option("--rows", flags.rows, "The result's rows (default: as far as the inputs reach)")
      ->transform(Count(0));
  AddFormat(app, flags.format);
  AddTarget(app, flags.target);
  app.get_option("--direct")->group("");  // Hidden, but kept so that its refusal can say why.
}

void Declare(App& app, StatusFlags& flags) {
  app.description("Show a server's state and workers");
  app.add_option("--server", flags.server, "The server to ask")
      ->type_name("HOST:PORT")
      ->check(NotEmpty());
  AddSeconds(app, "--timeout", flags.timeout, "Give up after this long");
  app.add_flag("--json", flags.json, "Print JSON");
  AddCredentials(app, flags.credentials);
}

void Declare(App& app, PlanFlags& flags) {
  app.description("Predict each strategy's time, traffic and memory, without a server");
  app.footer(
      "Example:\n  ringfold plan --tokens 1M --heads 32 --kv-heads 8 --causal --workers 64 "
      "--hardware h100-infiniband");
  AddGroup(app, flags.group);
  app.add_option("--strategy", flags.strategy, "Show only this one")->check(Strategies());
  app.add_option("--trace", flags.trace, "Write the chosen plan's predicted timeline, for Perfetto")
      ->type_name("FILE")
      ->check(NotEmpty());
  app.add_flag("--backward", flags.backward, "Plan the backward pass");
  app.add_flag("--verify", flags.verify, "Also prove the schedules correct");
  app.add_flag("--json", flags.json, "Print JSON");
  AddShape(app, flags.shape);
  AddAttention(app, flags.attention);
}

void Declare(App& app, BenchFlags& flags) {
  app.description("Time the strategies on one request, taking turns");
  app.footer("Example:\n  ringfold bench --tokens 8K --causal --strategies zigzag,ulysses");
  app.add_option("--strategies", flags.strategies, "Which to time")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(Strategies())
      ->default_str("all");
  app.add_flag("--backward", flags.backward, "Time the backward pass");
  app.add_option("--repeats", flags.repeats, "Timed calls of each; the median is shown")
      ->transform(Whole(1, 1 << 20));
  app.add_flag("--json", flags.json, "Print JSON");
  AddShape(app, flags.shape);
  AddAttention(app, flags.attention);
  AddTarget(app, flags.target);
  app.add_flag("--context", flags.context, "Keep the keys in a context, and time steps on it")
      ->excludes("input", "--strategies", "--backward", "--batch", "--documents", "--layout");
}

template <typename Flags>
void AddCommand(App& program, const std::string& name, Command& chosen) {
  const auto flags = std::make_shared<Flags>();
  App& app = *program.add_subcommand(name);
  Declare(app, *flags);
  app.callback([flags, &chosen] { chosen = *flags; });
}

}  // namespace

Command ParseCommandLine(int argc, char** argv) {
  App program("Exact attention over sequences too long for one device.", "ringfold");
  program.option_defaults()->always_capture_default();
  program.get_formatter()->enable_footer_formatting(false);
  program.require_subcommand(0, 1);
  program.set_version_flag("--version", absl::StrCat("ringfold ", kVersion));
  program.failure_message([](const App*, const CLI::Error& error) {
    return absl::StrCat("ringfold: ", absl::Utf8SafeCEscape(error.what()),
                        "\nRun with --help to see the options.\n");
  });

  Command command;
  AddCommand<ServeFlags>(program, "serve", command);
  AddCommand<WorkerFlags>(program, "worker", command);
  AddCommand<AttendFlags>(program, "attend", command);
  AddCommand<BackwardFlags>(program, "backward", command);
  AddCommand<MergeFlags>(program, "merge", command);
  AddCommand<StatusFlags>(program, "status", command);
  AddCommand<PlanFlags>(program, "plan", command);
  AddCommand<BenchFlags>(program, "bench", command);
  AddCommand<SelftestFlags>(program, "selftest", command);
  AddCommand<RankFlags>(program, "rank", command);
  program.footer("Exit status: 0 for success, 2 for invalid input or usage, 1 for anything else.");
  try {
    program.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return Exit{program.exit(error) == 0 ? 0 : kUsageExit};
  }
  if (!std::holds_alternative<Exit>(command)) return command;
  std::cerr << program.help();
  return Exit{kUsageExit};
}

}  // namespace ringfold::cli

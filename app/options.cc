#include "app/options.h"

#include <cmath>
#include <string_view>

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

constexpr int kMaxInt = std::numeric_limits<int>::max();

CLI::IsMember OneOf(const std::vector<std::string>& choices) { return CLI::IsMember(choices); }
CLI::IsMember FloatTypes() { return OneOf({"float32", "float16", "bfloat16"}); }

}  // namespace

CLI::IsMember Strategies() { return OneOf({Strategy::kNames.begin(), Strategy::kNames.end()}); }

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
CLI::Validator Number(double above) {
  return {[above](const std::string& text) -> std::string {
            double value = 0;
            if (absl::SimpleAtod(text, &value) && std::isfinite(value) && value > above) return "";
            return absl::StrCat(Quote(text), " is not a finite number",
                                std::isfinite(above) ? absl::StrCat(" above ", above) : "");
          },
          ""};
}

// CLI11 would wrap a negative number round, and take one with a leading zero for octal.
CLI::Validator Whole(uint64_t least, uint64_t most) {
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

std::vector<Option*> AddGroup(App& app, GroupFlags& flags, int least_workers) {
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
          "The secret that the group's hosts, and its replicas, share (default: "
          "$RINGFOLD_JOIN_SECRET)");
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
  Option* server =
      app.add_option(
             "--server", flags.server,
             "The server, or replicas as A,B or dns:///HOST:PORT (default: start a private group)")
          ->type_name("HOST:PORT")
          ->check(NotEmpty());
  app.add_option("--retries", flags.retries,
                 "Further attempts while the server is unavailable (default: 6, and up to 5 "
                 "minutes while its group forms)")
      ->transform(Whole(0, kMaxInt));
  app.add_option("--label", flags.label,
                 "What the server's status, log and traces know the call by")
      ->needs(server);
  AddSeconds(app, "--timeout", flags.timeout, "Give up on a call after this long (default: never)");
  Option* path = app.add_option("--path", flags.path, "How large tensors travel")
                     ->check(OneOf({kPathNames.begin(), kPathNames.end()}));
  app.add_flag_callback(
         "--direct", [&] { flags.path = "direct"; }, "The same as --path direct")
      ->needs(server)
      ->excludes(path);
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
  app.add_option("--block-size", flags.block_size,
                 "The queries and keys in a block of block_mask, or one number for both")
      ->type_name("Q,K")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(Count(1));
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
  app.add_option("--mask", flags.mask, "A safetensors file with more tensors, such as block_mask")
      ->type_name("FILE")
      ->check(NotEmpty())
      ->group("Shape");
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

}  // namespace ringfold::cli

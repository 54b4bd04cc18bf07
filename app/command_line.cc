#include "app/command_line.h"

#include <iostream>
#include <memory>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "app/options.h"
#include "engine/base/util.h"

namespace ringfold::cli {
namespace {

constexpr char kServerHelp[] = "The server, or replicas as A,B or dns:///HOST:PORT";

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
  AddFile(app, "--operator-token-file", access.operator_token_file,
          "Tokens that also see and cancel every caller's calls");
  app.add_flag("--allow-unauthenticated", access.allow_unauthenticated,
               "Let --listen go beyond loopback, where anyone who reaches it can call");
  app.option_defaults()->group("Ways round the coordinator");
  AddShards(app, flags.shards);
  app.add_option("--shared-memory", flags.shared_memory,
                 "Also take regions that are files in this folder, such as /dev/shm; or off")
      ->type_name("FOLDER")
      ->check(CLI::Validator(
          [](std::string& text) { return text == "off" ? "" : CLI::ExistingDirectory(text); }, ""));
  app.option_defaults()->group("Keeping contexts");
  app.add_option("--hand-over-to", flags.hand_over_to,
                 "Move them there on stopping: another replica's --hand-over-listen or, with no "
                 "secret, its "
                 "--listen on loopback")
      ->type_name("HOST:PORT")
      ->check(NotEmpty());
  app.add_option("--hand-over-listen", flags.hand_over_listen,
                 "Take the contexts of replicas that have the join secret")
      ->type_name("HOST:PORT")
      ->check(NotEmpty());
  app.add_option("--state-dir", flags.state_dir,
                 "Keep them here too, for the next start after a stop or a crash")
      ->type_name("FOLDER")
      ->check(NotEmpty());
  app.add_flag("--no-copies", flags.no_copies,
               "Keep nothing on other hosts: twice the room, but a lost host loses contexts");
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
             "How long running calls and contexts get on SIGTERM");
  AddLog(app, flags.log);
  AddSeconds(app, "--slow-step", flags.slow_step,
             "Log each step of a context that takes this long");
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
         "This host's address, for clients' shards (default: the one that the coordinator sees)")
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
  app.add_option("--copy-limit", flags.copy_limit)->transform(Count(1));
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
      "kv_valid_length, key_mask, attn_mask, block_mask, block_patterns,\nkey_indices, "
      "alibi_slopes and sinks.\n\nExample:\n  ringfold "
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
  // Hidden, but kept so that their refusal can say why.
  for (const char* name : {"--path", "--direct"}) app.get_option(name)->group("");
}

void AddServer(App& app, ServerFlags& flags) {
  app.add_option("--server", flags.server, kServerHelp)->type_name("HOST:PORT")->check(NotEmpty());
  AddSeconds(app, "--timeout", flags.timeout, "Give up after this long");
  AddCredentials(app, flags.credentials);
}

void Declare(App& app, StatusFlags& flags) {
  app.description("Show a server's state, workers and calls");
  app.footer("It lists this credential's calls or, with an operator's token, all of them.");
  app.add_flag("--json", flags.json,
               "Print JSON: with --follow or several replicas, an object to a line");
  Option* follow =
      app.add_flag("-f,--follow", flags.follow, "Show it again and again, until Ctrl-C");
  app.add_option("--interval", flags.interval, "How often")
      ->type_name("SECONDS")
      ->check(Number(0.01))
      ->needs(follow);
  AddServer(app, flags);
}

void Declare(App& app, CancelFlags& flags) {
  app.description("End a call that status lists");
  app.add_option("id", flags.id, "Its id")->required();
  AddServer(app, flags);
}

void Declare(App& app, ContextsFlags& flags) {
  app.description("List, drop, save and load a server's contexts");
  app.require_subcommand(0, 1)->fallthrough();
  const auto add = [&](ContextsFlags::Action action, const char* name, const char* help) {
    return app.add_subcommand(name, help)->callback([&flags, action] { flags.action = action; });
  };
  add(ContextsFlags::kList, "list", "Show those of this credential (the default)");
  add(ContextsFlags::kDrop, "drop", "Free some")
      ->add_option("ids", flags.ids, "Their ids")
      ->required()
      ->default_str("");
  App* save = add(ContextsFlags::kSave, "save", "Write one to a safetensors file");
  save->add_option("id", flags.ids, "Its id")->required()->expected(1)->default_str("");
  save->add_option("-o,--output", flags.path, "The file")->required()->type_name("FILE");
  add(ContextsFlags::kLoad, "load", "Make one from such a file, and print its id")
      ->add_option("file", flags.path, "The file")
      ->required();
  app.add_option("--server", flags.target.server, kServerHelp)
      ->type_name("HOST:PORT")
      ->default_str(kDefaultAddress);
  AddSeconds(app, "--timeout", flags.target.timeout,
             "Give up on a call after this long (default: never)");
  app.add_flag("--json", flags.json, "Print JSON");
  AddCredentials(app, flags.target.credentials);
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
  app.add_option("--svg", flags.svg, "Draw the visible pairs, and each rank's share of them")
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
  AddCommand<CancelFlags>(program, "cancel", command);
  AddCommand<ContextsFlags>(program, "contexts", command);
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

// The serve, worker, rank and selftest commands.

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "app/commands.h"
#include "app/credentials.h"
#include "app/devices.h"
#include "app/groups.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "server/group/supervisor.h"
#include "server/rpc/listener.h"
#include "server/worker/worker.h"

namespace ringfold::cli {
namespace {

// Takes SIGINT and SIGTERM as requests to stop. Make it before any thread is started.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  void Await() const {
    int signal = 0;
    sigwait(&signals_, &signal);
  }

  // As a KeepWaiting.
  absl::Status operator()() const {
    const timespec now{};
    return sigtimedwait(&signals_, nullptr, &now) > 0 ? absl::CancelledError("stopped by a signal")
                                                      : absl::OkStatus();
  }

 private:
  sigset_t signals_{};
};

absl::Status AddRemoteWorkers(const ServeFlags& flags, ServerOptions& options) {
  options.world = flags.world_size.value_or(options.workers);
  if (options.world < std::max(options.workers, 1)) {
    return flags.world_size ? Invalid("--world-size is ", options.world, "; expected at least the ",
                                      options.workers, " of --workers")
                            : Invalid("--workers is 0, which needs --world-size");
  }
  const bool has_remote = options.world > options.workers,
             has_replicas = !flags.hand_over_to.empty() || !flags.hand_over_listen.empty();
  if (!flags.world_size &&
      (flags.join_listen || (!flags.join_secret_file.empty() && !has_replicas)))
    return Invalid(
        "--join-listen and --join-secret-file go with --world-size, or the latter with hand-overs");
  if (has_remote) options.join_listen = flags.join_listen.value_or("127.0.0.1:7466");
  const bool is_given = !flags.join_secret_file.empty() || std::getenv(kSecretVariable) != nullptr;
  if (has_remote || (has_replicas && is_given)) {
    ASSIGN_OR_RETURN(options.join_secret, ReadJoinSecret(flags.join_secret_file));
  }
  return absl::OkStatus();
}

// Passes on how the workers should take clients' shards. `neighbour` is an address of the group's:
// if that is on loopback, so are the workers' ports by default.
absl::Status AddShardArguments(const ShardFlags& shards, const AccessOptions& access,
                               const std::string& neighbour, int workers,
                               std::vector<std::string>& arguments) {
  const absl::StatusOr<HostPort> near = HostPort::Parse(neighbour);
  const std::string listen = shards.listen.value_or(
      near.ok() && near->IsLoopback() ? HostPort{near->host, 0}.ToString() : "off");
  if (listen == "off") return absl::OkStatus();
  const absl::StatusOr<HostPort> address = HostPort::Parse(listen);
  if (!address.ok()) return Invalid("--shard-listen: ", address.status().message(), " or off");
  if (address->port + workers > 1 << 16)
    return Invalid("--shard-listen: there are not ", workers, " ports from ", address->port, " on");
  RETURN_IF_ERROR(WatchTls(access).status());
  for (const auto& [flag, value] : {std::pair{"--shard-listen=", listen},
                                    {"--advertise=", shards.advertise},
                                    {"--tls-cert=", access.tls_cert},
                                    {"--tls-key=", access.tls_key},
                                    {"--tls-client-ca=", access.tls_client_ca}}) {
    if (!value.empty()) arguments.push_back(flag + value);
  }
  return absl::OkStatus();
}

absl::Status ServeAsRank(const RankFlags& flags) {
  ASSIGN_OR_RETURN(std::string secret, ReadJoinSecret(""));
  const auto files = std::make_shared<const SlabFiles>(Supervisor::TakeSlabFiles());
  ASSIGN_OR_RETURN(TestedDevice device, PrepareDevice(flags, files));
  ASSIGN_OR_RETURN(Vault vault, files->OpenVault());
  return RunWorker({.coordinator = flags.join,
                    .secret = std::move(secret),
                    .is_local = flags.local,
                    .loopback_only = flags.loopback_only,
                    .data_host = flags.data_listen,
                    .shard_listen = flags.shards.listen.value_or(""),
                    .advertised_host = flags.shards.advertise,
                    .shard_tls = flags.access,
                    .slot = flags.slot,
                    .memory_bytes = flags.memory_limit,
                    .copy_bytes = flags.copy_limit,
                    .device = std::move(device),
                    .vault = std::move(vault),
                    .should_leave = Supervisor::IsDraining});
}

}  // namespace

absl::Status Run(const ServeFlags& flags) {
  const StopSignals signals;
  std::signal(SIGPIPE, SIG_IGN);  // Whoever read the ready line, or the logs, may go away.
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on the state folder's files is an error like any other.
  StartLogging(flags.log, "coordinator");
  ASSIGN_OR_RETURN(const std::unique_ptr<Tracer> tracer, Tracer::FromEnvironment());
  ASSIGN_OR_RETURN(ServerOptions options, ToServerOptions(flags.group, flags.log));
  options.listen = flags.listen;
  options.metrics_listen = flags.metrics_listen;
  options.access = flags.access;
  options.max_waiting = flags.max_waiting;
  options.stall_seconds = flags.stall_timeout;
  options.slow_step_seconds = flags.slow_step;
  options.tracer = tracer.get();
  options.silence_seconds = flags.heartbeat_timeout;
  options.progress_seconds = flags.progress_timeout;
  options.context_ttl_seconds = flags.context_ttl;
  options.hand_over_to = flags.hand_over_to;
  options.hand_over_listen = flags.hand_over_listen;
  options.state_folder = flags.state_dir;
  options.has_copies = !flags.no_copies;
  options.advertised_host = flags.shards.advertise;
  options.borrows = flags.shared_memory != "off";
  if (options.borrows && !flags.shared_memory.empty())
    options.shared_folder = std::filesystem::absolute(flags.shared_memory);
  RETURN_IF_ERROR(AddRemoteWorkers(flags, options));
  RETURN_IF_ERROR(AddShardArguments(flags.shards, flags.access, flags.listen, options.workers,
                                    options.worker_arguments));

  absl::StatusOr<std::unique_ptr<Server>> started = Server::Start(options, signals);
  if (absl::IsCancelled(started.status())) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, std::move(started));
  std::cout << "ready grpc=" << server->address() << " metrics=" << server->metrics_address()
            << "\n"
            << std::flush;
  signals.Await();
  Log(LogLevel::kInfo, "draining");
  server->Drain(flags.drain_timeout, signals);
  return absl::OkStatus();
}

absl::Status Run(const WorkerFlags& flags) {
  const StopSignals signals;
  std::signal(SIGPIPE, SIG_IGN);
  StartLogging(flags.log, "supervisor");
  const absl::StatusOr<HostPort> join = HostPort::Parse(flags.join);
  if (!join.ok()) return Invalid("--join: ", join.status().message());
  ASSIGN_OR_RETURN(const std::string secret, ReadJoinSecret(flags.join_secret_file));
  ASSIGN_OR_RETURN(LocalWorkers workers, ToLocalWorkers(flags.group, flags.log, /*cpu_workers=*/1));
  workers.arguments.push_back("--join=" + flags.join);
  if (!flags.data_listen.empty()) workers.arguments.push_back("--data-listen=" + flags.data_listen);
  RETURN_IF_ERROR(
      AddShardArguments(flags.shards, flags.access, flags.join, workers.count, workers.arguments));
  if (join->IsLoopback()) workers.arguments.emplace_back("--loopback-only");

  absl::Mutex mutex;
  absl::Status refusal;
  Supervisor supervisor({.count = workers.count,
                         .arguments = workers.arguments,
                         .environment = {absl::StrCat(kSecretVariable, "=", secret)},
                         .on_exit = [&](const absl::Status& status) {
                           const absl::MutexLock lock(mutex);
                           if (absl::IsFailedPrecondition(status)) return refusal.Update(status);
                           Log(LogLevel::kError, "worker exited", {{"reason", status.message()}});
                         }});
  if (const absl::MutexLock lock(mutex); Await(mutex, [&] { return !refusal.ok(); }, signals).ok())
    return refusal;

  Log(LogLevel::kInfo, "draining");
  const double deadline = Now() + flags.drain_timeout;
  supervisor.Drain([&] { return Now() < deadline ? signals() : absl::DeadlineExceededError(""); })
      .IgnoreError();
  return absl::OkStatus();
}

absl::Status Run(const RankFlags& flags) {
  Supervisor::BindToSupervisor();
  std::signal(SIGPIPE, SIG_IGN);
  StartLogging(flags.log, absl::StrCat("worker ", flags.slot));
  const absl::Status status = ServeAsRank(flags);
  if (status.ok()) return absl::OkStatus();
  Log(LogLevel::kError, "cannot serve", {{"reason", status.message()}});
  std::_Exit(kHopelessExit);
}

absl::Status Run(const SelftestFlags& flags) {
  // A group becomes ready only once its workers have passed.
  ASSIGN_OR_RETURN(const Target target,
                   OpenTarget({.group = flags.group}, /*needs_rates=*/false, LogOptions{}));
  ASSIGN_OR_RETURN(const v1::GetStatusResponse status, target.client.GetStatus());
  for (const v1::WorkerStatus& worker : status.workers()) {
    std::cout << "rank " << worker.rank() << " passed: " << worker.device() << "\n";
  }
  return absl::OkStatus();
}

}  // namespace ringfold::cli

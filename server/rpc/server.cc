#include "server/rpc/server.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "proto/chunk_order.h"
#include "server/common/secrets.h"
#include "server/contexts/state_folder.h"
#include "server/group/supervisor.h"
#include "server/rpc/attention_service.h"
#include "server/rpc/context_service.h"
#include "server/rpc/group_secret.h"
#include "server/rpc/group_service.h"
#include "server/rpc/hand_over.h"
#include "server/rpc/local_calls.h"
#include "server/telemetry/http_server.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

constexpr int kCallsBeyondQueue = 1024;
constexpr int kLongestMessage = kMaxMessageBytes + kMiB;
constexpr double kRetrySeconds = 0.25;
constexpr double kLingerSeconds =
    1;  // After a hand-over, to tell clients where their contexts are.

absl::StatusOr<HostPort> ParseFlag(std::string_view flag, const std::string& text) {
  absl::StatusOr<HostPort> address = HostPort::Parse(text);
  return address.ok() ? address : Invalid(flag, ": ", address.status().message());
}

absl::Status CheckExposure(const HostPort& address, const AccessOptions& access) {
  if (address.IsLoopback()) return absl::OkStatus();
  if (!access.authenticates() && !access.allow_unauthenticated) {
    return Invalid("--listen is ", Quote(address.ToString()),
                   ", where other hosts could call without credentials; expected a loopback "
                   "address, --token-file, --tls-client-ca or --allow-unauthenticated");
  }
  if (access.tls_cert.empty())
    Log(LogLevel::kWarning, "calls from other hosts, and their tokens, are not encrypted");
  return absl::OkStatus();
}

class RunningServer final : public Server {
 public:
  ~RunningServer() override {
    if (coordinator_) coordinator_->group().Stop();

    const absl::Time deadline = absl::Now() + absl::Seconds(grace_seconds_);
    if (clients_.server) clients_.server->Shutdown(absl::ToChronoTime(deadline));
    if (local_clients_) local_clients_->Stop(deadline);
    {
      const absl::MutexLock lock(supervising_);
      supervisor_.reset();
    }
    replicas_.Stop();
    local_workers_.reset();
    remote_workers_.Stop();
  }

  absl::Status Open(const ServerOptions& options, KeepWaiting keep_waiting) {
    ASSIGN_OR_RETURN(const HostPort address, ParseFlag("--listen", options.listen));
    RETURN_IF_ERROR(CheckExposure(address, options.access));
    ASSIGN_OR_RETURN(gate_, Gate::Open(options.access));
    const bool is_open = address.IsLoopback() && !options.access.authenticates() && !gate_->tls();
    RETURN_IF_ERROR(PrepareHandOvers(options, is_open));
    if (!options.state_folder.empty()) {
      ASSIGN_OR_RETURN(state_folder_, StateFolder::Open(options.state_folder, keep_waiting));
    }
    const bool has_remote = options.world > options.workers;
    HostPort join_address{"127.0.0.1", 0};
    if (has_remote) {
      ASSIGN_OR_RETURN(join_address, ParseFlag("--join-listen", options.join_listen));
    }
    const GroupOptions group{
        .world = options.world,
        .local_workers = options.workers,
        .spans_hosts = !join_address.IsLoopback(),
        .backend = options.backend,
        .silence_seconds = options.silence_seconds,
        .progress_seconds = options.progress_seconds,
        // NCCL can take a minute to connect many hosts, and has a deadline of its own.
        .connect_seconds = options.backend == "cuda" ? 150 : 2 * options.progress_seconds,
        .on_readiness =
            [this, has_remote](const absl::Status& status) {
              SetServing(status.ok());
              // Other hosts come and go while a group first forms.
              if (status.ok() || !has_remote) NoteOutcome(status);
            },
        .on_frozen = [this](const rpc::Hello& worker) { Replace(worker); }};
    // Only the coordinator's own workers can open what it is lent.
    ASSIGN_OR_RETURN(regions_,
                     Regions::Open({options.shared_folder, options.borrows && !has_remote}));
    // That file is written last, so it has all that a journal may have.
    const bool restores = state_folder_ && state_folder_->has_contexts();
    const Contexts::Options kept{
        options.context_ttl_seconds,
        {options.has_copies, state_folder_ ? &state_folder_->vault() : nullptr,
         StateFolder::VaultName()},
        /*recovers=*/!restores};
    coordinator_ = std::make_unique<Coordinator>(
        CoordinatorOptions{group, options.max_waiting, options.hardware, options.measure_hardware,
                           options.stall_seconds, kept, options.slow_step_seconds, options.tracer},
        *regions_);

    const std::string secret = RandomHex(32);
    ASSIGN_OR_RETURN(local_workers_, ListenForOwnWorkers(coordinator_->group(), secret));
    // These two apply to the listeners made from here on.
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    // Without a secret, the other replica takes the contexts where it takes its clients.
    const std::string successor = options.join_secret.empty() ? options.hand_over_to : "";
    front_ = std::make_unique<Front>(*coordinator_, *gate_, options.stall_seconds,
                                     options.max_waiting + kCallsBeyondQueue, successor);
    std::vector<grpc::Service*> offered = {
        services_.emplace_back(MakeAttentionService(*front_)).get(),
        services_.emplace_back(MakeContextService(*front_)).get()};
    if (is_open && options.join_secret.empty())
      offered.push_back(NewHandOverService(options.advertised_host));
    Contexts& contexts = coordinator_->contexts();
    // So that a client that is waiting is not told that its own is gone.
    contexts.Freeze(restores);
    ASSIGN_OR_RETURN(clients_, Listen(address, offered, {gate_->tls(), kLongestMessage}));
    // A socket could show no certificate, and must not lead round a proxy on loopback.
    if (!gate_->tls() && (address.IsLoopback() || address.IsWildcard())) {
      ASSIGN_OR_RETURN(local_clients_, ListenForLocalCalls(*front_, kLongestMessage));
      front_->local_socket = local_clients_->name();
      front_->local_port = clients_.address.port;
    }
    const std::string& host = options.advertised_host;
    contexts.set_whereabouts(
        {host.empty() ? "" : HostPort{host, clients_.address.port}.ToString(), successor});
    if (hand_over_address_) {
      const bool is_own = host.empty() && !hand_over_address_->IsWildcard();
      ASSIGN_OR_RETURN(replicas_,
                       GroupSecret(options.join_secret)
                           .Listen(*hand_over_address_,
                                   *NewHandOverService(is_own ? hand_over_address_->host : host)));
    }
    SetServing(false);
    if (!options.metrics_listen.empty()) RETURN_IF_ERROR(ServeMetrics(options.metrics_listen));
    if (has_remote) {
      services_.push_back(MakeGroupService(coordinator_->group()));
      ASSIGN_OR_RETURN(remote_workers_,
                       GroupSecret(options.join_secret).Listen(join_address, *services_.back()));
      Log(LogLevel::kInfo, "waiting for workers",
          {{"join", HostPort{join_address.host, remote_workers_.address.port}.ToString()},
           {"grpc", this->address()},
           {"metrics", metrics_address()},
           {"remote_workers", int64_t{options.world - options.workers}}});
    }

    StartWorkers(options, secret, join_address.IsLoopback());
    RETURN_IF_ERROR(AwaitGroup(keep_waiting));
    if (!restores) return absl::OkStatus();
    absl::Status status = Restore(keep_waiting);
    for (; absl::IsUnavailable(status); status = Restore(keep_waiting)) {
      RETURN_IF_ERROR(keep_waiting());
      absl::SleepFor(absl::Seconds(kRetrySeconds));
    }
    RETURN_IF_ERROR(status);
    contexts.Freeze(false);
    Log(LogLevel::kInfo, "contexts restored", {{"contexts", contexts.count()}});
    return absl::OkStatus();
  }

  std::string address() const override { return clients_.address.ToString(); }
  std::string metrics_address() const override { return metrics_address_.ToString(); }

  void Drain(double seconds, KeepWaiting keep_waiting) override {
    coordinator_->group().Drain();
    front_->draining = true;
    absl::Status stop;
    const auto goes_on = [&] { return stop = stop.ok() ? keep_waiting() : stop; };
    const double deadline = Now() + seconds;
    Contexts& contexts = coordinator_->contexts();
    contexts.Close();
    double linger_until = 0;
    if (successor_ && contexts.count() > 0) {
      // Half of the time is left for the state folder, if there is one.
      const double end = deadline - (state_folder_ ? seconds / 2 : 0);
      Persist("hand over the contexts", end, goes_on, [&] {
        return HandOver(*coordinator_, successor_channel_(), *successor_, end - Now(), goes_on);
      });
      linger_until = Now() + kLingerSeconds;
    }
    if (state_folder_) {
      Persist("store the contexts", deadline, goes_on, [&]() -> absl::Status {
        ASSIGN_OR_RETURN(const auto scheduler,
                         Scheduler::Of(coordinator_->group(), /*while_draining=*/true));
        return state_folder_->Store(contexts, *scheduler->epoch, goes_on);
      });
    }
    while ((coordinator_->busy() || contexts.count() > 0 || Now() < linger_until) &&
           Now() < deadline && goes_on().ok())
      absl::SleepFor(absl::Milliseconds(10));
    if (const int64_t left = contexts.count(); left > 0 && contexts.survive_restart()) {
      Log(LogLevel::kWarning, "contexts left for the next start to recover", {{"contexts", left}});
    } else if (left > 0) {
      Log(LogLevel::kError, "contexts lost, since the server is stopping", {{"contexts", left}});
    } else if (state_folder_) {
      state_folder_->RemoveVault();
    }
    // The last replies may still be on their way. A health watch never ends, hence the bound.
    if (!coordinator_->busy()) grace_seconds_ = std::clamp(deadline - Now(), grace_seconds_, 10.0);
  }

 private:
  absl::Status AwaitGroup(KeepWaiting keep_waiting) {
    const absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(Await(
        mutex_, [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return outcome_.has_value(); },
        keep_waiting));
    const absl::Status outcome = outcome_.value_or(absl::OkStatus());
    return outcome.ok() ? outcome
                        : absl::UnavailableError(absl::StrCat("cannot start: ", outcome.message()));
  }

  absl::Status Restore(KeepWaiting keep_waiting) {
    ASSIGN_OR_RETURN(const auto scheduler,
                     Scheduler::Of(coordinator_->group(), /*while_draining=*/false));
    return state_folder_->Restore(coordinator_->contexts(), *scheduler, keep_waiting);
  }

  // Makes attempts for as long as there are contexts, and time.
  void Persist(std::string_view aim, double deadline, KeepWaiting keep_waiting,
               absl::FunctionRef<absl::Status()> attempt) {
    for (absl::Status last; coordinator_->contexts().count() > 0 && keep_waiting().ok();) {
      const absl::Status status = attempt();
      if (!status.ok() && std::exchange(last, status) != status)
        Log(LogLevel::kError, absl::StrCat("cannot ", aim), {{"reason", status.message()}});
      if (status.ok() || Now() + kRetrySeconds >= deadline) return;
      absl::SleepFor(absl::Seconds(kRetrySeconds));
    }
  }

  // Replicas know one another by their secret. With none, both must be open to their own host.
  absl::Status PrepareHandOvers(const ServerOptions& options, bool is_open) {
    const bool has_secret = !options.join_secret.empty();
    if (!options.hand_over_to.empty()) {
      ASSIGN_OR_RETURN(successor_, ParseFlag("--hand-over-to", options.hand_over_to));
      if (!has_secret && !(is_open && successor_->IsLoopback())) {
        return Invalid(
            "--hand-over-to needs --join-secret-file, and the other replica's --hand-over-listen, "
            "unless both listen on loopback without TLS or tokens");
      }
      // A new one each time, since the name may lead to several replicas.
      successor_channel_ = [has_secret, secret = options.join_secret, to = options.hand_over_to] {
        return has_secret ? GroupSecret(secret).OpenChannel(to) : OpenChannel(to);
      };
    }
    if (options.hand_over_listen.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(hand_over_address_, ParseFlag("--hand-over-listen", options.hand_over_listen));
    return has_secret ? absl::OkStatus() : Invalid("--hand-over-listen needs --join-secret-file");
  }

  grpc::Service* NewHandOverService(const std::string& host) {
    const auto address = [this, host] { return HostPort{host, clients_.address.port}.ToString(); };
    return services_.emplace_back(MakeHandOverService(*coordinator_, address)).get();
  }

  absl::Status ServeMetrics(const std::string& text) {
    ASSIGN_OR_RETURN(metrics_address_, ParseFlag("--metrics-listen", text));
    ASSIGN_OR_RETURN(
        http_,
        HttpServer::Start(metrics_address_.host, metrics_address_.port,
                          {.metrics = [this] { return coordinator_->RenderMetrics(); },
                           .is_ready = [this] { return coordinator_->group().Acquire().ok(); }}));
    metrics_address_.port = http_->port();
    return absl::OkStatus();
  }

  void StartWorkers(const ServerOptions& options, const std::string& secret, bool loopback_only) {
    Supervisor::Options supervision{.count = options.workers,
                                    .arguments = options.worker_arguments,
                                    .environment = {absl::StrCat(kSecretVariable, "=", secret)}};
    supervision.arguments.push_back("--join=" + local_workers_->name());
    supervision.arguments.emplace_back("--local");
    if (loopback_only) supervision.arguments.emplace_back("--loopback-only");
    supervision.on_exit = [this](const absl::Status& status) {
      Log(LogLevel::kError, "worker exited", {{"reason", status.message()}});
      NoteOutcome(status);
    };
    const absl::MutexLock lock(supervising_);
    supervisor_ = std::make_unique<Supervisor>(std::move(supervision));
  }

  void SetServing(bool ready) {
    if (clients_.server) {
      for (const char* service : {"", "ringfold.v1.AttentionService", "ringfold.v1.ContextService"})
        clients_.server->GetHealthCheckService()->SetServingStatus(service, ready);
    }
  }

  // A fault before the group is first ready would only repeat itself, so it ends the start.
  void NoteOutcome(const absl::Status& status) {
    const absl::MutexLock lock(mutex_);
    if (!outcome_) outcome_ = status;
  }

  void Replace(const rpc::Hello& worker) {
    const absl::MutexLock lock(supervising_);
    if (supervisor_) supervisor_->Replace(worker.pid());
  }

  absl::Mutex mutex_;
  std::optional<absl::Status> outcome_ ABSL_GUARDED_BY(mutex_);  // Of the start.
  double grace_seconds_ = 0.5;  // For calls that have ended to tell their clients.
  absl::Mutex supervising_;
  std::unique_ptr<Supervisor> supervisor_ ABSL_GUARDED_BY(supervising_);

  std::optional<HostPort> successor_, hand_over_address_;
  std::function<std::shared_ptr<grpc::Channel>()> successor_channel_;

  // Each of these uses those above it.
  std::unique_ptr<StateFolder> state_folder_;
  std::unique_ptr<Gate> gate_;
  std::unique_ptr<Regions> regions_;
  std::unique_ptr<Coordinator> coordinator_;
  std::unique_ptr<Front> front_;
  std::vector<std::shared_ptr<grpc::Service>> services_;
  std::unique_ptr<LocalListener> local_workers_, local_clients_;
  Listener remote_workers_, clients_, replicas_;
  HostPort metrics_address_;
  std::unique_ptr<HttpServer> http_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const ServerOptions& options,
                                                      KeepWaiting keep_waiting) {
  auto server = std::make_unique<RunningServer>();
  RETURN_IF_ERROR(server->Open(options, keep_waiting));
  return server;
}

}  // namespace ringfold

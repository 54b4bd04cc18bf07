#include "server/worker/worker.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/transport/interfaces.h"
#include "proto/chunk_order.h"
#include "server/common/hardware_messages.h"
#include "server/rpc/listener.h"
#include "server/telemetry/log.h"
#include "server/worker/host.h"
#include "server/worker/join_call.h"
#include "server/worker/shard_service.h"

namespace ringfold {
namespace {

constexpr absl::Duration kHeartbeatPeriod = absl::Milliseconds(500);
constexpr absl::Duration kClosingDeadline = absl::Seconds(5);
constexpr absl::Duration kShortestPause = absl::Milliseconds(50), kLongestPause = absl::Seconds(1);

[[noreturn]] void ExitToBeRestarted(std::string_view reason) {
  Log(LogLevel::kError, "exiting in order to start afresh", {{"reason", reason}});
  std::_Exit(EXIT_FAILURE);
}

// One Join call, from the hello to the end of the epoch.
class Membership {
 public:
  explicit Membership(const WorkerOptions& options) : options_(options) {}

  bool had_epoch() const { return epoch_ != 0; }

  // Returns the status with which the call ended.
  absl::Status Run(bool is_spare) {
    if (options_.is_local) {
      ASSIGN_OR_RETURN(call_, JoinCall::Local(options_.coordinator, options_.secret));
    } else {
      call_ = JoinCall::Remote(options_.coordinator, options_.secret);
    }
    Greet(is_spare);
    std::thread heart(&Membership::Beat, this);
    absl::Status health;
    for (rpc::JoinResponse order; call_->Read(order);) {
      if (!health.ok()) continue;
      health = Follow(std::move(order));
      if (health.ok()) continue;
      rpc::JoinRequest event;  // The coordinator answers by ending the epoch.
      event.set_failure(health.message());
      Report(event);
    }
    ended_.Notify();
    if (!health.ok() && !session_) ExitToBeRestarted(health.message());
    Close();
    closed_.Notify();
    heart.join();
    return call_->Finish();
  }

 private:
  // If it fails, so does the next Read.
  bool Report(rpc::JoinRequest event) {
    event.set_epoch(epoch_);
    return call_->Write(std::move(event));
  }

  void Greet(bool is_spare) {
    rpc::JoinRequest event;
    rpc::Hello& hello = *event.mutable_hello();
    hello.set_version(kVersion);
    hello.set_backend(options_.device.backend);
    hello.set_device(options_.device.description);
    hello.set_host(HostName());
    hello.set_pid(getpid());
    hello.set_slab(options_.device.slab);
    hello.set_supervisor_pid(getppid());
    hello.set_is_spare(is_spare);
    hello.set_slot(options_.slot);
    hello.set_memory_bytes(options_.memory_bytes);
    hello.set_copy_bytes(options_.copy_bytes);
    hello.set_loopback_only(options_.loopback_only);
    hello.set_vendor_kernel_disabled(options_.device.vendor_kernel_disabled);
    *hello.mutable_kernels() = ToMessages(options_.device.kernels);
    Report(event);
  }

  absl::Status Follow(rpc::JoinResponse order) {
    if (session_) return session_->Follow(std::move(order));
    epoch_ = order.epoch();
    const rpc::Assign& assign = order.assign();
    ASSIGN_OR_RETURN(std::vector<KernelTraits> kernels, ReadKernels(assign.kernels()));
    ASSIGN_OR_RETURN(std::string interface, JoinedOn(assign));
    ASSIGN_OR_RETURN(Device device,
                     options_.device.open({assign.rank(), assign.world(), std::move(kernels),
                                           std::move(interface)}));
    rpc::JoinRequest event;
    event.mutable_opened()->set_transport_address(device.transport->address());
    {
      const absl::MutexLock lock(mutex_);
      session_ = std::make_unique<Session>(epoch_, assign.rank(), std::move(device), options_.vault,
                                           [this](rpc::JoinRequest r) { Report(std::move(r)); });
    }
    const std::string& host = options_.data_host.empty() ? assign.host() : options_.data_host;
    if (!options_.shard_listen.empty()) {
      ASSIGN_OR_RETURN(*event.mutable_opened()->mutable_shard_address(), OfferShards(host));
    }
    Report(event);
    Log(options_.is_local ? LogLevel::kDebug : LogLevel::kInfo, "joined the group",
        {{"epoch", order.epoch()}, {"rank", int64_t{assign.rank()}}});
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> JoinedOn(const rpc::Assign& assign) const {
    if (options_.loopback_only) return "lo";
    if (options_.is_local) return InterfaceToward(assign.remote_host());
    ASSIGN_OR_RETURN(const HostPort coordinator, HostPort::Parse(options_.coordinator));
    ASSIGN_OR_RETURN(std::string interface, InterfaceToward(coordinator.host));
    // One that joined on the coordinator's host must still reach those that are elsewhere.
    if (interface == "lo" && !assign.remote_host().empty())
      return InterfaceToward(assign.remote_host());
    return interface;
  }

  // Returns the address for clients.
  absl::StatusOr<std::string> OfferShards(const std::string& own_host) {
    ASSIGN_OR_RETURN(HostPort address, HostPort::Parse(options_.shard_listen));
    if (address.port != 0) address.port += options_.slot;
    ASSIGN_OR_RETURN(auto tls, WatchTls(options_.shard_tls));
    shard_service_ = MakeShardService(*session_);
    ASSIGN_OR_RETURN(shards_, Listen(address, {shard_service_.get()},
                                     {std::move(tls), kMaxMessageBytes + kMiB}));
    address = shards_.address;
    // A local worker is reached wherever its coordinator is.
    if (address.IsWildcard()) address.host = options_.is_local ? "" : own_host;
    if (!options_.advertised_host.empty()) address.host = options_.advertised_host;
    return address.ToString();
  }

  void Beat() {
    for (bool goes_on = true; goes_on;) {
      rpc::JoinRequest event;
      event.mutable_heartbeat()->set_resident_bytes(ResidentMemory());
      event.mutable_heartbeat()->set_leaving(options_.should_leave());
      if (const absl::MutexLock lock(mutex_); session_)
        session_->Describe(*event.mutable_heartbeat());
      goes_on = Report(event) && !ended_.WaitForNotificationWithTimeout(kHeartbeatPeriod);
    }
    // Closing waits for the device, and aborting may too.
    std::thread aborter([this] {
      if (const absl::MutexLock lock(mutex_); session_) session_->Abort();
    });
    if (!closed_.WaitForNotificationWithTimeout(kClosingDeadline))
      ExitToBeRestarted("the device hangs");
    aborter.join();
  }

  void Close() {
    if (!session_) return;
    session_->Close();
    shards_.Stop();
    shards_.server.reset();
    const absl::MutexLock lock(mutex_);
    session_.reset();
  }

  const WorkerOptions& options_;
  std::unique_ptr<JoinCall> call_;
  std::atomic<int64_t> epoch_ = 0;
  absl::Notification ended_, closed_;

  absl::Mutex mutex_;  // Run's thread holds it to change session_, and the others to use that.
  std::unique_ptr<Session> session_;
  std::unique_ptr<grpc::Service> shard_service_;
  Listener shards_;
};

}  // namespace

absl::Status RunWorker(const WorkerOptions& options) {
  const LogLevel level = options.is_local ? LogLevel::kDebug : LogLevel::kInfo;
  absl::Status last;
  bool is_spare = false;
  for (absl::Duration pause; !options.should_leave(); absl::SleepFor(pause)) {
    Membership membership(options);
    const absl::Status status = membership.Run(is_spare);
    if (IsUntrustedPeer(status) || absl::IsUnauthenticated(status)) {
      return absl::UnauthenticatedError(
          absl::StrCat("cannot join ", Quote(options.coordinator),
                       ": its join secret is another, or that is not a --join-listen address"));
    }
    if (absl::IsFailedPrecondition(status))
      return absl::FailedPreconditionError(
          absl::StrCat("the coordinator refused ", status.message()));
    if (absl::IsAborted(status)) {
      is_spare = true;
      RETURN_IF_ERROR(options.vault.Clear());  // The contexts go on without it.
    }
    if (membership.had_epoch()) {
      is_spare = false;
      Log(level, "the epoch is over");
    } else if (status != last) {
      Log(level, "waiting to join",
          {{"coordinator", options.coordinator}, {"reason", status.message()}});
    }
    last = status;
    pause = membership.had_epoch() ? kShortestPause
                                   : std::clamp(1.5 * pause, kShortestPause, kLongestPause);
  }
  return absl::OkStatus();
}

}  // namespace ringfold

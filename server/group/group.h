#ifndef RINGFOLD_SERVER_GROUP_GROUP_H_
#define RINGFOLD_SERVER_GROUP_GROUP_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "engine/problem/kernel_traits.h"
#include "server/group/epoch.h"
#include "server/group/progress_watch.h"
#include "server/telemetry/metrics.h"

namespace ringfold {

struct GroupOptions {
  int world = 1;
  int local_workers = 1;     // Places that are kept for those that the coordinator starts.
  bool spans_hosts = false;  // Whether workers may join from other hosts.
  std::string backend;
  double silence_seconds = 10;   // After which a worker counts as frozen.
  double progress_seconds = 12;  // After which slices that do not advance count as hung.
  double connect_seconds = 150;  // For the ranks to reach one another.

  // Called in order, under the group's lock: with OK when it becomes ready, and otherwise with why
  // not.
  std::function<void(const absl::Status&)> on_readiness = [](const absl::Status&) {};
  // Called with a local worker that has fallen silent, so that it can be replaced.
  std::function<void(const rpc::Hello&)> on_frozen = [](const rpc::Hello&) {};
};

// What all of an epoch's members offer.
struct Capabilities {
  std::vector<KernelTraits> kernels;
  int64_t memory_bytes = 0;                  // The least of their limits.
  std::vector<std::string> shard_addresses;  // By rank, if every member has one.
};

// What serves calls during one epoch. A worker that is leaving waits until no call holds it, and it
// has no pages.
class Workload {
 public:
  virtual ~Workload() = default;
  // Adds its part to a status that already lists the workers.
  virtual void Describe(v1::GetStatusResponse& status) const = 0;
  virtual bool HasPages() const = 0;
};

// The state machine behind health, status and metrics:
//
//     forming --(all workers joined, connected and measured)--> ready --(Drain)--> draining
//        ^-----(a worker left, failed, fell silent or got stuck)---'
//
// Any fault ends the epoch for every member, and they all join again. Thread-safe.
class Group {
 public:
  // Called once an epoch's members are connected. It may send them work, and the group is ready
  // when it returns.
  using StartWorkload = std::function<absl::StatusOr<std::shared_ptr<Workload>>(
      std::shared_ptr<Epoch>, Capabilities)>;

  Group(GroupOptions options, Metrics& metrics, StartWorkload start);
  ~Group();

  // What the listener for workers calls: Enrol once, Hear for each message, and then Leave. A
  // worker that gets ABORTED is a spare: the group is ready without its slab.
  absl::Status Enrol(const std::shared_ptr<Member>& member);
  void Hear(const Member& member, const rpc::JoinRequest& event);
  void Leave(const Member& member);

  // Fails with UNAVAILABLE, and the reason, unless the group is ready, or would be but for a drain,
  // the server's or a worker's, that the caller is let through.
  absl::StatusOr<std::shared_ptr<Workload>> Acquire(bool while_draining = false) const;
  void Describe(v1::GetStatusResponse& status) const;

  // Refuses new calls for good, and lets those under way go on.
  void Drain();
  // Drains, and fails the calls under way.
  void Stop();

 private:
  struct MemberState {
    std::shared_ptr<Member> member;
    double last_heard = 0;
    int64_t resident_bytes = 0;
    std::optional<rpc::Opened> opened;
    bool connected = false;
  };

  void FormEpochs();
  absl::Status CheckNewcomer(const rpc::Hello& hello) const;
  absl::StatusOr<Capabilities> Connect(Epoch& epoch);
  void HearHeartbeat(MemberState& joined, const rpc::Heartbeat& heartbeat)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Watch();
  void WatchEpoch(double now, double awake_since) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // The ranks that are yet to take the next step of connecting.
  std::vector<int> Unconnected() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void SetState(v1::GroupState state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string WhyNotReady() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  MemberState* StateOf(const Member& member) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const GroupOptions options_;
  Metrics& metrics_;
  const StartWorkload start_;

  mutable absl::Mutex mutex_;
  v1::GroupState state_ ABSL_GUARDED_BY(mutex_) = v1::GROUP_STATE_FORMING;
  double spares_wait_until_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<MemberState> members_ ABSL_GUARDED_BY(mutex_);  // In the order of their ranks.
  std::shared_ptr<Epoch> epoch_ ABSL_GUARDED_BY(mutex_);
  std::optional<ProgressWatch> progress_ ABSL_GUARDED_BY(mutex_);  // With epoch_.
  std::shared_ptr<Workload> workload_ ABSL_GUARDED_BY(mutex_);     // Once epoch_ is ready.
  std::string leaver_ ABSL_GUARDED_BY(mutex_);  // The rank for which epoch_ should end.
  std::string last_refusal_ ABSL_GUARDED_BY(mutex_);
  int64_t epochs_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status last_fault_ ABSL_GUARDED_BY(mutex_);

  std::thread former_, watchdog_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_GROUP_GROUP_H_

#ifndef RINGFOLD_SERVER_WORKER_SESSION_H_
#define RINGFOLD_SERVER_WORKER_SESSION_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "engine/api.h"
#include "server/common/vault.h"
#include "server/worker/device_tensors.h"
#include "server/worker/plan_cache.h"
#include "server/worker/rank_job.h"
#include "server/worker/stand_in.h"
#include "server/worker/step_pages.h"

namespace ringfold {

// A worker's state in one epoch: its device and its jobs. A job's orders may take long,
// so each job obeys them on a thread of its own, unless they ride with a slice. Thread-safe.
class Session {
 public:
  // Called from any thread, until Close() returns.
  using Report = std::function<void(rpc::JoinRequest)>;

  // `vault` must outlive it.
  Session(int64_t epoch, int rank, Device device, const Vault& vault, Report report)
      : epoch_(epoch),
        rank_(rank),
        device_(std::move(device)),
        vault_(vault),
        report_(std::move(report)),
        imports_(*device_.backend) {}

  // Follows one of the coordinator's orders. After an error, the session must be closed.
  absl::Status Follow(rpc::JoinResponse order);

  absl::StatusOr<std::shared_ptr<RankJob>> Redeem(std::string_view ticket);
  void Describe(rpc::Heartbeat& heartbeat);

  // Fails the transport, which frees a Follow that is stuck connecting.
  void Abort() const { device_.transport->Abort(); }
  // Fails whatever is under way, and waits until the device is idle. Call it before destroying it.
  void Close();

 private:
  // The mutex guards all of it.
  struct Entry {
    std::shared_ptr<RankJob> job;  // Null if it could not be opened.
    absl::Status failure;
    std::string ticket_digest;
    StepPages pages;
    std::deque<rpc::JobOrder> orders;
    std::optional<rpc::JobOrder> after;
    bool wants_timeline = false, has_thread = false, is_dropped = false;
  };

  absl::Status Connect(const rpc::Form& form);
  void Enqueue(rpc::JobOrder order);
  void Work(const std::shared_ptr<Entry>& entry);
  rpc::Answer Obey(const rpc::JobOrder& order, Entry& entry);
  // Plans this rank's part of a job, and reserves its memory. A job that `rides` takes slices even
  // if there is none, and fails with its last.
  absl::Status Open(const rpc::StartJob& start, bool rides, Entry& entry);
  // Without `pages`, it is for the stand-in.
  absl::StatusOr<std::unique_ptr<Plan>> MakePlan(const rpc::StartJob& start, const Request& request,
                                                 const Views& views, StepPages* pages);
  absl::Status Run(const rpc::RunSlice& order);
  absl::Status Conclude(int64_t id, Entry& entry, rpc::SliceDone& done);
  void Drop(int64_t id);

  const int64_t epoch_;
  const int rank_;
  const Device device_;
  const Vault& vault_;
  const Report report_;
  DeviceImports imports_;
  PlanCache plans_;
  std::unique_ptr<StandIn> stand_in_;  // Once connected.

  absl::Mutex mutex_;
  std::deque<int64_t> slices_ ABSL_GUARDED_BY(mutex_);  // The sequence numbers of those under way.
  int threads_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<int64_t, std::shared_ptr<Entry>> jobs_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::shared_ptr<RankJob>> tickets_
      ABSL_GUARDED_BY(mutex_);  // By their digests.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_SESSION_H_

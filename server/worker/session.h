#ifndef RINGFOLD_SERVER_WORKER_SESSION_H_
#define RINGFOLD_SERVER_WORKER_SESSION_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/worker/rank_job.h"
#include "server/worker/stand_in.h"

namespace ringfold {

// What a worker computes and communicates with. Each epoch gets a new one.
struct Device {
  std::unique_ptr<Transport> transport;
  std::unique_ptr<Backend> backend;  // Destroyed first, since its streams use the transport.
};

// A worker's state in one epoch: its device, its jobs and its pages. Thread-safe.
class Session {
 public:
  // Called from any thread, until Close() returns.
  using Report = std::function<void(rpc::JoinRequest)>;

  Session(int64_t epoch, int rank, Device device, Report report)
      : epoch_(epoch), rank_(rank), device_(std::move(device)), report_(std::move(report)) {}

  // Follows one of the coordinator's orders. After an error, the session must be closed.
  absl::Status Follow(const rpc::JoinResponse& order);

  // Plans this rank's part of a job and reserves its memory. The job takes slices until it is
  // dropped. A small one does even if there is no memory, and is refused with its last.
  absl::StatusOr<std::shared_ptr<RankJob>> Open(int64_t epoch, const rpc::StartJob& start,
                                                bool is_small = false);
  absl::StatusOr<std::shared_ptr<RankJob>> Redeem(std::string_view ticket);
  void Drop(int64_t id);

  void Describe(rpc::Heartbeat& heartbeat);

  // Fails the transport, which frees a Follow that is stuck connecting.
  void Abort() const { device_.transport->Abort(); }
  // Fails whatever is under way, and waits until the device is idle.
  void Close();

 private:
  using Pages = absl::flat_hash_map<int64_t, std::shared_ptr<std::byte>>;  // By id.

  struct Entry {
    std::shared_ptr<RankJob> job;
    std::string ticket_digest;
    Pages new_pages;  // They join the others once the job has run.
    bool wants_timeline = false, is_small = false;
    absl::Status refusal;
  };

  absl::Status Connect(const rpc::Form& form);
  absl::Status Load(const rpc::SmallJob& small);
  absl::Status Run(const rpc::RunSlice& order);
  absl::Status Conclude(int64_t id, RankJob& job, rpc::SliceDone& done);
  absl::StatusOr<PageMemory> FindPages(const rpc::StepSpec& step, Pages& new_pages);

  const int64_t epoch_;
  const int rank_;
  const Device device_;
  const Report report_;
  std::unique_ptr<StandIn> stand_in_;  // Once connected.

  absl::Mutex mutex_;
  std::deque<int64_t> slices_ ABSL_GUARDED_BY(mutex_);  // The sequence numbers of those under way.
  bool connected_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  Pages pages_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<int64_t, Entry> jobs_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, int64_t> tickets_ ABSL_GUARDED_BY(mutex_);  // By their digests.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_SESSION_H_

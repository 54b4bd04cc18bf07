// One formation of the group, and what a job needs of its workers. The interfaces keep gRPC out of
// the code that runs jobs.

#ifndef RINGFOLD_SERVER_COORDINATOR_EPOCH_H_
#define RINGFOLD_SERVER_COORDINATOR_EPOCH_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/common/messages.h"
#include "server/coordinator/sequencer.h"

namespace ringfold {

// A job's stream to one worker. Destroying it early cancels it.
class JobStream {
 public:
  virtual ~JobStream() = default;

  // Both block. After an error, neither may be called again.
  virtual absl::Status Write(const rpc::RunJobRequest& message) = 0;
  virtual absl::Status Read(rpc::RunJobResponse& message) = 0;
};

// A worker that has joined. Thread-safe.
class Member {
 public:
  virtual ~Member() = default;

  virtual const rpc::Hello& hello() const = 0;
  // Whether the coordinator started it.
  virtual bool is_local() const = 0;
  // Never blocks. A failure shows as the member leaving.
  virtual void Send(rpc::JoinResponse order) = 0;
  // Only after it has said where it listens.
  virtual std::unique_ptr<JobStream> OpenJob() = 0;
  // Since when, by Now(), a read or write of a job's stream has been blocked, or infinity.
  virtual double BlockedSince() = 0;
  // Ends its membership and fails its job streams, without waiting for the worker.
  virtual void Dismiss() = 0;
};

// Thread-safe.
class Epoch {
 public:
  // `members` is by rank.
  Epoch(int64_t id, std::vector<std::shared_ptr<Member>> members);

  int64_t id() const { return id_; }
  int world() const { return static_cast<int>(members_.size()); }
  Member& member(int rank) const { return *members_[rank]; }
  // Returns -1 for a stranger.
  int RankOf(const Member& member) const;
  Sequencer& sequencer() { return sequencer_; }
  int64_t NextJob() { return next_job_++; }

  // Ends the epoch on every rank. The first reason is kept, and returned.
  absl::Status Abort(const absl::Status& reason);
  // The same, for a fault of some ranks, which the reason names before `what`.
  absl::Status Blame(const std::vector<int>& ranks, std::string_view what);
  // For example "rank 1 (host, pid 7)".
  std::string Name(const std::vector<int>& ranks) const;
  absl::Status status() const;

 private:
  const int64_t id_;
  const std::vector<std::shared_ptr<Member>> members_;
  Sequencer sequencer_;
  std::atomic<int64_t> next_job_ = 0;

  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_COORDINATOR_EPOCH_H_

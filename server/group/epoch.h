// One formation of the group, and what a job needs of its workers. The interfaces keep gRPC out of
// the code that runs jobs.

#ifndef RINGFOLD_SERVER_GROUP_EPOCH_H_
#define RINGFOLD_SERVER_GROUP_EPOCH_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/common/messages.h"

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
  // Whatever sends the members slices.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void OnSliceDone(int rank, const rpc::SliceDone& done) = 0;
    virtual void Abort(const absl::Status& reason) = 0;
  };

  // `members` is by rank.
  Epoch(int64_t id, std::vector<std::shared_ptr<Member>> members)
      : id_(id), members_(std::move(members)) {}

  int64_t id() const { return id_; }
  int world() const { return static_cast<int>(members_.size()); }
  Member& member(int rank) const { return *members_[rank]; }
  // Returns -1 for a stranger.
  int RankOf(const Member& member) const;

  // There is at most one. It is aborted at once if the epoch is over.
  void Observe(const std::shared_ptr<Observer>& observer);
  void OnSliceDone(int rank, const rpc::SliceDone& done);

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

  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Observer> observer_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_GROUP_EPOCH_H_

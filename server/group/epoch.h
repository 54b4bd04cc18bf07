// One formation of the group, and what a job needs of its workers. The interfaces keep gRPC out of
// the code that runs jobs.

#ifndef RINGFOLD_SERVER_GROUP_EPOCH_H_
#define RINGFOLD_SERVER_GROUP_EPOCH_H_

#include <cstdint>
#include <future>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/common/messages.h"

namespace ringfold {

// A worker that has joined. Thread-safe.
class Member {
 public:
  virtual ~Member() = default;

  virtual const rpc::Hello& hello() const = 0;
  // Whether the coordinator started it.
  virtual bool is_local() const = 0;
  // Where the coordinator sees it. Empty for one that it started.
  virtual std::string host() const { return ""; }
  // Never blocks. A failure shows as the member leaving.
  virtual void Send(rpc::JoinResponse order) = 0;
  // Ends its membership, without waiting for the worker.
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

  // An answer that a member owes.
  struct Question {
    int rank = 0;
    std::future<absl::StatusOr<rpc::Answer>> answer;
  };

  // `members` is by rank. One that leaves a question open for `patience_seconds` ends the epoch.
  Epoch(int64_t id, std::vector<std::shared_ptr<Member>> members, double patience_seconds)
      : id_(id), members_(std::move(members)), patience_seconds_(patience_seconds) {}

  int64_t id() const { return id_; }
  int world() const { return static_cast<int>(members_.size()); }
  Member& member(int rank) const { return *members_[rank]; }
  // Returns -1 for a stranger.
  int RankOf(const Member& member) const;

  // There is at most one. It is aborted at once if the epoch is over.
  void Observe(const std::shared_ptr<Observer>& observer);
  void OnSliceDone(int rank, const rpc::SliceDone& done);

  // Neither blocks.
  void Tell(int rank, rpc::JobOrder order) const;
  Question Ask(int rank, rpc::JobOrder order);
  // Fails only if the epoch ends first.
  absl::StatusOr<rpc::Answer> Await(Question question);
  void OnAnswer(const rpc::Answer& answer);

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
  const double patience_seconds_;

  mutable absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Observer> observer_ ABSL_GUARDED_BY(mutex_);
  int64_t questions_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::flat_hash_map<int64_t, std::promise<absl::StatusOr<rpc::Answer>>> unanswered_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_GROUP_EPOCH_H_

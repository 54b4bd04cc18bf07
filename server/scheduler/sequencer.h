#ifndef RINGFOLD_SERVER_SCHEDULER_SEQUENCER_H_
#define RINGFOLD_SERVER_SCHEDULER_SEQUENCER_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "engine/strategy/plan.h"
#include "server/group/epoch.h"
#include "server/scheduler/time_share.h"

namespace ringfold {

// Puts the slices of all jobs in one order, which each rank follows for those that it has a part
// in. It keeps a few in flight, so that no rank idles, and no more, so that a new job or a
// cancellation takes effect soon. Jobs of one slice are *short*, and share the time with the long
// ones. Within a kind, turns go alternately to the oldest job and to the one nearest its end, so
// none starves. Thread-safe.
class Sequencer final : public Epoch::Observer {
 public:
  static constexpr double kSliceSeconds = 0.15;

  // Calls of `send` never overlap.
  using Send = std::function<void(int rank, rpc::RunSlice)>;
  Sequencer(int world, Send send) : world_(world), send_(std::move(send)) {}

  // One that sends to an epoch's members, and hears from them. Use it only while holding the epoch.
  static std::shared_ptr<Sequencer> For(Epoch& epoch);

  int64_t NextJobId() { return next_job_++; }

  // How a job fared among the others.
  struct Turns {
    double own_seconds = 0;                    // While the workers were on it.
    bool is_waiting = false;                   // As of the last call of `progress`.
    absl::InlinedVector<double, 8> rank_ends;  // When each last reported, or 0.
  };

  // Runs a job that is loaded on all its subgroup, or by its riders, adding what the ranks report
  // to `summary`. Several times a second it tells `progress` the fraction done, and an error from
  // that cancels the job between two slices. Unless the sequencer is aborted, no slice is in flight
  // when it returns.
  absl::Status Run(int64_t job, Range subgroup, const Estimate& estimate,
                   absl::FunctionRef<absl::Status(double)> progress, v1::Summary& summary,
                   Turns& turns, Riders riders = {});

  void OnSliceDone(int rank, const rpc::SliceDone& done) override;

  // Fails all jobs, present and future.
  void Abort(const absl::Status& reason) override;
  // The job of the oldest slice that was in flight then, if any was.
  std::optional<int64_t> interrupted();

 private:
  struct Job;
  struct Kind {
    std::list<Job*> queue;  // Those with slices to send, oldest first.
    int in_flight = 0;
    int64_t turns = 0;

    bool has_work() const { return !queue.empty() || in_flight > 0; }
  };
  struct Job {
    int64_t id;
    Kind& kind;
    Range subgroup;
    Slicer slicer;
    v1::Summary& summary;
    Turns& turns;
    Riders riders;
    absl::Status refusal;  // By a rank that had no memory for a job that rode in.
    int in_flight = 0;
    double done_seconds = 0;  // Predicted.
    double busy_seconds = 0;  // What those slices took on their busiest ranks.

    // How much longer than predicted its slices take. It is never below 1: a prediction that is too
    // high only makes slices short.
    double slowness() const {
      return done_seconds > 0 && busy_seconds > kSliceSeconds
                 ? std::max(1.0, busy_seconds / done_seconds)
                 : 1;
    }
  };
  struct SentSlice {
    Job* job;
    double seconds;
    int64_t ranks_left;
    double busy_seconds = 0;
  };

  // Call it before jobs or slices come or go.
  void Account() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dispatch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns the seconds that the slice is expected to take.
  double SendNext(Kind& kind, double seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int world_;
  const Send send_;
  std::atomic<int64_t> next_job_ = 0;

  absl::Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::optional<int64_t> interrupted_ ABSL_GUARDED_BY(mutex_);
  Kind long_ ABSL_GUARDED_BY(mutex_), short_ ABSL_GUARDED_BY(mutex_);
  TimeShare share_ ABSL_GUARDED_BY(mutex_);
  // They land in order, even on different subgroups. So a rank that hangs soon halts the whole
  // group, which is how it is noticed.
  std::deque<SentSlice> sent_ ABSL_GUARDED_BY(mutex_);
  double first_since_ ABSL_GUARDED_BY(mutex_) = 0;  // When the first of those came to be so.
  int64_t next_sequence_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_SEQUENCER_H_

#include "server/coordinator/sequencer.h"

#include <algorithm>

#include "server/common/await.h"

namespace ringfold {
namespace {

// Another slice is sent while those in flight are predicted to take less than this.
constexpr double kLookaheadSeconds = 2 * Sequencer::kSliceSeconds;
constexpr size_t kMostInFlight = 32;

}  // namespace

absl::Status Sequencer::Run(int64_t id, Range crew, const Estimate& estimate,
                            absl::FunctionRef<absl::Status(double)> progress, v1::Summary& summary,
                            Cargo cargo) {
  Job job{id, crew, Slicer(estimate, kSliceSeconds), summary, cargo};
  const double total_seconds = job.slicer.remaining_seconds();
  while (summary.ranks_size() < world_) summary.add_ranks();

  const absl::MutexLock lock(mutex_);
  if (!status_.ok()) return status_;
  jobs_.push_back(&job);
  Dispatch();
  const auto has_landed = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return !status_.ok() || job.in_flight == 0;
  };
  const auto is_over = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return !status_.ok() || (job.slicer.done() && has_landed());
  };
  absl::Status status = Await(mutex_, is_over, [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    absl::ReleasableMutexLock reading(mutex_);
    const double fraction = total_seconds > 0 ? std::min(1.0, job.done_seconds / total_seconds) : 0;
    reading.Release();
    return progress(fraction);
  });
  jobs_.remove(&job);
  mutex_.Await(absl::Condition(&has_landed));
  status.Update(status_);
  return status;
}

void Sequencer::OnSliceDone(int rank, const rpc::SliceDone& done) {
  const absl::MutexLock lock(mutex_);
  const int64_t index = done.sequence() - (next_sequence_ - std::ssize(flights_));
  if (index < 0 || index >= std::ssize(flights_)) return;
  Flight& flight = flights_[index];
  --flight.ranks_left;
  v1::RankUsage& usage = *flight.job->summary.mutable_ranks(rank);
  usage.set_compute_seconds(usage.compute_seconds() + done.usage().compute_seconds());
  usage.set_exposed_communication_seconds(usage.exposed_communication_seconds() +
                                          done.usage().exposed_communication_seconds());
  usage.set_sent_bytes(usage.sent_bytes() + done.usage().sent_bytes());
  flight.job->summary.mutable_timeline()->MergeFrom(done.spans());
  if (!done.outputs().empty())
    flight.job->cargo.outputs[rank - flight.job->crew.begin] = done.outputs();
  flight.busy_seconds = std::max(flight.busy_seconds, done.usage().compute_seconds());

  for (; !flights_.empty() && flights_.front().ranks_left == 0; flights_.pop_front()) {
    --flights_.front().job->in_flight;
    flights_.front().job->done_seconds += flights_.front().seconds;
    flights_.front().job->busy_seconds += flights_.front().busy_seconds;
  }
  Dispatch();
}

void Sequencer::Abort(const absl::Status& reason) {
  const absl::MutexLock lock(mutex_);
  status_.Update(reason);
  jobs_.clear();
  flights_.clear();
}

void Sequencer::Dispatch() {
  double seconds = 0;
  for (const Flight& flight : flights_) seconds += flight.seconds * flight.job->slowness();
  while (!jobs_.empty() && seconds < kLookaheadSeconds && flights_.size() < kMostInFlight) {
    const auto turn = next_sequence_ % 2 == 0
                          ? jobs_.begin()
                          : std::ranges::min_element(jobs_, {}, [](const Job* job) {
                              return job->slicer.remaining_seconds();
                            });
    Job& job = **turn;
    const Slicer::Cut cut = job.slicer.Next(job.slowness());
    if (job.slicer.done()) jobs_.erase(turn);
    flights_.push_back({&job, cut.seconds, job.crew.size()});
    ++job.in_flight;
    seconds += cut.seconds * job.slowness();

    rpc::RunSlice order;
    order.set_sequence(next_sequence_++);
    order.set_job(job.id);
    order.set_first_round(cut.slice.rounds.begin);
    order.set_end_round(cut.slice.rounds.end);
    order.set_portion(cut.slice.portion.index);
    order.set_portions(cut.slice.portion.count);
    const std::span<rpc::SmallJob> inputs = std::exchange(job.cargo.inputs, {});
    for (int64_t i = 0; i < job.crew.size(); ++i) {
      rpc::RunSlice own = order;
      if (!inputs.empty()) *own.mutable_small_job() = std::move(inputs[i]);
      send_(static_cast<int>(job.crew.begin + i), std::move(own));
    }
  }
}

}  // namespace ringfold

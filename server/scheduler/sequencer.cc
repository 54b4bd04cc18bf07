#include "server/scheduler/sequencer.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

// Another slice is sent while those in flight are predicted to take less than this.
constexpr double kLookaheadSeconds = 2 * Sequencer::kSliceSeconds;
constexpr size_t kMostInFlight = 32;
constexpr double kProgressSeconds = 0.1, kTickSeconds = TimeShare::kTurnSeconds / 8;

}  // namespace

std::shared_ptr<Sequencer> Sequencer::For(Epoch& epoch) {
  auto sequencer =
      std::make_shared<Sequencer>(epoch.world(), [&epoch](int rank, rpc::RunSlice slice) {
        rpc::JoinResponse order;
        order.set_epoch(epoch.id());
        *order.mutable_run_slice() = std::move(slice);
        epoch.member(rank).Send(std::move(order));
      });
  epoch.Observe(sequencer);
  return sequencer;
}

absl::Status Sequencer::Run(int64_t id, Range subgroup, const Estimate& estimate,
                            absl::FunctionRef<absl::Status(double)> progress, v1::Summary& summary,
                            Turns& turns, Riders riders) {
  Slicer slicer(estimate, kSliceSeconds);
  const double total_seconds = slicer.remaining_seconds();
  while (summary.ranks_size() < world_) summary.add_ranks();
  turns.rank_ends.resize(world_);

  const absl::MutexLock lock(mutex_);
  if (!status_.ok()) return status_;
  Job job{id,       total_seconds > kSliceSeconds ? long_ : short_,
          subgroup, std::move(slicer),
          summary,  turns,
          riders};
  Account();
  job.kind.queue.push_back(&job);
  Account();
  Dispatch();
  const auto has_landed = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return !status_.ok() || job.in_flight == 0;
  };
  const auto is_over = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return !status_.ok() || (job.slicer.done() && has_landed());
  };
  // No slice lands during a pause of the short jobs, so the oldest long one watches for its end.
  const auto watches = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return share_.is_contended() && !long_.queue.empty() && long_.queue.front() == &job;
  };
  absl::Status status;
  for (double report = Now() + kProgressSeconds; status.ok() && !is_over();) {
    const bool watched = watches();
    const auto has_event = [&] { return is_over() || (!watched && watches()); };
    mutex_.AwaitWithTimeout(absl::Condition(&has_event),
                            absl::Seconds(watched ? kTickSeconds : report - Now()));
    if (watched) {
      Account();
      Dispatch();
    }
    if (is_over() || Now() < report) continue;
    const double fraction = total_seconds > 0 ? std::min(1.0, job.done_seconds / total_seconds) : 0;
    turns.is_waiting = sent_.empty() || sent_.front().job != &job;
    mutex_.unlock();
    status = progress(fraction);
    mutex_.lock();
    report = Now() + kProgressSeconds;
  }
  if (!job.slicer.done()) {
    job.kind.queue.remove(&job);
    Account();
    Dispatch();
  }
  mutex_.Await(absl::Condition(&has_landed));
  // On ranks of its own it may have run while an earlier slice had yet to land.
  turns.own_seconds = std::max(turns.own_seconds, job.busy_seconds);
  status.Update(status_);
  status.Update(job.refusal);
  return status;
}

void Sequencer::OnSliceDone(int rank, const rpc::SliceDone& done) {
  const absl::MutexLock lock(mutex_);
  const int64_t index = done.sequence() - (next_sequence_ - std::ssize(sent_));
  if (index < 0 || index >= std::ssize(sent_)) return;
  SentSlice& slice = sent_[index];
  --slice.ranks_left;
  const double now = slice.job->turns.rank_ends[rank] = Now();
  v1::RankUsage& usage = *slice.job->summary.mutable_ranks(rank);
  usage.set_compute_seconds(usage.compute_seconds() + done.usage().compute_seconds());
  usage.set_exposed_communication_seconds(usage.exposed_communication_seconds() +
                                          done.usage().exposed_communication_seconds());
  usage.set_sent_bytes(usage.sent_bytes() + done.usage().sent_bytes());
  slice.job->summary.mutable_timeline()->MergeFrom(done.spans());
  const rpc::Answer& answer = done.answer();
  if (answer.code() != 0)
    slice.job->refusal.Update(
        absl::ResourceExhaustedError(absl::StrCat("rank ", rank, ": ", answer.error())));
  if (!answer.outputs().empty())
    slice.job->riders.outputs[rank - slice.job->subgroup.begin] = answer.outputs();
  slice.busy_seconds = std::max(slice.busy_seconds, done.usage().compute_seconds());

  Account();
  for (; !sent_.empty() && sent_.front().ranks_left == 0; sent_.pop_front()) {
    --sent_.front().job->kind.in_flight;
    --sent_.front().job->in_flight;
    sent_.front().job->turns.own_seconds += now - std::exchange(first_since_, now);
    sent_.front().job->done_seconds += sent_.front().seconds;
    sent_.front().job->busy_seconds += sent_.front().busy_seconds;
  }
  Dispatch();
}

void Sequencer::Abort(const absl::Status& reason) {
  const absl::MutexLock lock(mutex_);
  status_.Update(reason);
  if (!sent_.empty()) {
    interrupted_ = sent_.front().job->id;
    sent_.front().job->turns.own_seconds += Now() - first_since_;
  }
  long_ = short_ = {};
  sent_.clear();
}

std::optional<int64_t> Sequencer::interrupted() {
  const absl::MutexLock lock(mutex_);
  return interrupted_;
}

void Sequencer::Account() {
  share_.Advance(Now(), long_.has_work(), short_.has_work(),
                 !sent_.empty() && &sent_.front().job->kind == &long_);
}

void Sequencer::Dispatch() {
  double seconds = 0;
  for (const SentSlice& slice : sent_) seconds += slice.seconds * slice.job->slowness();
  const bool is_contended = share_.is_contended() && !long_.queue.empty();
  const auto has_room = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return seconds < (is_contended ? 2 * TimeShare::kTurnSeconds : kLookaheadSeconds) &&
           sent_.size() < kMostInFlight;
  };
  if (is_contended && long_.in_flight == 0 && share_.MayRunLong(short_.has_work()))
    seconds += SendNext(long_, TimeShare::kTurnSeconds);
  while (!short_.queue.empty() && has_room() && (!is_contended || share_.MayRunShort()))
    seconds += SendNext(short_, kSliceSeconds);
  while (!is_contended && !long_.queue.empty() && has_room())
    seconds += SendNext(long_, kSliceSeconds);
}

double Sequencer::SendNext(Kind& kind, double seconds) {
  const auto turn = kind.turns++ % 2 == 0
                        ? kind.queue.begin()
                        : std::ranges::min_element(kind.queue, {}, [](const Job* job) {
                            return job->slicer.remaining_seconds();
                          });
  Job& job = **turn;
  const Slicer::Cut cut = job.slicer.Next(job.slowness() * kSliceSeconds / seconds);
  if (job.slicer.done()) kind.queue.erase(turn);
  if (sent_.empty()) first_since_ = Now();
  sent_.push_back({&job, cut.seconds, job.subgroup.size()});
  ++job.in_flight;
  ++kind.in_flight;

  rpc::RunSlice order;
  order.set_sequence(next_sequence_++);
  order.set_job(job.id);
  order.set_first_round(cut.slice.rounds.begin);
  order.set_end_round(cut.slice.rounds.end);
  order.set_portion(cut.slice.portion.index);
  order.set_portions(cut.slice.portion.count);
  const std::span<rpc::RunSlice> riders = std::exchange(job.riders.orders, {});
  for (int64_t i = 0; i < job.subgroup.size(); ++i) {
    rpc::RunSlice own = riders.empty() ? rpc::RunSlice() : std::move(riders[i]);
    own.MergeFrom(order);
    send_(static_cast<int>(job.subgroup.begin + i), std::move(own));
  }
  return cut.seconds * job.slowness();
}

}  // namespace ringfold

#include "engine/runtime/execution.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/base/status.h"

namespace ringfold {

absl::StatusOr<std::shared_ptr<Execution>> Execution::Create(std::shared_ptr<Plan> plan,
                                                             Backend& backend, Bindings bindings,
                                                             std::shared_ptr<const void> owner) {
  std::shared_ptr<Execution> execution(new Execution(backend));
  ASSIGN_OR_RETURN(execution->workspace_, backend.NewWorkspace(plan->workspace_bytes()));
  execution->plan_ = std::move(plan);
  execution->bindings_ = std::move(bindings);
  execution->owner_ = std::move(owner);
  return execution;
}

void Execution::Launch(const Slice& slice, Done done) {
  Stream& compute = backend_.stream(kComputeLane);
  Stream& communication = backend_.stream(kCommunicationLane);
  if (!start_) backend_.FenceUploads();
  compute.BeginBatch();
  communication.BeginBatch();
  const absl::Cleanup end = [&] {
    compute.EndBatch();
    communication.EndBatch();
  };
  if (!start_) start_ = compute.Record();
  std::vector<Plan::Interval> intervals;
  if (absl::Status status = plan_->Run(bindings_, workspace(), compute, slice, &intervals);
      !status.ok())
    compute.Fail(std::move(status));
  // The workspace must outlast the exchanges, even if no later slice comes to wait for them.
  const auto is_exchange = [](const Plan::Interval& interval) {
    return interval.step != nullptr && interval.step->lane() == kCommunicationLane;
  };
  if (std::ranges::any_of(intervals, is_exchange))
    communication.Notify([self = shared_from_this()](const absl::Status&) {});

  compute.Notify([self = shared_from_this(), intervals = std::move(intervals),
                  done = std::move(done)](const absl::Status& status) mutable {
    std::move(done)(status.ok() ? absl::StatusOr<Usage>(self->Account(std::move(intervals)))
                                : status);
  });
}

Usage Execution::Account(std::vector<Plan::Interval> intervals) {
  Usage usage;
  const auto add_span = [&](const Plan::Interval& interval) {
    const Step& step = *interval.step;
    usage.spans.push_back({.lane = step.lane(),
                           .name = step.name(),
                           .round = step.round,
                           .begin = interval.begin->time() - start_->time(),
                           .end = interval.end->time() - start_->time()});
  };
  for (Plan::Interval& interval : intervals) {
    if (interval.step == nullptr) {
      usage.exposed_seconds += interval.end->time() - interval.begin->time();
    } else if (const auto* exchange = std::get_if<Exchange>(&interval.step->operation)) {
      for (const Exchange::Message& send : exchange->sends)
        usage.sent_bytes += BytesOf(schedule(), send);
      exchanges_.push_back(std::move(interval));
    } else {
      usage.compute_seconds += interval.end->time() - interval.begin->time();
      add_span(interval);
    }
  }
  for (; !exchanges_.empty() && exchanges_.front().end->reached(); exchanges_.pop_front())
    add_span(exchanges_.front());
  return usage;
}

}  // namespace ringfold

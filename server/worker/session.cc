#include "server/worker/session.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/blocking_counter.h"
#include "engine/base/status.h"
#include "engine/reference/self_test.h"
#include "server/common/secrets.h"

namespace ringfold {
namespace {

absl::Status EpochIsOver() { return absl::UnavailableError("the epoch is over"); }

void WriteUsage(Usage usage, int rank, bool with_spans, rpc::SliceDone& done) {
  done.mutable_usage()->set_compute_seconds(usage.compute_seconds);
  done.mutable_usage()->set_exposed_communication_seconds(usage.exposed_seconds);
  done.mutable_usage()->set_sent_bytes(usage.sent_bytes);
  if (!with_spans) return;
  for (Span& span : usage.spans) {
    span.rank = rank;
    *done.add_spans() = ToMessage(span);
  }
}

}  // namespace

absl::Status Session::Follow(const rpc::JoinResponse& order) {
  if (order.has_form()) return Connect(order.form());
  if (order.has_run_slice()) return Run(order.run_slice());
  if (order.has_drop_job()) Drop(order.drop_job());
  if (order.has_free_page()) {
    Pages::node_type page;  // Freed once the lock is let go.
    const absl::MutexLock lock(mutex_);
    page = pages_.extract(order.free_page());
  }
  return absl::OkStatus();
}

absl::Status Session::Connect(const rpc::Form& form) {
  const std::vector<std::string> addresses(form.transport_addresses().begin(),
                                           form.transport_addresses().end());
  const int world = form.transport_addresses_size();
  RETURN_IF_ERROR(device_.transport->Connect(epoch_, rank_, addresses));
  RETURN_IF_ERROR(reference::CheckExchange(*device_.backend, *device_.transport, rank_, world));
  ASSIGN_OR_RETURN(auto buffer, device_.backend->NewPage(kMostSmallBytes, {}));
  stand_in_ = std::make_unique<StandIn>(*device_.backend, std::move(buffer));
  {
    const absl::MutexLock lock(mutex_);
    connected_ = true;
  }
  rpc::JoinRequest event;
  event.mutable_connected();
  report_(std::move(event));
  return absl::OkStatus();
}

absl::Status Session::Load(const rpc::SmallJob& small) {
  ASSIGN_OR_RETURN(const std::shared_ptr<RankJob> job,
                   Open(epoch_, small.start(), /*is_small=*/true));
  for (const rpc::Data& input : small.inputs())
    RETURN_IF_ERROR(job->Write(input.tensor(), input.bytes()));
  return job->Tally(/*seal=*/true).status();
}

absl::Status Session::Run(const rpc::RunSlice& order) {
  if (order.has_small_job()) RETURN_IF_ERROR(Load(order.small_job()));
  absl::ReleasableMutexLock lock(mutex_);
  const auto found = jobs_.find(order.job());
  if (found == jobs_.end()) return absl::InternalError("a slice came for an unknown job");
  const std::shared_ptr<RankJob> job = found->second.job;
  const bool wants_timeline = found->second.wants_timeline;
  slices_.push_back(order.sequence());
  lock.Release();
  return job->Launch(
      {{order.first_round(), order.end_round()}, {order.portion(), order.portions()}},
      [this, job, id = order.job(), sequence = order.sequence(), wants_timeline](
          absl::StatusOr<Usage> usage, bool is_last) {
        rpc::JoinRequest event;
        rpc::SliceDone& done = *event.mutable_slice_done();
        absl::Status status = usage.status();
        if (status.ok() && is_last) status = Conclude(id, *job, done);
        if (status.ok()) {
          done.set_sequence(sequence);
          WriteUsage(*std::move(usage), rank_, wants_timeline, done);
          const absl::MutexLock done_lock(mutex_);
          std::erase(slices_, sequence);
        } else {
          event.set_failure(status.message());
        }
        report_(std::move(event));
      });
}

absl::Status Session::Conclude(int64_t id, RankJob& job, rpc::SliceDone& done) {
  {
    const absl::MutexLock lock(mutex_);
    const auto found = jobs_.find(id);
    if (found == jobs_.end()) return absl::OkStatus();
    pages_.merge(found->second.new_pages);
    if (!found->second.is_small) return absl::OkStatus();
    done.set_refusal(found->second.refusal.message());
    jobs_.erase(found);
  }
  if (!done.refusal().empty()) return absl::OkStatus();
  absl::Cord outputs;
  for (int output = 0; output < job.outputs(); ++output) {
    RETURN_IF_ERROR(job.Read(output, [&](absl::Cord bytes) {
      outputs.Append(std::move(bytes));
      return absl::OkStatus();
    }));
  }
  done.set_outputs(outputs);
  return absl::OkStatus();
}

absl::StatusOr<PageMemory> Session::FindPages(const rpc::StepSpec& step, Pages& new_pages) {
  if (step.contexts().empty()) return PageMemory();
  const int64_t token_bytes = ShapeOf(step.shape()).token_bytes();
  const auto find = [this](int64_t id) -> absl::StatusOr<std::shared_ptr<std::byte>> {
    const absl::MutexLock lock(mutex_);
    const auto found = pages_.find(id);
    if (found == pages_.end())
      return absl::InternalError(absl::StrCat("page ", id, " is not here"));
    return found->second;
  };
  PageMemory memory;
  for (const rpc::ContextPages& context : step.contexts()) {
    for (int index = 0; index < context.pages_size(); ++index) {
      const int64_t id = context.pages(index);
      std::shared_ptr<std::byte>& page = memory.emplace_back();
      if (id % step.world() != rank_) continue;
      if (index < context.first_new()) {
        ASSIGN_OR_RETURN(page, find(id));
        continue;
      }
      std::shared_ptr<std::byte> source;
      if (index == context.first_new() && context.has_copy_of()) {
        ASSIGN_OR_RETURN(source, find(context.copy_of()));
      }
      const size_t copied = source ? context.length() % context.page_tokens() * token_bytes : 0;
      ASSIGN_OR_RETURN(page, device_.backend->NewPage(context.page_tokens() * token_bytes,
                                                      {source.get(), copied}));
      new_pages[id] = page;
    }
  }
  return memory;
}

absl::StatusOr<std::shared_ptr<RankJob>> Session::Open(int64_t epoch, const rpc::StartJob& start,
                                                       bool is_small) {
  if (const absl::MutexLock lock(mutex_); closed_ || epoch != epoch_ || !connected_)
    return EpochIsOver();
  ASSIGN_OR_RETURN(const Request request, ReadRequest(start.spec()));
  ASSIGN_OR_RETURN(Problem built, request.Build(std::string(start.descriptors())));
  const auto problem = std::make_shared<const Problem>(std::move(built));
  const Strategy strategy{static_cast<Strategy::Kind>(start.strategy()), start.ulysses_degree()};
  const auto plan = [&] {
    Schedule schedule =
        MakePlanner(*problem, strategy, start.subgroup_size())(rank_ - start.first_rank());
    if (start.has_results_apart()) SetResultApart(schedule);
    ShiftPeers(schedule, start.first_rank());
    return schedule;
  };

  Entry entry{.wants_timeline = request.reporting.timeline(), .is_small = is_small};
  auto execution = [&]() -> absl::StatusOr<std::shared_ptr<Execution>> {
    Schedule schedule = plan();
    ASSIGN_OR_RETURN(PageMemory pages, FindPages(start.spec().step(), entry.new_pages));
    return Execution::Create(problem, std::move(schedule), *device_.backend, *device_.transport,
                             std::move(pages));
  }();
  if (is_small && absl::IsResourceExhausted(execution.status())) {
    entry.refusal = execution.status();
    entry.new_pages.clear();
    execution = Execution::Create(problem, StandIn::Fit(plan()), *stand_in_, *device_.transport);
  }
  RETURN_IF_ERROR(execution.status());
  entry.job = std::make_shared<RankJob>(*std::move(execution), request);
  const absl::MutexLock lock(mutex_);
  if (!start.ticket().empty()) tickets_[entry.ticket_digest = Digest(start.ticket())] = start.job();
  return (jobs_[start.job()] = std::move(entry)).job;
}

absl::StatusOr<std::shared_ptr<RankJob>> Session::Redeem(std::string_view ticket) {
  const std::string digest = Digest(ticket);
  const absl::MutexLock lock(mutex_);
  const auto found = tickets_.find(digest);
  if (found == tickets_.end())
    return absl::PermissionDeniedError("the ticket is wrong, or its call has ended");
  return jobs_.at(found->second).job;
}

void Session::Drop(int64_t id) {
  absl::ReleasableMutexLock lock(mutex_);
  const auto node = jobs_.extract(id);
  if (node.empty()) return;
  tickets_.erase(node.mapped().ticket_digest);
  lock.Release();
  node.mapped().job->Abandon();
}

void Session::Describe(rpc::Heartbeat& heartbeat) {
  heartbeat.set_activity(device_.backend->activity() + device_.transport->activity());
  const absl::MutexLock lock(mutex_);
  if (!slices_.empty()) heartbeat.set_slice(slices_.front());
}

void Session::Close() {
  {
    const absl::MutexLock lock(mutex_);
    closed_ = true;
  }
  device_.transport->Abort();
  absl::BlockingCounter busy(kLanes);
  for (const Lane lane : {kComputeLane, kCommunicationLane}) {
    device_.backend->stream(lane).Fail(EpochIsOver());
    device_.backend->stream(lane).Notify([&](const absl::Status&) { busy.DecrementCount(); });
  }
  busy.Wait();
}

}  // namespace ringfold

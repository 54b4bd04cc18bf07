#include "server/worker/session.h"

#include <new>
#include <string>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/blocking_counter.h"
#include "engine/base/status.h"
#include "engine/reference/self_test.h"
#include "server/common/secrets.h"

namespace ringfold {
namespace {

rpc::Answer WithStatus(rpc::Answer answer, const rpc::JobOrder& order, const absl::Status& status) {
  answer.set_question(order.question());
  answer.set_code(static_cast<int>(status.code()));
  answer.set_error(status.message());
  return answer;
}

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

absl::Status Session::Follow(rpc::JoinResponse order) {
  if (order.has_form()) return Connect(order.form());
  if (order.has_run_slice()) return Run(order.run_slice());
  if (order.unused().is_in_vault()) {
    vault_.Free(order.unused());
  } else if (order.has_unused()) {
    const auto& bounds = order.unused().bounds();
    for (int i = 0; i + 1 < bounds.size(); i += 2)
      device_.backend->slab().Free({bounds[i], bounds[i + 1]});
  } else if (order.job().has_page()) {
    const rpc::PageAccess& access = order.job().page();
    const absl::StatusOr<absl::Cord> read = access.vault_file() == rpc::VAULT_FILE_UNSPECIFIED
                                                ? ringfold::Obey(access, *device_.backend)
                                                : vault_.Obey(access);
    rpc::JoinRequest event;
    *event.mutable_answer() = WithStatus({}, order.job(), read.status());
    event.mutable_answer()->set_outputs(read.value_or(absl::Cord()));
    report_(std::move(event));
  } else if (order.job().drop()) {
    Drop(order.job().job());
  } else if (order.has_job()) {
    Enqueue(std::move(*order.mutable_job()));
  }
  return absl::OkStatus();
}

absl::Status Session::Connect(const rpc::Form& form) {
  const std::vector<std::string> addresses(form.transport_addresses().begin(),
                                           form.transport_addresses().end());
  const int world = form.transport_addresses_size();
  RETURN_IF_ERROR(device_.transport->Connect(epoch_, rank_, addresses));
  RETURN_IF_ERROR(reference::CheckExchange(*device_.backend, *device_.transport, rank_, world));
  ASSIGN_OR_RETURN(auto buffer, device_.backend->NewWorkspace(kMostSmallBytes));
  stand_in_ = std::make_unique<StandIn>(*device_.backend, std::move(buffer));
  rpc::JoinRequest event;
  event.mutable_connected();
  report_(std::move(event));
  return absl::OkStatus();
}

void Session::Enqueue(rpc::JobOrder order) {
  absl::ReleasableMutexLock lock(mutex_);
  std::shared_ptr<Entry>& entry = jobs_[order.job()];
  if (!entry) entry = std::make_shared<Entry>();
  try {
    if (!entry->has_thread && entry->failure.ok()) {
      std::thread([this, entry]() mutable {
        Work(entry);
        entry.reset();  // The workspace must not outlive the session.
        const absl::MutexLock ending(mutex_);
        --threads_;
      }).detach();
      entry->has_thread = true;
      ++threads_;
    }
  } catch (const std::system_error&) {
    entry->failure = absl::ResourceExhaustedError("cannot allocate a thread for the job");
  }
  if (entry->has_thread) return entry->orders.push_back(std::move(order));
  rpc::JoinRequest event;
  *event.mutable_answer() = WithStatus({}, order, entry->failure);
  lock.Release();
  report_(std::move(event));
}

void Session::Work(const std::shared_ptr<Entry>& entry) {
  const auto has_event = [&] { return entry->is_dropped || !entry->orders.empty(); };
  while (true) {
    absl::ReleasableMutexLock lock(mutex_, absl::Condition(&has_event));
    if (entry->is_dropped) return;
    const rpc::JobOrder order = std::move(entry->orders.front());
    entry->orders.pop_front();
    lock.Release();
    rpc::JoinRequest event;
    *event.mutable_answer() = Obey(order, *entry);
    if (order.question() != 0) report_(std::move(event));
  }
}

rpc::Answer Session::Obey(const rpc::JobOrder& order, Entry& entry) {
  rpc::Answer answer;
  absl::Status status;
  try {
    if (order.has_start()) status = Open(order.start(), /*rides=*/false, entry);
    absl::ReleasableMutexLock lock(mutex_);
    status.Update(entry.failure);
    const std::shared_ptr<RankJob> job = entry.job;
    lock.Release();
    if (status.ok())
      status = job ? job->Obey(order, answer) : absl::InternalError("the job is not known");
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("cannot allocate the job's plan or messages");
  }
  const absl::MutexLock lock(mutex_);
  entry.failure.Update(status);
  return WithStatus(std::move(answer), order, status);
}

absl::StatusOr<std::unique_ptr<Plan>> Session::MakePlan(const rpc::StartJob& start,
                                                        const Request& request, const Views& views,
                                                        StepPages* pages) {
  ASSIGN_OR_RETURN(Problem built, request.Build(std::string(start.descriptors())));
  const auto problem = std::make_shared<const Problem>(std::move(built));
  const Strategy strategy{static_cast<Strategy::Kind>(start.strategy()), start.ulysses_degree()};
  Schedule schedule =
      MakePlanner(*problem, strategy, start.subgroup_size())(rank_ - start.first_rank());
  if (start.has_results_apart()) SetResultApart(schedule);
  ShiftPeers(schedule, start.first_rank());
  Transport* transport = device_.transport.get();
  if (pages == nullptr)
    return Plan::Create(problem, StandIn::Fit(std::move(schedule)), *stand_in_, transport);
  ASSIGN_OR_RETURN(PageMemory memory,
                   pages->Locate(start.spec().step(), rank_, device_.backend->slab()));
  return Plan::Create(problem, std::move(schedule), *device_.backend, transport, views,
                      std::move(memory));
}

absl::Status Session::Open(const rpc::StartJob& start, bool rides, Entry& entry) {
  ASSIGN_OR_RETURN(const Request request, ReadRequest(start.spec()));
  ASSIGN_OR_RETURN(const std::shared_ptr<const DeviceTensors> tensors, imports_.Open(request));
  StepPages pages;
  auto execution = [&]() -> absl::StatusOr<std::shared_ptr<Execution>> {
    ASSIGN_OR_RETURN(std::shared_ptr<Plan> plan, plans_.Get(start, tensors->views, [&] {
      return MakePlan(start, request, tensors->views, &pages);
    }));
    return Execution::Create(std::move(plan), *device_.backend, tensors->views.like, tensors);
  }();
  const absl::Status refusal = execution.status();
  if (rides && absl::IsResourceExhausted(refusal)) {
    pages = {};
    ASSIGN_OR_RETURN(std::unique_ptr<Plan> plan, MakePlan(start, request, {}, nullptr));
    execution = Execution::Create(std::move(plan), *stand_in_);
  }
  RETURN_IF_ERROR(execution.status());
  const auto job = std::make_shared<RankJob>(*std::move(execution), request, tensors->ready.get());
  const absl::MutexLock lock(mutex_);
  if (entry.is_dropped) return absl::CancelledError("the job was dropped");
  entry.job = job;
  entry.failure = refusal;
  entry.pages = std::move(pages);
  entry.wants_timeline = request.reporting.timeline();
  if (!start.ticket().empty()) tickets_[entry.ticket_digest = Digest(start.ticket())] = job;
  return absl::OkStatus();
}

absl::Status Session::Run(const rpc::RunSlice& order) {
  absl::ReleasableMutexLock lock(mutex_);
  std::shared_ptr<Entry>& known = jobs_[order.job()];
  const std::shared_ptr<Entry> entry = known ? known : known = std::make_shared<Entry>();
  if (order.has_after()) entry->after = order.after();
  slices_.push_back(order.sequence());
  lock.Release();
  if (order.has_before()) {
    rpc::Answer unwanted;
    RETURN_IF_ERROR(Open(order.before().start(), /*rides=*/true, *entry));
    RETURN_IF_ERROR(entry->job->Obey(order.before(), unwanted));
    for (const rpc::PageAccess& copy : order.copies()) {
      const absl::Status written = vault_.Obey(copy).status();
      const absl::MutexLock failing(mutex_);
      if (!written.ok()) entry->failure.Update(absl::ResourceExhaustedError(written.message()));
    }
  }
  if (!entry->job) return absl::InternalError("a slice came for an unknown job");
  if (order.first_round() == 0 && order.portion() == 0)
    RETURN_IF_ERROR(entry->pages.Begin(device_.backend->slab()));
  return entry->job->Launch(
      {{order.first_round(), order.end_round()}, {order.portion(), order.portions()}},
      [this, entry, id = order.job(), sequence = order.sequence()](absl::StatusOr<Usage> usage,
                                                                   bool is_last) {
        rpc::JoinRequest event;
        rpc::SliceDone& done = *event.mutable_slice_done();
        absl::Status status = usage.status();
        if (status.ok() && is_last) status = Conclude(id, *entry, done);
        if (status.ok()) {
          done.set_sequence(sequence);
          WriteUsage(*std::move(usage), rank_, entry->wants_timeline, done);
          const absl::MutexLock done_lock(mutex_);
          std::erase(slices_, sequence);
        } else {
          event.set_failure(status.message());
        }
        report_(std::move(event));
      });
}

absl::Status Session::Conclude(int64_t id, Entry& entry, rpc::SliceDone& done) {
  absl::ReleasableMutexLock lock(mutex_);
  if (entry.is_dropped) return absl::OkStatus();
  entry.pages.Keep(device_.backend->slab());
  const std::optional<rpc::JobOrder> after = std::exchange(entry.after, std::nullopt);
  lock.Release();
  if (!after) return absl::OkStatus();
  const rpc::Answer& answer = *done.mutable_answer() = Obey(*after, entry);
  if (after->drop()) Drop(id);
  const absl::Status status(static_cast<absl::StatusCode>(answer.code()), answer.error());
  return absl::IsResourceExhausted(status) ? absl::OkStatus() : status;
}

absl::StatusOr<std::shared_ptr<RankJob>> Session::Redeem(std::string_view ticket) {
  const std::string digest = Digest(ticket);
  const absl::MutexLock lock(mutex_);
  const auto found = tickets_.find(digest);
  if (found == tickets_.end())
    return absl::PermissionDeniedError("the ticket is wrong, or its call has ended");
  return found->second;
}

void Session::Drop(int64_t id) {
  absl::ReleasableMutexLock lock(mutex_);
  const auto node = jobs_.extract(id);
  if (node.empty()) return;
  node.mapped()->is_dropped = true;
  tickets_.erase(node.mapped()->ticket_digest);
  const std::shared_ptr<RankJob> job = node.mapped()->job;
  lock.Release();
  if (job) job->Abandon();
}

void Session::Describe(rpc::Heartbeat& heartbeat) {
  heartbeat.set_activity(device_.backend->activity() + device_.transport->activity());
  const absl::MutexLock lock(mutex_);
  if (!slices_.empty()) heartbeat.set_slice(slices_.front());
}

void Session::Close() {
  device_.transport->Abort();
  absl::BlockingCounter busy(kLanes);
  for (const Lane lane : {kComputeLane, kCommunicationLane}) {
    device_.backend->stream(lane).Fail(absl::UnavailableError("the epoch is over"));
    device_.backend->stream(lane).Notify([&](const absl::Status&) { busy.DecrementCount(); });
  }
  busy.Wait();
  while (true) {
    absl::ReleasableMutexLock lock(mutex_);
    if (jobs_.empty()) break;
    const int64_t id = jobs_.begin()->first;
    lock.Release();
    Drop(id);
  }
  const auto is_idle = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return threads_ == 0; };
  const absl::MutexLock lock(mutex_, absl::Condition(&is_idle));
}

}  // namespace ringfold

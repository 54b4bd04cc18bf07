#include "server/coordinator.h"

#include <functional>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/str_format.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "server/accounts.h"
#include "server/common/hardware_messages.h"
#include "server/scheduler/calibration.h"
#include "server/transfer/enclosures.h"

namespace ringfold {
namespace {

constexpr size_t kLongestLabel = 256;

absl::Status CompleteSeed(rpc::JobSpec& spec) {
  const auto lacks_seed = [](const v1::AttendOptions& x) {
    return x.dropout() > 0 && !x.has_seed();
  };
  if (lacks_seed(spec.backward().options()))
    return Invalid("the backward call has dropout and no seed; expected the forward call's");
  if (lacks_seed(spec.attend().options())) {
    thread_local absl::BitGen random;
    // It stays exact in JSON and as a double.
    spec.mutable_attend()->mutable_options()->set_seed(absl::Uniform<uint64_t>(random) >> 11);
  }
  return absl::OkStatus();
}

}  // namespace

Coordinator::Coordinator(const CoordinatorOptions& options, const Regions& regions)
    : options_(options),
      regions_(regions),
      host_id_(HostId()),
      metrics_(options.group.world),
      planning_(1, kPlanningBytes, options.max_waiting),
      contexts_(metrics_, options.contexts),
      group_(options.group, metrics_, std::bind_front(&Coordinator::StartEpoch, this)),
      producers_(options.stall_seconds) {}

absl::StatusOr<std::shared_ptr<Workload>> Coordinator::StartEpoch(
    const std::shared_ptr<Epoch>& epoch, Capabilities offered) {
  const std::shared_ptr<Sequencer> sequencer = Sequencer::For(*epoch);
  Hardware hardware = rates().value_or(options_.hardware);
  hardware.kernels = std::move(offered.kernels);
  if (options_.measure_hardware && !rates()) {
    ASSIGN_OR_RETURN(hardware, Calibrate(*epoch, *sequencer, hardware));
  }
  {
    const absl::MutexLock lock(mutex_);
    rates_ = hardware;
  }
  if (hardware.memory_bytes == 0 || offered.memory_bytes < hardware.memory_bytes)
    hardware.memory_bytes = offered.memory_bytes;
  auto scheduler =
      std::make_shared<Scheduler>(epoch, sequencer, std::move(hardware),
                                  std::move(offered.shard_addresses), options_.max_waiting);
  RETURN_IF_ERROR(contexts_.Adopt(scheduler));
  return scheduler;
}

std::optional<Hardware> Coordinator::rates() const {
  const absl::MutexLock lock(mutex_);
  return rates_;
}

absl::StatusOr<JobRecord> Coordinator::Serve(Problem::Kind method, const std::string& caller,
                                             absl::StatusOr<rpc::JobSpec> spec, Call& call) {
  thread_local absl::InsecureBitGen random;
  const double start = Now();
  JobRecord record;
  const std::string id = absl::StrFormat("%016x", absl::Uniform<uint64_t>(random));
  record.summary.set_request_id(id);
  // These must not tell plans, or producers' headers, apart.
  std::string label;
  TraceContext trace;
  if (spec.ok()) {
    v1::Reporting& reporting = ReportingOf(*spec);
    label.swap(*reporting.mutable_label());
    trace.traceparent.swap(*reporting.mutable_traceparent());
    trace.tracestate.swap(*reporting.mutable_tracestate());
  }
  if (label.size() > kLongestLabel)
    spec = Invalid("the label has ", std::exchange(label, "").size(), " bytes; expected up to ",
                   kLongestLabel);
  const auto run = [&](Call& joint, std::span<const std::string> retry_keys) {
    return Run(caller, *spec, retry_keys, joint, record);
  };
  absl::Status status = spec.status();
  if (status.ok()) {
    LiveCalls::Entry live(calls_, call,
                          {id, Metrics::kMethodNames[static_cast<int>(method)], label, caller});
    status = producers_.Join(caller, *spec, live, record, run);
  }
  const Outcome outcome{method, label, status, record, start, Now()};
  Count(outcome, metrics_);
  WriteLog(outcome, options_.slow_step_seconds);
  if (options_.tracer != nullptr) Trace(outcome, trace, *options_.tracer);
  if (status.ok()) return record;
  return absl::Status(status.code(), absl::StrCat(status.message(), " (request ",
                                                  record.summary.request_id(), ")"));
}

absl::Status Coordinator::Run(const std::string& caller, rpc::JobSpec& spec,
                              std::span<const std::string> retry_keys, Call& call,
                              JobRecord& record) {
  RETURN_IF_ERROR(CompleteSeed(spec));
  ASSIGN_OR_RETURN(const std::shared_ptr<Scheduler> scheduler,
                   Scheduler::Of(group_, /*while_draining=*/spec.has_step()));
  JobContext context{
      *scheduler->epoch,
      *scheduler->sequencer,
      planning_,
      scheduler->admission,
      scheduler->hardware,
      {scheduler->shard_addresses, &regions_, takes_devices(), options_.stall_seconds},
      &scheduler->choices};
  if (!spec.has_step()) return RunJob(context, spec, call, record);
  const auto run = [&](Growth& growth, Escort escort) {
    context.growth = &growth;
    context.escort.emplace(escort);
    return RunJob(context, spec, call, record);
  };
  return contexts_.Step(
      caller, scheduler, *spec.mutable_step(), retry_keys, [&] { return call.Check(); }, run);
}

absl::StatusOr<v1::ContextInfo> Coordinator::CreateContext(const std::string& caller,
                                                           v1::ContextSpec spec,
                                                           KeepWaiting keep_waiting) {
  RETURN_IF_ERROR(group_.Acquire().status());
  return contexts_.Create(caller, std::move(spec), keep_waiting);
}

void Coordinator::CountContextCall(const absl::Status& status, double seconds) {
  metrics_.methods.back().requests[static_cast<int>(status.code())]->Increment();
  metrics_.methods.back().duration->Observe(seconds);
}

v1::GetStatusResponse Coordinator::Status() const {
  v1::GetStatusResponse status;
  if (const std::optional<Hardware> known = rates()) *status.mutable_hardware() = ToMessage(*known);
  group_.Describe(status);
  regions_.Describe(status);
  status.set_host_id(host_id_);
  status.set_device_memory(takes_devices());
  status.set_most_enclosed_bytes(Enclosures::kMostBytes);
  return status;
}

std::string Coordinator::RenderMetrics() {
  const v1::GetStatusResponse status = Status();
  metrics_.running.Set(status.running_requests());
  metrics_.waiting.Set(status.waiting_requests());
  metrics_.workers.Set(status.workers_size());
  for (int rank = 0; rank < status.world_size(); ++rank) {
    const v1::WorkerStatus& worker =
        rank < status.workers_size() ? status.workers(rank) : v1::WorkerStatus::default_instance();
    const Metrics::Rank& gauges = metrics_.ranks[rank];
    gauges.reserved_bytes.Set(static_cast<double>(worker.reserved_bytes()));
    gauges.memory_limit_bytes.Set(static_cast<double>(worker.memory_limit_bytes()));
    gauges.context_bytes.Set(static_cast<double>(worker.context_bytes()));
    gauges.resident_bytes.Set(static_cast<double>(worker.resident_bytes()));
  }
  return metrics_.Render();
}

}  // namespace ringfold

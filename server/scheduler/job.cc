#include "server/scheduler/job.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/base/status.h"
#include "engine/problem/visibility.h"
#include "engine/strategy/paths.h"
#include "engine/strategy/subgroup.h"
#include "proto/chunk_order.h"
#include "proto/rpc.h"

namespace ringfold {
namespace {

std::vector<TensorInfo> Chunked(const Request& request) {
  std::vector<TensorInfo> tensors = request.tensors;
  std::erase_if(tensors, [&](const TensorInfo& t) { return request.side_inputs.contains(t.name); });
  return tensors;
}

int64_t InputBytes(const Request& request) {
  constexpr int64_t kMost = int64_t{1} << 61;  // A header may name any size.
  int64_t bytes = 0;
  for (const TensorInfo& tensor : request.tensors)
    bytes = std::min(kMost, bytes + std::min(kMost, tensor.bytes()));
  return bytes;
}

class Job {
 public:
  Job(const JobContext& context, const rpc::JobSpec& spec, const Request& request, Call& call,
      JobRecord& record)
      : context_(context),
        request_(request),
        call_(call),
        record_(record),
        summary_(record.summary),
        order_(Chunked(request)) {
    *start_.mutable_spec() = spec;
    start_.set_job(id_);
  }

  absl::Status Run() {
    RETURN_IF_ERROR(CheckSizeFromHeader());
    ASSIGN_OR_RETURN(regions_, Transfers::Check(request_, context_.side_channels));
    ASSIGN_OR_RETURN(planning_, context_.planning.Reserve({PlanningBytes()}, *this));
    if (!request_.checked.descriptors.empty())
      RETURN_IF_ERROR(Timed(&Job::ReceiveDescriptors, v1::CALL_PHASE_UPLOAD));
    RETURN_IF_ERROR(Timed(&Job::MakePlan, v1::CALL_PHASE_PLAN));
    RETURN_IF_ERROR(Timed(&Job::Admit, v1::CALL_PHASE_QUEUE));
    absl::Status status = Timed(&Job::Upload, v1::CALL_PHASE_UPLOAD);
    if (status.ok()) {
      status = Timed(&Job::Compute, v1::CALL_PHASE_COMPUTE);
      SplitOffTurns();
    }
    if (status.ok()) status = Timed(&Job::Download, v1::CALL_PHASE_DOWNLOAD);
    if (!absl::IsUnavailable(status) || context_.epoch.status().ok() ||
        context_.sequencer.interrupted().value_or(id_) != id_)
      return status;
    return absl::UnavailableError(absl::StrCat(status.message(), ", ", kFailedOnRequest));
  }

  void Record() {
    if (transfers_) {
      record_.routed_bytes = transfers_->routed_bytes();
      summary_.set_path(transfers_->path());
    }
    std::array<double, v1::CallPhase_ARRAYSIZE> seconds = {};
    for (const JobRecord::Stretch& stretch : record_.stretches)
      seconds.at(stretch.phase) += stretch.end - stretch.begin;
    v1::Phases& phases = *summary_.mutable_phases();
    phases.set_plan(seconds[v1::CALL_PHASE_PLAN]);
    phases.set_queue(seconds[v1::CALL_PHASE_QUEUE]);
    phases.set_upload(seconds[v1::CALL_PHASE_UPLOAD]);
    phases.set_turn(seconds[v1::CALL_PHASE_TURN]);
    phases.set_compute(seconds[v1::CALL_PHASE_COMPUTE]);
    phases.set_download(seconds[v1::CALL_PHASE_DOWNLOAD]);
  }

  // The job is its own KeepWaiting.
  absl::Status operator()() const {
    RETURN_IF_ERROR(call_.Check());
    return context_.epoch.status();
  }

 private:
  absl::Status Timed(absl::Status (Job::*work)(), v1::CallPhase phase) {
    call_.Enter(phase, input_bytes_);
    const double begin = Now();
    absl::Status status = (this->*work)();
    record_.stretches.push_back({phase, begin, Now()});
    return status;
  }

  void SplitOffTurns() {
    const JobRecord::Stretch whole = record_.stretches.back();
    const double cut = std::max(whole.begin, whole.end - record_.turns.own_seconds);
    record_.stretches.back() = {v1::CALL_PHASE_TURN, whole.begin, cut};
    record_.stretches.push_back({v1::CALL_PHASE_COMPUTE, cut, whole.end});
  }

  // Planning takes memory for each sequence, so first refuse what is plainly out of reach. Some
  // inputs may be padding that no worker holds, hence the generous factor.
  absl::Status CheckSizeFromHeader() const {
    constexpr double kPaddingFactor = 64;
    const int64_t limit = context_.hardware.memory_bytes;
    int64_t bytes = 0;
    for (const TensorInfo& tensor : request_.tensors) bytes = std::max(bytes, tensor.bytes());
    if (static_cast<double>(bytes) <=
        kPaddingFactor * static_cast<double>(limit) * context_.epoch.world())
      return absl::OkStatus();
    return absl::ResourceExhaustedError(
        absl::StrCat("the request is too large: it has a tensor of ", FormatBytes(bytes),
                     ", and the memory limit of each of the ", context_.epoch.world(),
                     " workers is ", FormatBytes(limit)));
  }

  // About what the descriptors and the plan will take here. A mere header can name millions of
  // sequences, so such calls take turns.
  int64_t PlanningBytes() const {
    int64_t bytes = request_.checked.most_bookkeeping_bytes;
    if (start_.spec().has_merge()) {
      for (const TensorInfo& tensor : request_.tensors)
        bytes += tensor.rank() == 4 ? tensor.shape[0] * 64 : 0;
      for (const TensorInfo& tensor : request_.checked.descriptors) bytes += 64 * tensor.bytes();
    }
    return std::min(bytes, kPlanningBytes);
  }

  absl::Status ReceiveDescriptors() {
    absl::flat_hash_map<std::string_view, absl::Cord> data;
    int64_t missing = 0;
    for (const TensorInfo& tensor : request_.checked.descriptors) {
      data.try_emplace(tensor.name);
      missing += tensor.bytes();
    }
    while (missing > 0) {
      ASSIGN_OR_RETURN(const std::optional<v1::Chunk> chunk, call_.Read(*this));
      if (!chunk) return order_.CheckComplete();
      RETURN_IF_ERROR(order_.Accept(*chunk).status());
      if (SizeOf(*chunk) == 0) continue;
      const auto found = data.find(chunk->tensor());
      if (found == data.end()) {
        const auto late = std::ranges::find_if(
            request_.checked.descriptors,
            [&](const TensorInfo& t) { return std::ssize(data[t.name]) < t.bytes(); });
        return Invalid("a chunk of ", Quote(chunk->tensor()), " came before the end of ",
                       Quote(late->name), ", which decides where it goes and must be sent first");
      }
      if (chunk->slot_bytes() > 0)
        return Invalid(Quote(chunk->tensor()), " shapes the plan, so it cannot come in a slot");
      found->second.Append(chunk->data());
      missing -= std::ssize(chunk->data());
    }
    for (const TensorInfo& tensor : request_.checked.descriptors)
      descriptors_.Append(data[tensor.name]);
    return absl::OkStatus();
  }

  absl::StatusOr<GroupPlan> ChooseFor(int world, const Hardware& hardware) const {
    // No step is like another.
    if (context_.choices == nullptr || request_.strategy.kind != Strategy::kAuto ||
        start_.spec().has_step() ||
        start_.ByteSizeLong() + descriptors_.size() > ChoiceMemo::kLongestKey)
      return ChoosePlan(problem_, request_.strategy, world, hardware);
    const std::string key =
        absl::StrCat(world, " ", hardware.memory_bytes, " ", descriptors_.size(), " ", descriptors_,
                     start_.spec().SerializeAsString());
    if (const std::optional<Strategy> choice = context_.choices->Find(key))
      return ChoosePlan(problem_, *choice, world, hardware);
    ASSIGN_OR_RETURN(GroupPlan plan, ChoosePlan(problem_, request_.strategy, world, hardware));
    context_.choices->Keep(key, plan.strategy);
    return plan;
  }

  absl::StatusOr<GroupPlan> Choose(const Hardware& hardware) const {
    const int world = context_.ranks.value_or(context_.epoch.world());
    // Whoever names a strategy means the whole group.
    if (request_.strategy.kind != Strategy::kAuto) return ChooseFor(world, hardware);
    // The tensors' path has no say in this, so that all paths give the same bits.
    const int size = SubgroupSize(problem_, world, hardware);
    absl::StatusOr<GroupPlan> plan = ChooseFor(size, hardware);
    if (size < world && absl::IsResourceExhausted(plan.status())) return ChooseFor(world, hardware);
    return plan;
  }

  absl::Status MakePlan() {
    ASSIGN_OR_RETURN(problem_, request_.Build(descriptors_.Flatten()));
    Hardware hardware = context_.hardware;
    Admission::Load load = context_.admission.load();
    for (size_t rank = 0; rank < growth_.bytes.size(); ++rank)
      load.kept[rank] += growth_.bytes[rank];
    const int64_t kept = std::ranges::max(load.kept);
    hardware.memory_bytes -= kept;
    absl::StatusOr<GroupPlan> plan = Choose(hardware);
    if (absl::IsResourceExhausted(plan.status()) && kept > 0)
      return absl::ResourceExhaustedError(
          absl::StrCat(plan.status().message(), ", after ", FormatBytes(kept), " for contexts"));
    ASSIGN_OR_RETURN(plan_, std::move(plan));
    const auto size = static_cast<int>(plan_.schedules.size());
    // Among equally loaded subgroups, the choice changes once a second. So calls in a row find warm
    // caches, and over minutes all the ranks get as many.
    subgroup_ = PlaceSubgroup(size, load.reserved, /*turn=*/static_cast<int64_t>(Now()));
    start_.set_first_rank(static_cast<int>(subgroup_.begin));
    start_.set_subgroup_size(size);
    start_.set_has_results_apart(plan_.has_results_apart);
    start_.set_descriptors(std::exchange(descriptors_, absl::Cord()));
    start_.set_strategy(plan_.strategy.kind);
    start_.set_ulysses_degree(plan_.strategy.ulysses_degree);

    if (problem_.kind != Problem::Kind::kMerge) {
      record_.strategy = plan_.strategy;
      if (problem_.kind != Problem::Kind::kStep)
        summary_.set_strategy(static_cast<v1::Strategy>(plan_.strategy.kind));
      summary_.set_ulysses_degree(start_.ulysses_degree());
      summary_.set_seed(problem_.dropout.seed);
      summary_.set_flops(CountFlops(problem_));
      for (const auto& [kernel, share] : KernelShares(plan_.estimate, hardware))
        (*summary_.mutable_kernel_shares())[kernel] = share;
      record_.query_tokens = problem_.query_count();
      record_.key_tokens = problem_.inputs[kKeyInput].tokens().size();
    }
    summary_.set_predicted_compute_seconds(plan_.estimate.run_seconds);
    const PathSeconds paths = PredictPaths(problem_, plan_.schedules, hardware);
    const v1::Transfer& transfer = request_.transfer;
    if (!transfer.has_device()) {
      summary_.set_predicted_transfer_seconds(
          transfer.has_direct()
              ? paths.direct
              : (regions_.empty() ? plan_.estimate.client_seconds : paths.shared));
    }
    summary_.set_workers(size);
    workspaces_.resize(context_.epoch.world());
    std::ranges::transform(plan_.schedules, workspaces_.begin() + subgroup_.begin,
                           &Schedule::workspace_bytes);
    for (const int64_t bytes : workspaces_) summary_.add_ranks()->set_workspace_bytes(bytes);
    for (int64_t rank = subgroup_.begin; rank < subgroup_.end; ++rank)
      workspaces_[rank] += plan_.estimate.bookkeeping_bytes;
    return transfers_
        .emplace(request_, problem_, plan_.schedules, context_.side_channels, regions_, call_,
                 *this)
        .Announce();
  }

  absl::Status Admit() {
    ASSIGN_OR_RETURN(growth_.reservation,
                     context_.admission.Reserve(workspaces_, *this, growth_.bytes));
    return absl::OkStatus();
  }

  absl::Status Upload() {
    return transfers_->Upload(context_.epoch, std::move(start_), order_, plan_.plans_slowly);
  }

  absl::Status Compute() {
    RETURN_IF_ERROR(call_.Check());
    return context_.sequencer.Run(
        id_, subgroup_, plan_.estimate,
        [&](double fraction) {
          call_.Enter(record_.turns.is_waiting ? v1::CALL_PHASE_TURN : v1::CALL_PHASE_COMPUTE,
                      input_bytes_);
          if (request_.reporting.progress()) call_.Report(fraction);
          return call_.Check();
        },
        summary_, record_.turns, transfers_->riders(context_.escort));
  }

  absl::Status Download() { return transfers_->Download(); }

  const JobContext& context_;
  const Request& request_;
  Call& call_;
  JobRecord& record_;
  v1::Summary& summary_;
  const int64_t input_bytes_ = InputBytes(request_);

  // These come before what they stand for.
  Admission::Reservation planning_;
  Growth no_growth_;
  Growth& growth_ = context_.growth != nullptr ? *context_.growth : no_growth_;
  OpenRegions regions_;
  ChunkOrder order_;
  absl::Cord descriptors_;
  const int64_t id_ = context_.sequencer.NextJobId();
  rpc::StartJob start_;
  Problem problem_;
  GroupPlan plan_;
  Range subgroup_;
  std::vector<int64_t> workspaces_;  // Bytes, by rank, with the bookkeeping.
  std::optional<Transfers> transfers_;
};

}  // namespace

absl::Status RunJob(const JobContext& context, const rpc::JobSpec& spec, Call& call,
                    JobRecord& record) {
  RETURN_IF_ERROR(CheckKnown(spec));
  ASSIGN_OR_RETURN(const Request request, ReadRequest(spec, context.hardware.memory_bytes));
  Job job(context, spec, request, call, record);
  absl::Status status = job.Run();
  job.Record();
  return status;
}

}  // namespace ringfold

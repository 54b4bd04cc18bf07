#include "client/python/runtime/rank.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/devices.h"
#include "engine/problem/layout.h"
#include "engine/strategy/plan.h"

namespace ringfold::python {
namespace {

// How long Ctrl-C or a timeout may go unnoticed, at the cost model's rate.
constexpr double kSliceSeconds = 0.5;
constexpr double kFlopsOfThread = 5e10, kMostPortions = 1 << 16;  // For steps, which have no model.

// Those that are wrong for want of valid inputs go unused, since MakePlan checks the inputs first.
absl::StatusOr<std::vector<TensorInfo>> ResultsOf(const Attention& attention, const Bindings& in) {
  const Format& format = attention.options.format;
  const TensorInfo q{"q", in.q.dtype, in.q.shape};
  RETURN_IF_ERROR(CheckSize(q));
  ASSIGN_OR_RETURN(const Axes axes, ReadAxes(q, format));
  if (!in.dout.is_given()) {
    TensorInfo out{"out", format.out_dtype.value_or(q.dtype), q.shape};
    if (in.v.is_given()) out.shape.back() = in.v.shape.back();
    return std::vector<TensorInfo>{
        out, {"lse", DType::kFloat32, LseShape(format, axes, axes.batch, axes.length)}};
  }
  std::vector<TensorInfo> results = {
      {"dq", q.dtype, q.shape}, {"dk", q.dtype, in.k.shape}, {"dv", q.dtype, in.v.shape}};
  if (attention.small_tensors.contains("sinks"))
    results.push_back({"sink_terms", DType::kFloat32, {axes.tokens(), axes.heads}});
  return results;
}

}  // namespace

Rank::Rank(Options options) : options_(std::move(options)) {
  if (options_.world > 1) {
    channel_.emplace(options_.sockets, ControlChannel::Options{options_.rank, options_.world,
                                                               [this] { AbortEngines(); }});
  }
}

absl::Status Rank::Open(int device, bool uses_cudnn, const Poll& poll) {
  if (EngineOf(device) != nullptr) return absl::OkStatus();
  const Peers peers{options_.rank, options_.world,
                    [&](const std::string& own) { return AllGather(own, poll); },
                    options_.on_one_host,
                    [this](Transport* transport) {
                      const absl::MutexLock lock(mutex_);
                      connecting_ = transport;
                      if (is_aborted_ && transport != nullptr) transport->Abort();
                    }};
  absl::StatusOr<std::unique_ptr<Engine>> engine =
      device == kHost ? OpenCpu({.threads = options_.threads}, peers)
                      : OpenGpu({.index = device, .uses_cudnn = uses_cudnn}, peers);
  if (!engine.ok()) return FailGroup(engine.status());
  const absl::MutexLock lock(mutex_);
  engines_[device] = *std::move(engine);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Rank::AllGather(const std::string& own, const Poll& poll) {
  if (!channel_) return std::vector{own};
  return channel_->AllGather(own, [&] { return poll(0); });
}

absl::StatusOr<Prepared> Rank::Prepare(int device, const Attention& attention,
                                       const Sharding& sharding, Bindings inputs) {
  Prepared prepared{EngineOf(device), device};
  ASSIGN_OR_RETURN(prepared.results, ResultsOf(attention, inputs));
  for (const TensorInfo& result : prepared.results) {
    const auto member = std::ranges::find(kArgumentList, result.name, &Argument::name)->member;
    inputs.*member = {.dtype = result.dtype, .shape = result.shape};
  }
  ASSIGN_OR_RETURN(prepared.plan,
                   prepared.engine->MakePlan(attention, sharding, inputs, &prepared.choice));
  return prepared;
}

absl::StatusOr<Prepared> Rank::PrepareMerge(int device, std::span<const TensorInfo> tensors,
                                            const MergeOptions& options,
                                            std::string_view boundaries) {
  Prepared prepared{EngineOf(device), device};
  ASSIGN_OR_RETURN(prepared.plan,
                   prepared.engine->MakeMergePlan(tensors, options, boundaries, &prepared.choice));
  for (const WireTensor& result : prepared.plan->problem().outputs)
    prepared.results.push_back(result.info);
  return prepared;
}

absl::Status Rank::Run(const Prepared& prepared, const Bindings& tensors,
                       std::span<std::byte> workspace, void* cuda_stream, const Poll& poll,
                       std::vector<Span>* timeline) {
  return OnStream(prepared.device, cuda_stream, poll, [&](Stream& stream) {
    if (prepared.device != kHost) return prepared.plan->Run(tensors, workspace, stream);
    return RunOnHost(prepared, tensors, workspace, stream, poll, timeline);
  });
}

absl::StatusOr<PreparedStep> Rank::PrepareStep(int device, const CacheOptions& options,
                                               CacheBindings tensors) {
  std::shared_ptr<Engine> engine = EngineOf(device);
  ASSIGN_OR_RETURN(const CachePlan plan, engine->MakeCachePlan(options, tensors));
  if (device == kHost) RETURN_IF_ERROR(CheckContents(plan.step()));
  return PreparedStep{std::move(engine), device, plan, options, std::move(tensors)};
}

absl::Status Rank::Run(const PreparedStep& prepared, std::span<std::byte> workspace,
                       void* cuda_stream, const Poll& poll) {
  const CacheStep& step = prepared.plan.step();
  const double flops = 2.0 * (step.format.head_dim + step.format.value_dim) *
                       static_cast<double>(step.rows()) * static_cast<double>(step.most_seen());
  const auto count =
      prepared.device != kHost
          ? 1
          : 1 + static_cast<int64_t>(std::min(
                    flops / (kSliceSeconds * kFlopsOfThread * options_.threads), kMostPortions));
  return OnStream(prepared.device, cuda_stream, poll, [&](Stream& stream) -> absl::Status {
    for (int64_t i = 0; i < count; ++i) {
      if (i > 0) RETURN_IF_ERROR(poll(static_cast<double>(i) / static_cast<double>(count)));
      RETURN_IF_ERROR(prepared.plan.Run(workspace, stream, {i, count}));
    }
    return absl::OkStatus();
  });
}

absl::Status Rank::OnStream(int device, void* cuda_stream, const Poll& poll,
                            absl::FunctionRef<absl::Status(Stream&)> run) {
  absl::Status status = [&]() -> absl::Status {
    if (device == kHost) {
      InlineStream stream(exchanges_);
      return run(stream);
    }
    std::unique_ptr<Stream>& stream = cuda_streams_[{device, cuda_stream}];
    if (!stream) {
      ASSIGN_OR_RETURN(stream, EngineOf(device)->Adopt(cuda_stream));
    }
    absl::Status queued = run(*stream);
    // A failure stays with the wrapper, though the stream itself may be well, as after a capture.
    if (!stream->Check().ok()) std::exchange(stream, nullptr)->Finish().IgnoreError();
    return queued;
  }();
  if (!channel_) return status;

  absl::Status outcome = status.ok() ? status : FailGroup(status);
  if (device != kHost) return outcome;
  exchanges_.Finish().IgnoreError();  // After a failure, some may still be using the workspace.
  // A rank that went on to close its transport could take messages with it that others still need.
  return outcome.ok() ? AllGather("", poll).status() : outcome;
}

absl::Status Rank::RunOnHost(const Prepared& prepared, const Bindings& tensors,
                             std::span<std::byte> workspace, Stream& stream, const Poll& poll,
                             std::vector<Span>* timeline) {
  std::vector<Plan::Interval> intervals;
  Slicer slicer(prepared.choice.estimate, kSliceSeconds);
  const double start = Now(), seconds = slicer.remaining_seconds();
  while (!slicer.done()) {
    RETURN_IF_ERROR(prepared.plan->Run(tensors, workspace, stream, slicer.Next().slice,
                                       timeline != nullptr ? &intervals : nullptr));
    if (!slicer.done()) RETURN_IF_ERROR(poll(1 - slicer.remaining_seconds() / seconds));
  }
  for (const auto& [step, begin, end] : intervals) {
    if (step == nullptr) continue;
    timeline->push_back({.rank = options_.rank,
                         .lane = step->lane(),
                         .name = step->name(),
                         .round = step->round,
                         .begin = begin->time() - start,
                         .end = end->time() - start});
  }
  return absl::OkStatus();
}

absl::Status Rank::Finish() {
  absl::Status status;
  for (const auto& [key, stream] : cuda_streams_) {
    if (stream) status.Update(stream->Finish());
  }
  return status;
}

absl::Status Rank::FailGroup(const absl::Status& failure) {
  if (!channel_) return failure;
  const absl::Status earlier = channel_->status();
  channel_->Fail(absl::StrCat("rank ", options_.rank, " failed: ", failure.message()));
  return earlier.ok() || absl::IsCancelled(failure) ? failure : earlier;
}

void Rank::AbortEngines() {
  const absl::MutexLock lock(mutex_);
  is_aborted_ = true;
  if (connecting_ != nullptr) connecting_->Abort();
  for (const auto& [device, engine] : engines_) engine->Abort();
}

std::shared_ptr<Engine> Rank::EngineOf(int device) {
  const absl::MutexLock lock(mutex_);
  const auto found = engines_.find(device);
  return found != engines_.end() ? found->second : nullptr;
}

}  // namespace ringfold::python

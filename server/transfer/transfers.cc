#include "server/transfer/transfers.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "proto/chunk_order.h"
#include "proto/convert.h"
#include "server/common/secrets.h"
#include "server/transfer/shared_region.h"

namespace ringfold {
namespace {

constexpr int64_t kSharedAlignment = 64;
constexpr double kAskSeconds = 0.5;

bool IsSinkTerms(const Problem& problem, int output) {
  return problem.is_backward() && output == kLseOutput;
}

int64_t HeldBytes(const WireTensor& wire, const Buffer& buffer) {
  return buffer.tokens.size() * buffer.heads.size() * wire.row_bytes;
}

int64_t LargestExchanged(const Schedule& schedule) {
  int64_t bytes = 0;
  for (const Step& step : schedule.steps) {
    if (step.lane() != kCommunicationLane) continue;
    ForEachAccess(schedule, step.operation, [&](const Access& access) {
      bytes = std::max(bytes, schedule.buffers[access.buffer].bytes());
    });
  }
  return bytes;
}

void AddShard(const WireTensor& wire, const Buffer& buffer,
              google::protobuf::RepeatedPtrField<v1::Shard>& shards) {
  if (buffer.bytes() == 0) return;
  const IndexSet all = wire.tokens();
  IndexSet tokens;
  for (const Range run : buffer.tokens.runs()) tokens.Append(all.OffsetsOf(run));
  v1::Shard& shard = *shards.Add();
  shard.set_tensor(wire.info.name);
  for (const Range run : tokens.runs()) {
    shard.add_tokens(run.begin);
    shard.add_tokens(run.end);
  }
  shard.set_first_head(buffer.heads.begin);
  shard.set_heads(buffer.heads.size());
}

// Adds up the rows' terms of dsinks as they pass, in the wire's order, so that the sum is the same
// on every run.
class SinkSum {
 public:
  explicit SinkSum(int64_t heads) : sums_(heads) {}

  void Add(const absl::Cord& terms) {
    const std::string bytes(terms);
    for (size_t i = 0; i < bytes.size() / sizeof(float); ++i)
      sums_[count_++ % sums_.size()] +=
          LoadNumber(DType::kFloat32, reinterpret_cast<const std::byte*>(bytes.data()), i);
  }

  v1::Chunk ToChunk(const std::string& name) const {
    const std::vector<float> rounded(sums_.begin(), sums_.end());
    v1::Chunk chunk;
    chunk.set_tensor(name);
    chunk.set_data(std::string_view(reinterpret_cast<const char*>(rounded.data()),
                                    rounded.size() * sizeof(float)));
    return chunk;
  }

 private:
  std::vector<double> sums_;
  size_t count_ = 0;
};

}  // namespace

absl::Status Transfers::Check(const Request& request, const SideChannels& side_channels) {
  if (request.transfer.has_direct() && side_channels.shard_addresses.empty())
    return absl::FailedPreconditionError(
        "this server offers no direct shards; its --shard-listen switches them on");
  for (const TensorInfo& tensor : request.tensors) {
    const auto side_input = request.side_inputs.find(tensor.name);
    if (side_input != request.side_inputs.end() && side_input->second.has_shared())
      RETURN_IF_ERROR(SharedRegion::Open(side_channels.shared_folder, side_input->second.shared(),
                                         tensor.bytes())
                          .status());
  }
  if (!request.transfer.has_shared_results()) return absl::OkStatus();
  return SharedRegion::Open(side_channels.shared_folder, request.transfer.shared_results(),
                            request.transfer.shared_capacity())
      .status();
}

Transfers::Transfers(const Request& request, const Problem& problem,
                     std::span<const Schedule> schedules, const SideChannels& side_channels,
                     Call& call, KeepWaiting check)
    : request_(request),
      problem_(problem),
      schedules_(schedules),
      side_channels_(side_channels),
      call_(call),
      check_(check),
      is_direct_(request.transfer.has_direct()) {}

absl::Status Transfers::Announce() {
  for (int input = 0; input < std::ssize(problem_.inputs); ++input) {
    const WireTensor& wire = problem_.inputs[input];
    const auto side_input = request_.side_inputs.find(wire.info.name);
    if (side_input != request_.side_inputs.end() && side_input->second.direct() &&
        ((problem_.dense_mask && input == kMaskInput) ||
         (problem_.is_backward() && request_.has_padded_lse &&
          input + 1 == std::ssize(problem_.inputs))))
      return Invalid(Quote(wire.info.name),
                     " cannot be direct, since its axes are not those of a shard");
  }

  const v1::Transfer& transfer = request_.transfer;
  v1::ResultHeader header;
  int64_t shared_bytes = 0;
  for (int output = 0; output < std::ssize(problem_.outputs); ++output) {
    const WireTensor& wire = problem_.outputs[output];
    v1::TensorInfo& result = results_.emplace_back();
    WriteTensorInfo(wire.info, result);
    if (IsSinkTerms(problem_, output)) {
      if (problem_.sinks.empty()) continue;
      WriteTensorInfo({wire.info.name, DType::kFloat32, {problem_.heads}}, result);
    } else if (transfer.has_shared_results()) {
      shared_bytes = RoundUp(shared_bytes, kSharedAlignment);
      *result.mutable_shared() = transfer.shared_results();
      result.mutable_shared()->set_offset(transfer.shared_results().offset() + shared_bytes);
      shared_bytes += wire.info.bytes();
    } else {
      result.set_direct(is_direct_ && !(output == kLseOutput && request_.has_padded_lse));
    }
    *header.add_tensors() = result;
  }
  // dsinks is known last.
  if (problem_.is_backward())
    std::ranges::stable_partition(*header.mutable_tensors(), [&](const v1::TensorInfo& t) {
      return t.name() != results_[kLseOutput].name();
    });
  if (shared_bytes > transfer.shared_capacity())
    return Invalid("the results need ", shared_bytes,
                   " bytes of shared memory, but shared_capacity is ", transfer.shared_capacity());
  return call_.Expect(header);
}

bool Transfers::IsSmall(const rpc::StartJob& start) const {
  if (is_direct_ || !request_.side_inputs.empty() || request_.transfer.has_shared_results())
    return false;
  auto bytes = static_cast<int64_t>(start.ByteSizeLong() + 256 * problem_.sequences.size());
  for (const Schedule& schedule : schedules_) {
    for (const Port& port : schedule.inputs)
      bytes += HeldBytes(problem_.inputs[port.tensor], schedule.buffers[port.buffer]);
    for (const Port& port : schedule.outputs)
      bytes += HeldBytes(problem_.outputs[port.tensor], schedule.buffers[port.buffer]);
    if (schedule.workspace_bytes > 16 * kMostSmallBytes ||
        LargestExchanged(schedule) > kMostSmallBytes)
      return false;
  }
  return bytes <= kMostSmallBytes;
}

absl::Status Transfers::Upload(Epoch& epoch, rpc::StartJob start, ChunkOrder& order,
                               bool plans_slowly) {
  if (is_direct_) start.set_ticket(RandomHex(16));
  router_ = std::make_unique<Router>(epoch, problem_, schedules_, start.first_rank(),
                                     !plans_slowly && IsSmall(start));
  RETURN_IF_ERROR(router_->Start(start));
  start.clear_descriptors();
  if (is_direct_) RETURN_IF_ERROR(Place(start));
  last_asked_ = Now();

  absl::Status status = RouteChunks(order);
  if (is_direct_ && !status.ok() && !router_failed_ && !absl::IsUnavailable(status)) {
    // The workers may know what made a client give up, and they know what it did not send.
    ASSIGN_OR_RETURN(const rpc::Tally tally, router_->Ask());
    if (!tally.missing().empty())
      return {status.code(), absl::StrCat(status.message(), "; ", tally.missing())};
  }
  RETURN_IF_ERROR(status);
  for (int input = 0; input < std::ssize(problem_.inputs); ++input) {
    const auto side_input = request_.side_inputs.find(problem_.inputs[input].info.name);
    if (side_input != request_.side_inputs.end() && side_input->second.has_shared())
      RETURN_IF_ERROR(Share(/*is_output=*/false, input, side_input->second.shared()));
  }
  return router_->Seal();
}

absl::Status Transfers::Place(const rpc::StartJob& start) {
  RETURN_IF_ERROR(router_->Ask().status());  // Only then do all the workers know the ticket.
  v1::Placement placement;
  placement.set_ticket(start.ticket());
  for (size_t rank = 0; rank < schedules_.size(); ++rank) {
    const Schedule& schedule = schedules_[rank];
    v1::WorkerPlacement& worker = *placement.add_workers();
    worker.set_address(side_channels_.shard_addresses[start.first_rank() + rank]);
    for (const Port& port : schedule.inputs) {
      const WireTensor& wire = problem_.inputs[port.tensor];
      const auto side_input = request_.side_inputs.find(wire.info.name);
      if (side_input != request_.side_inputs.end() && side_input->second.direct())
        AddShard(wire, schedule.buffers[port.buffer], *worker.mutable_inputs());
    }
    for (const Port& port : schedule.outputs) {
      if (results_[port.tensor].direct())
        AddShard(problem_.outputs[port.tensor], schedule.buffers[port.buffer],
                 *worker.mutable_results());
    }
  }
  return call_.Place(placement, check_);
}

absl::Status Transfers::RouteChunks(ChunkOrder& order) {
  absl::flat_hash_map<std::string_view, int> inputs;
  for (int i = 0; i < std::ssize(problem_.inputs); ++i) inputs[problem_.inputs[i].info.name] = i;
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<v1::Chunk> chunk, call_.Read([this] { return Watch(); }));
    if (!chunk) return order.CheckComplete();
    RETURN_IF_ERROR(check_());
    RETURN_IF_ERROR(order.Accept(*chunk).status());
    // The descriptors are complete, so a chunk that holds anything is of an input.
    if (chunk->data().empty()) continue;
    routed_bytes_ += std::ssize(chunk->data());
    absl::Status routed =
        router_->Route(inputs.at(chunk->tensor()), chunk->offset(), chunk->data());
    router_failed_ = !routed.ok();
    RETURN_IF_ERROR(routed);
  }
}

absl::Status Transfers::Watch() {
  RETURN_IF_ERROR(check_());
  if (Now() - last_asked_ < kAskSeconds) return absl::OkStatus();
  int64_t filled = 0;
  for (const auto& [name, tensor] : request_.side_inputs) {
    if (!tensor.has_shared()) continue;
    ASSIGN_OR_RETURN(const auto region,
                     SharedRegion::Open(side_channels_.shared_folder, tensor.shared(), 0));
    filled += region->FilledBytes();
  }
  if (filled > filled_bytes_) call_.NoteMoved(filled - std::exchange(filled_bytes_, filled));
  const absl::StatusOr<rpc::Tally> tally = is_direct_ ? router_->Ask() : rpc::Tally();
  last_asked_ = Now();
  router_failed_ = !tally.ok();
  if (tally.ok())
    call_.NoteMoved(tally->direct_bytes() - std::exchange(direct_bytes_, tally->direct_bytes()));
  return tally.status();
}

absl::Status Transfers::Share(bool is_output, int tensor, const v1::SharedBytes& place) {
  rpc::Share order;
  order.set_is_output(is_output);
  order.set_tensor(tensor);
  order.set_folder(side_channels_.shared_folder);
  *order.mutable_place() = place;
  return router_->Share(std::move(order), check_);
}

// Workers write only what they hold, so a result with gaps is first filled throughout.
absl::Status Transfers::FillGaps(int output, const v1::SharedBytes& place) const {
  const WireTensor& wire = problem_.outputs[output];
  int64_t held = 0;
  for (const Schedule& schedule : schedules_) {
    for (const Port& port : schedule.outputs)
      held += port.tensor == output ? HeldBytes(wire, schedule.buffers[port.buffer]) : 0;
  }
  if (held == wire.info.bytes()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto region,
                   SharedRegion::Open(side_channels_.shared_folder, place, wire.info.bytes()));
  const std::vector<float> gaps(kChunkBytes / sizeof(float), GapOf(problem_));
  for (int64_t offset = 0; offset < wire.info.bytes(); offset += kChunkBytes) {
    RETURN_IF_ERROR(check_());
    RETURN_IF_ERROR(region->CheckWhole());
    RETURN_IF_ERROR(region->Write(
        offset,
        std::as_bytes(std::span(gaps)).first(std::min(kChunkBytes, wire.info.bytes() - offset))));
  }
  return absl::OkStatus();
}

absl::Status Transfers::Download() {
  std::vector<int> routed;
  for (int output = 0; output < std::ssize(results_); ++output) {
    if (results_[output].has_shared()) {
      RETURN_IF_ERROR(FillGaps(output, results_[output].shared()));
      RETURN_IF_ERROR(Share(/*is_output=*/true, output, results_[output].shared()));
    } else if (!results_[output].direct()) {
      routed.push_back(output);
    }
  }
  RETURN_IF_ERROR(CollectChunks(routed));
  if (!is_direct_) return absl::OkStatus();
  RETURN_IF_ERROR(call_.Flush(check_));
  ASSIGN_OR_RETURN(const std::optional<v1::Chunk> chunk, call_.Read([this] { return Watch(); }));
  return chunk ? Invalid("a chunk came after the results; expected done") : absl::OkStatus();
}

absl::Status Transfers::CollectChunks(std::span<const int> outputs) {
  const std::string& terms = results_[kLseOutput].name();
  const bool has_sinks = problem_.is_backward() && !problem_.sinks.empty();
  SinkSum sinks(has_sinks ? problem_.heads : 0);
  RETURN_IF_ERROR(router_->Collect(outputs, [&](v1::Chunk chunk) {
    routed_bytes_ += std::ssize(chunk.data());
    if (!has_sinks || chunk.tensor() != terms) return call_.Write(std::move(chunk), check_);
    sinks.Add(chunk.data());
    return absl::OkStatus();
  }));
  return has_sinks ? call_.Write(sinks.ToChunk(terms), check_) : absl::OkStatus();
}

}  // namespace ringfold

#include "server/transfer/router.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "proto/chunk_order.h"
#include "proto/cords.h"

namespace ringfold {

float GapOf(const Problem& problem) { return problem.is_backward() ? 0 : kMinusInfinity; }

Router::Router(Epoch& epoch, const Problem& problem, std::span<const Schedule> schedules,
               int first_rank, bool is_small)
    : epoch_(epoch),
      problem_(problem),
      schedules_(schedules),
      first_rank_(first_rank),
      inputs_(FindHolders(problem.inputs, &Schedule::inputs)),
      small_(is_small ? schedules.size() : 0),
      received_(schedules.size()) {}

Router::~Router() {
  if (!to_drop_) return;
  rpc::JoinResponse order;
  order.set_epoch(epoch_.id());
  order.set_drop_job(*to_drop_);
  for (int rank = 0; rank < subgroup_size(); ++rank) epoch_.member(first_rank_ + rank).Send(order);
}

std::vector<std::vector<Router::Holder>> Router::FindHolders(
    std::span<const WireTensor> tensors, std::vector<Port> Schedule::* ports) const {
  std::vector<std::vector<Holder>> holders(tensors.size());
  for (int rank = 0; rank < subgroup_size(); ++rank) {
    for (const Port& port : schedules_[rank].*ports) {
      holders[port.tensor].push_back(
          {rank, WireCursor(tensors[port.tensor], schedules_[rank], port)});
    }
  }
  return holders;
}

absl::Status Router::Start(const rpc::StartJob& start) {
  for (rpc::SmallJob& job : small_) *job.mutable_start() = start;
  if (!small_.empty()) return absl::OkStatus();
  for (int rank = 0; rank < subgroup_size(); ++rank)
    streams_.push_back(epoch_.member(first_rank_ + rank).OpenJob());
  rpc::RunJobRequest message;
  *message.mutable_start() = start;
  return Broadcast(std::move(message));
}

absl::Status Router::Broadcast(rpc::RunJobRequest message) {
  message.set_epoch(epoch_.id());
  for (int rank = 0; rank < std::ssize(streams_); ++rank)
    RETURN_IF_ERROR(Explain(rank, streams_[rank]->Write(message)));
  return absl::OkStatus();
}

absl::Status Router::Route(int input, int64_t offset, const absl::Cord& bytes) {
  rpc::RunJobRequest message;
  message.set_epoch(epoch_.id());
  message.mutable_data()->set_tensor(input);
  const int64_t end = offset + std::ssize(bytes);
  // A client's chunk may be much larger than ours.
  for (int64_t limit = offset; limit < end;) {
    limit = std::min(end, limit + 2 * kChunkBytes);
    for (auto& [rank, cursor] : inputs_[input]) {
      const std::vector<Range> ranges = cursor.TakeBefore(limit);
      if (ranges.empty()) continue;
      message.mutable_data()->set_bytes(Extract(bytes, offset, ranges));
      if (small_.empty()) {
        RETURN_IF_ERROR(Explain(rank, streams_[rank]->Write(message)));
      } else {
        *small_[rank].add_inputs() = message.data();
      }
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<rpc::Tally> Router::Poll(rpc::RunJobRequest question) {
  RETURN_IF_ERROR(Broadcast(std::move(question)));
  rpc::Tally sum;
  for (int rank = 0; rank < subgroup_size(); ++rank) {
    rpc::RunJobResponse reply;
    RETURN_IF_ERROR(Explain(rank, streams_[rank]->Read(reply)));
    sum.set_direct_bytes(sum.direct_bytes() + reply.tally().direct_bytes());
    if (!reply.tally().missing().empty())
      absl::StrAppend(sum.mutable_missing(), sum.missing().empty() ? "" : "; ", "rank ",
                      first_rank_ + rank, " lacks ", reply.tally().missing());
  }
  return sum;
}

absl::Status Router::Share(rpc::Share order, KeepWaiting keep_waiting) {
  // In windows, so that no order takes long and a cancellation is noticed.
  constexpr int64_t kWindowBytes = 256 * kMiB;
  const int64_t bytes =
      (order.is_output() ? problem_.outputs : problem_.inputs)[order.tensor()].info.bytes();
  rpc::RunJobRequest question;
  *question.mutable_share() = std::move(order);
  for (int64_t begin = 0; begin < bytes; begin += kWindowBytes) {
    RETURN_IF_ERROR(keep_waiting());
    question.mutable_share()->set_wire_end(begin + kWindowBytes);
    RETURN_IF_ERROR(Poll(question).status());
  }
  return absl::OkStatus();
}

absl::StatusOr<rpc::Tally> Router::Ask() {
  rpc::RunJobRequest question;
  question.mutable_ask();
  return Poll(std::move(question));
}

absl::Status Router::Seal() {
  if (!small_.empty()) {
    to_drop_ = small_.front().start().job();
    return absl::OkStatus();
  }
  rpc::RunJobRequest question;
  question.mutable_seal();
  ASSIGN_OR_RETURN(const rpc::Tally tally, Poll(std::move(question)));
  return tally.missing().empty() ? absl::OkStatus()
                                 : Invalid("shards are missing: ", tally.missing());
}

absl::Status Router::Collect(std::span<const int> wanted,
                             absl::FunctionRef<absl::Status(v1::Chunk)> write) {
  to_drop_.reset();
  rpc::RunJobRequest order;
  order.mutable_collect()->mutable_outputs()->Assign(wanted.begin(), wanted.end());
  RETURN_IF_ERROR(Broadcast(std::move(order)));
  std::vector<std::vector<Holder>> outputs = FindHolders(problem_.outputs, &Schedule::outputs);
  for (const int output : wanted) {
    const TensorInfo& tensor = problem_.outputs[output].info;
    for (int64_t offset = 0; offset < tensor.bytes(); offset += kChunkBytes) {
      const Range window{offset, std::min(tensor.bytes(), offset + kChunkBytes)};
      std::vector<Fragment> fragments;
      for (auto& [rank, cursor] : outputs[output]) {
        const int64_t before = cursor.remaining();
        std::vector<Range> ranges = cursor.TakeBefore(window.end);
        if (ranges.empty()) continue;
        ASSIGN_OR_RETURN(absl::Cord bytes, Receive(rank, before - cursor.remaining()));
        fragments.push_back({std::move(bytes), std::move(ranges)});
      }
      v1::Chunk chunk;
      chunk.set_tensor(tensor.name);
      chunk.set_offset(offset);
      chunk.set_data(Assemble(window, fragments, GapOf(problem_)));
      RETURN_IF_ERROR(write(std::move(chunk)));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::Cord> Router::Receive(int rank, int64_t size) {
  absl::Cord& received = received_[rank];
  while (std::ssize(received) < size) {
    if (streams_.empty()) return epoch_.Blame({first_rank_ + rank}, "gave too little output");
    rpc::RunJobResponse message;
    RETURN_IF_ERROR(Explain(rank, streams_[rank]->Read(message)));
    received.Append(message.data().bytes());
  }
  absl::Cord front = received.Subcord(0, size);
  received.RemovePrefix(size);
  return front;
}

absl::Status Router::Explain(int rank, const absl::Status& status) {
  if (status.ok()) return status;
  // A worker that cannot reserve a workspace, or that a client has misused, is otherwise well.
  if (absl::IsResourceExhausted(status) || absl::IsInvalidArgument(status) ||
      absl::IsFailedPrecondition(status))
    return {status.code(), absl::StrCat("rank ", first_rank_ + rank, ": ", status.message())};
  return epoch_.Blame({first_rank_ + rank}, absl::StrCat("failed: ", status.message()));
}

}  // namespace ringfold

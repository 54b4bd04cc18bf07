#include "server/transfer/router.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "proto/chunk_order.h"
#include "proto/cords.h"

namespace ringfold {
namespace {

// An order waits for so many bytes of inputs, and a question follows after so many.
constexpr int64_t kLeastOrderBytes = kChunkBytes / 4, kQuestionBytes = 2 * kChunkBytes;

}  // namespace

float GapOf(const Problem& problem) { return problem.is_backward() ? 0 : kMinusInfinity; }

Router::Router(Epoch& epoch, const Problem& problem, std::span<const Schedule> schedules,
               const rpc::StartJob& start, bool rides)
    : epoch_(epoch),
      problem_(problem),
      job_(start.job()),
      first_rank_(start.first_rank()),
      rides_(rides),
      inputs_(FindHolders(problem.inputs, schedules, &Schedule::inputs)),
      outputs_(FindHolders(problem.outputs, schedules, &Schedule::outputs)),
      whole_inputs_(problem.inputs.size()),
      links_(schedules.size()),
      riders_(schedules.size()),
      received_(schedules.size()) {
  for (int rank = 0; rank < size(); ++rank) {
    *links_[rank].next.mutable_start() = start;
    if (!rides) Send(rank, /*asks=*/false);
  }
}

Router::~Router() {
  for (int rank = 0; rank < size(); ++rank) {
    if (has_run_ && links_[rank].drops_itself) continue;
    links_[rank].next.Clear();
    links_[rank].next.set_drop(true);
    Send(rank, /*asks=*/false);
  }
}

Router::Holders Router::FindHolders(std::span<const WireTensor> tensors,
                                    std::span<const Schedule> schedules,
                                    std::vector<Port> Schedule::* ports) {
  Holders holders(tensors.size());
  for (int rank = 0; rank < std::ssize(schedules); ++rank) {
    for (const Port& port : schedules[rank].*ports)
      holders[port.tensor].push_back({rank, {tensors[port.tensor], schedules[rank], port}});
  }
  return holders;
}

void Router::Send(int rank, bool asks) {
  Link& link = links_[rank];
  rpc::JobOrder order = std::exchange(link.next, {});
  order.set_job(job_);
  link.unasked_bytes += std::exchange(link.next_bytes, 0);
  if (!asks) return epoch_.Tell(first_rank_ + rank, std::move(order));
  link.questions.push_back(epoch_.Ask(first_rank_ + rank, std::move(order)));
  link.unasked_bytes = 0;
}

absl::Status Router::Hear(int rank, size_t owed, rpc::Answer* sum) {
  using enum absl::StatusCode;
  for (auto& questions = links_[rank].questions; questions.size() > owed;) {
    Epoch::Question question = std::move(questions.front());
    questions.pop_front();
    ASSIGN_OR_RETURN(const rpc::Answer answer, epoch_.Await(std::move(question)));
    const auto code = static_cast<absl::StatusCode>(answer.code());
    // A worker that cannot reserve a workspace, or that a client has misused, is otherwise well.
    if (code == kResourceExhausted || code == kInvalidArgument || code == kFailedPrecondition)
      return {code, absl::StrCat("rank ", first_rank_ + rank, ": ", answer.error())};
    if (code != kOk) return epoch_.Blame({first_rank_ + rank}, "failed: " + answer.error());
    received_[rank].Append(answer.outputs());
    if (sum == nullptr || !questions.empty()) continue;
    sum->set_is_waiting(sum->is_waiting() || answer.is_waiting());
    sum->set_direct_bytes(sum->direct_bytes() + answer.direct_bytes());
    if (!answer.missing().empty())
      absl::StrAppend(sum->mutable_missing(), sum->missing().empty() ? "" : "; ", "rank ",
                      first_rank_ + rank, " lacks ", answer.missing());
  }
  return absl::OkStatus();
}

absl::Status Router::Route(int input, int64_t offset, const absl::Cord& bytes) {
  const int64_t end = offset + std::ssize(bytes);
  if (rides_ && problem_.kind == Problem::Kind::kStep) whole_inputs_[input].Append(bytes);
  // A client's chunk may be much larger than ours.
  for (int64_t limit = offset; limit < end;) {
    limit = std::min(end, limit + 2 * kChunkBytes);
    for (auto& [rank, cursor] : inputs_[input]) {
      const std::vector<Range> ranges = cursor.TakeBefore(limit);
      if (ranges.empty()) continue;
      Link& link = links_[rank];
      rpc::Data& data = *link.next.add_inputs();
      data.set_tensor(input);
      data.set_bytes(Extract(bytes, offset, ranges));
      link.next_bytes += std::ssize(data.bytes());
      if (rides_ || (link.next_bytes < kLeastOrderBytes && link.next.inputs_size() < 64)) continue;
      Send(rank, link.unasked_bytes + link.next_bytes >= kQuestionBytes);
      RETURN_IF_ERROR(Hear(rank, /*owed=*/1));
    }
  }
  return absl::OkStatus();
}

absl::Status Router::Share(const rpc::Share& order) {
  std::vector<int> ranks;
  for (auto& [rank, cursor] : (order.is_output() ? outputs_ : inputs_)[order.tensor()]) {
    if (!cursor.SkipBefore(order.wire_end())) continue;
    *links_[rank].next.mutable_share() = order;
    Send(ranks.emplace_back(rank), /*asks=*/true);
  }
  for (const int rank : ranks) RETURN_IF_ERROR(Hear(rank, /*owed=*/0));
  return absl::OkStatus();
}

absl::StatusOr<rpc::Answer> Router::Ask() {
  for (int rank = 0; rank < size(); ++rank) Send(rank, /*asks=*/true);
  rpc::Answer sum;
  for (int rank = 0; rank < size(); ++rank) RETURN_IF_ERROR(Hear(rank, /*owed=*/0, &sum));
  return sum;
}

absl::Status Router::Seal(std::span<const int> outputs, bool only_those, KeepWaiting keep_waiting) {
  collected_.assign(outputs.begin(), outputs.end());
  std::vector<int64_t> bytes(size());
  for (const int output : outputs) {
    for (const auto& [rank, cursor] : outputs_[output]) {
      if (cursor.remaining() == 0) continue;
      rpc::Read& read = links_[rank].unread.emplace_back();
      read.set_tensor(output);
      read.set_bytes(cursor.remaining());
      bytes[rank] += cursor.remaining();
    }
  }
  for (int rank = 0; rank < size(); ++rank) {
    Link& link = links_[rank];
    link.next.set_seal(true);
    if (rides_) *riders_[rank].mutable_before() = std::exchange(link.next, {});
    link.drops_itself = only_those && bytes[rank] <= kChunkBytes;
    if (!link.drops_itself) continue;
    AddReads(link, *riders_[rank].mutable_after());
    riders_[rank].mutable_after()->set_drop(true);
  }
  while (!rides_) {
    ASSIGN_OR_RETURN(const rpc::Answer sum, Ask());
    if (!sum.missing().empty()) return Invalid("shards are missing: ", sum.missing());
    if (!sum.is_waiting()) break;
    RETURN_IF_ERROR(keep_waiting());
    for (Link& link : links_) link.next.set_seal(true);
  }
  return absl::OkStatus();
}

Riders Router::riders(const std::optional<Escort>& escort) {
  if (rides_ && escort) (*escort)(whole_inputs_, riders_);
  return {riders_, received_};
}

// As many as make up a chunk.
void Router::AddReads(Link& link, rpc::JobOrder& order) {
  for (int64_t room = kChunkBytes; room > 0 && !link.unread.empty();) {
    rpc::Read &rest = link.unread.front(), &read = *order.add_reads() = rest;
    read.set_bytes(std::min(room, rest.bytes()));
    room -= read.bytes();
    rest.set_bytes(rest.bytes() - read.bytes());
    if (rest.bytes() == 0) link.unread.pop_front();
  }
}

void Router::RequestOutputs(int rank) {
  constexpr size_t kMostAhead = 3;
  for (Link& link = links_[rank]; !link.unread.empty() && link.questions.size() < kMostAhead;) {
    AddReads(link, link.next);
    Send(rank, /*asks=*/true);
  }
}

absl::Status Router::Collect(absl::FunctionRef<absl::Status(v1::Chunk)> write) {
  has_run_ = true;
  for (int rank = 0; rank < size(); ++rank) RequestOutputs(rank);
  for (const int output : collected_) {
    const TensorInfo& tensor = problem_.outputs[output].info;
    for (int64_t offset = 0; offset < tensor.bytes(); offset += kChunkBytes) {
      const Range window{offset, std::min(tensor.bytes(), offset + kChunkBytes)};
      std::vector<Fragment> fragments;
      for (auto& [rank, cursor] : outputs_[output]) {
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
    const size_t owed = links_[rank].questions.size();
    if (owed == 0) return epoch_.Blame({first_rank_ + rank}, "gave too little output");
    RETURN_IF_ERROR(Hear(rank, owed - 1));
    RequestOutputs(rank);
  }
  absl::Cord front = received.Subcord(0, size);
  received.RemovePrefix(size);
  return front;
}

}  // namespace ringfold

#include "server/worker/rank_job.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "engine/base/status.h"
#include "proto/chunk_order.h"
#include "proto/cords.h"

namespace ringfold {
namespace {

// For example "tokens [0, 8), [16, 24)", counted among `all`.
std::string Name(const IndexSet& tokens, const IndexSet& all) {
  constexpr size_t kMostNamed = 6;
  IndexSet indices;
  for (const Range run : tokens.runs()) indices.Append(all.OffsetsOf(run));
  const auto runs = indices.runs();
  return absl::StrCat("tokens ", absl::StrJoin(runs.first(std::min(runs.size(), kMostNamed)), ", "),
                      runs.size() > kMostNamed ? " and more" : "");
}

// The layout of a client's block: some tokens, end to end, with the heads that the rank holds.
WireTensor BlockOf(const IndexSet& tokens, const WireTensor& whole, const Buffer& buffer) {
  return {.segments = {tokens.runs().begin(), tokens.runs().end()},
          .heads = buffer.heads.size(),
          .row_bytes = whole.row_bytes};
}

}  // namespace

IndexSet RankJob::Holding::TokensAt(Range indices) const {
  return all.Slice(Intersect({0, all.size()}, indices));
}

RankJob::RankJob(std::shared_ptr<Execution> execution, const Request& request, const Event* ready)
    : execution_(std::move(execution)), problem_(execution_->problem()), ready_(ready) {
  for (const auto& [name, tensor] : request.side_inputs) {
    if (tensor.direct()) put_[name];
  }
  const Schedule& schedule = execution_->schedule();
  for (const Port& port : schedule.inputs)
    cursors_.try_emplace({false, port.tensor}, problem_.inputs[port.tensor], schedule, port);
  for (const Port& port : schedule.outputs)
    cursors_.try_emplace({true, port.tensor}, problem_.outputs[port.tensor], schedule, port);
}

std::optional<RankJob::Holding> RankJob::Find(bool is_output, std::string_view name) const {
  const Schedule& schedule = execution_->schedule();
  for (const Port& port : is_output ? schedule.outputs : schedule.inputs) {
    const WireTensor& wire = (is_output ? problem_.outputs : problem_.inputs)[port.tensor];
    const Buffer& buffer = schedule.buffers[port.buffer];
    if (wire.info.name == name && buffer.bytes() > 0)
      return Holding{&wire, &port, &buffer, wire.tokens()};
  }
  return std::nullopt;
}

absl::Status RankJob::Require(Phase phase) const {
  if (phase_ == phase) return absl::OkStatus();
  if (phase_ == Phase::kAbandoned)
    return absl::PermissionDeniedError("the ticket's call has ended");
  return absl::FailedPreconditionError(phase == Phase::kDone ? "the results are not ready"
                                                             : "the request's inputs are closed");
}

absl::Status RankJob::Obey(const rpc::JobOrder& order, rpc::Answer& answer) {
  for (const rpc::Data& data : order.inputs()) {
    ASSIGN_OR_RETURN(WireCursor * cursor, CursorOf(false, data.tensor(), std::ssize(data.bytes())));
    RETURN_IF_ERROR(Load(*cursor, data.bytes()));
  }
  if (order.has_share()) RETURN_IF_ERROR(Share(order.share()));
  answer.set_is_waiting(order.seal() && !BecomesReady());
  if (order.seal() || order.question() != 0)
    RETURN_IF_ERROR(Tally(order.seal() && !answer.is_waiting(), answer));
  absl::Cord outputs;
  for (const rpc::Read& read : order.reads()) {
    ASSIGN_OR_RETURN(WireCursor * cursor, CursorOf(true, read.tensor(), read.bytes()));
    ASSIGN_OR_RETURN(absl::Cord bytes, Store(*cursor, read.bytes()));
    outputs.Append(std::move(bytes));
  }
  answer.set_outputs(outputs);
  return absl::OkStatus();
}

// No stream of ours waits for the event: its client may die first, and other jobs would hang behind
// it.
bool RankJob::BecomesReady() const {
  const absl::Time deadline = absl::Now() + absl::Milliseconds(100);
  for (absl::Duration nap = absl::Microseconds(5); ready_ != nullptr && !ready_->reached();
       nap = std::min(2 * nap, absl::Microseconds(200))) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(nap);
  }
  return true;
}

absl::StatusOr<WireCursor*> RankJob::CursorOf(bool is_output, int tensor, int64_t bytes) {
  const auto found = cursors_.find({is_output, tensor});
  if (found == cursors_.end() || bytes > found->second.remaining())
    return absl::InternalError("an order is for more of a tensor than this rank holds");
  return &found->second;
}

absl::Status RankJob::Load(WireCursor& cursor, absl::Cord bytes) {
  RETURN_IF_ERROR(Require(Phase::kLoading));
  if (execution_->backend().is_remote()) bytes.Flatten();
  for (const std::string_view flat : bytes.Chunks()) {
    RETURN_IF_ERROR(execution_->Upload(cursor.Take(std::ssize(flat)),
                                       reinterpret_cast<const std::byte*>(flat.data())));
  }
  return absl::OkStatus();
}

absl::StatusOr<absl::Cord> RankJob::Store(WireCursor& cursor, int64_t size) {
  RETURN_IF_ERROR(Require(Phase::kDone));
  absl::Status status;
  absl::Cord bytes = MakeCord(size, [&](std::span<std::byte> to) {
    status = execution_->Download(cursor.Take(size), to.data());
  });
  RETURN_IF_ERROR(status);
  return bytes;
}

absl::Status RankJob::Share(const rpc::Share& order) {
  ASSIGN_OR_RETURN(WireCursor * cursor, CursorOf(order.is_output(), order.tensor(), 0));
  if (cursor->position() < order.wire_begin())
    return absl::InternalError("some of a shared tensor was left out");
  std::unique_ptr<SharedRegion>& region = regions_[order.region().name()];
  if (!region) {
    ASSIGN_OR_RETURN(region, SharedRegion::Open(order.region()));
  }
  const int64_t shift = order.offset() - order.wire_begin();
  while (cursor->position() < order.wire_end()) {
    RETURN_IF_ERROR(Require(order.is_output() ? Phase::kDone : Phase::kLoading));
    const int64_t begin = cursor->position(),
                  end = std::min(order.wire_end(), begin + region->window_bytes());
    const std::vector<Piece> pieces = cursor->TakeWithin({begin, end});
    if (order.is_output()) {
      ASSIGN_OR_RETURN(std::byte * to, region->Stage({begin + shift, end + shift}));
      RETURN_IF_ERROR(execution_->Download(pieces, to));
      RETURN_IF_ERROR(region->Commit(begin + shift, pieces));
    } else {
      ASSIGN_OR_RETURN(const std::byte* from, region->Read({begin + shift, end + shift}));
      RETURN_IF_ERROR(execution_->Upload(pieces, from));
    }
  }
  return region->CheckHolds(order.offset(), order.wire_end() - order.wire_begin());
}

absl::Status RankJob::Put(std::string_view tensor, int64_t first_token, const absl::Cord& bytes) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(Require(Phase::kLoading));
  absl::Status status = PutLocked(tensor, first_token, bytes);
  mistake_.Update(status);
  return status;
}

absl::Status RankJob::PutLocked(std::string_view tensor, int64_t first_token,
                                const absl::Cord& bytes) {
  const auto put = put_.find(tensor);
  const std::optional<Holding> holding = put == put_.end() ? std::nullopt : Find(false, tensor);
  if (!holding) return Invalid("this worker takes no shard of ", Quote(tensor));
  const int64_t count = std::ssize(bytes) / holding->token_bytes();
  if (std::ssize(bytes) % holding->token_bytes() != 0 || first_token < 0 ||
      first_token > holding->all.size() - count) {
    return Invalid("a block of ", Quote(tensor), " has ", bytes.size(), " bytes from token ",
                   first_token, "; expected whole tokens of ", holding->token_bytes(),
                   " bytes, among its ", holding->all.size());
  }
  const IndexSet tokens = holding->TokensAt({first_token, first_token + count});
  if (const IndexSet foreign = Subtract(tokens, holding->buffer->tokens); !foreign.empty())
    return Invalid(Name(foreign, holding->all), " of ", Quote(tensor),
                   " came to a worker that does not take them");
  if (const IndexSet twice = Intersect(tokens, put->second); !twice.empty())
    return Invalid("shards overlap: ", Name(twice, holding->all), " of ", Quote(tensor),
                   " came twice");
  put->second = Union(put->second, tokens);
  direct_bytes_ += std::ssize(bytes);
  const WireTensor block = BlockOf(tokens, *holding->wire, *holding->buffer);
  WireCursor cursor(block, execution_->schedule(), *holding->port, std::ssize(bytes));
  return Load(cursor, bytes);
}

absl::Status RankJob::Tally(bool seal, rpc::Answer& answer) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(mistake_);
  std::vector<std::string> missing;
  for (const Port& port : execution_->schedule().inputs) {
    const std::string& name = problem_.inputs[port.tensor].info.name;
    const auto put = put_.find(name);
    if (put == put_.end()) {
      if (seal && !port.view && cursors_.at({false, port.tensor}).remaining() > 0)
        return absl::InternalError(absl::StrCat("some of ", Quote(name), " did not come"));
    } else if (const std::optional<Holding> holding = Find(false, name)) {
      const IndexSet absent = Subtract(holding->buffer->tokens, put->second);
      if (!absent.empty())
        missing.push_back(absl::StrCat(Name(absent, holding->all), " of ", Quote(name)));
    }
  }
  answer.set_direct_bytes(direct_bytes_);
  answer.set_missing(absl::StrJoin(missing, "; "));
  if (seal && missing.empty() && phase_ == Phase::kLoading) phase_ = Phase::kSealed;
  return absl::OkStatus();
}

absl::Status RankJob::Launch(const Slice& slice,
                             absl::AnyInvocable<void(absl::StatusOr<Usage>, bool) &&> done) {
  if (phase_ != Phase::kSealed)
    return absl::InternalError("a slice came for a job that is not loaded");
  execution_->Launch(slice, [this, is_last = execution_->IsLast(slice),
                             done = std::move(done)](absl::StatusOr<Usage> usage) mutable {
    if (is_last && usage.ok()) {
      const absl::MutexLock lock(mutex_);
      if (phase_ == Phase::kSealed) phase_ = Phase::kDone;
    }
    std::move(done)(std::move(usage), is_last);
  });
  return absl::OkStatus();
}

void RankJob::AwaitEnd() {
  const auto has_ended = [this] { return phase_ >= Phase::kDone; };
  const absl::MutexLock lock(mutex_, absl::Condition(&has_ended));
}

absl::Status RankJob::Get(std::string_view tensor, Range tokens,
                          absl::FunctionRef<absl::Status(int64_t, absl::Cord)> send) {
  const std::optional<Holding> holding = Find(true, tensor);
  if (!holding || tokens.end < tokens.begin || !Range{0, holding->all.size()}.Contains(tokens) ||
      !holding->buffer->tokens.Contains(holding->TokensAt(tokens))) {
    return Invalid("this worker does not hold tokens ", tokens, " of ", Quote(tensor));
  }
  const int64_t step = std::max<int64_t>(1, kChunkBytes / holding->token_bytes());
  for (int64_t first = tokens.begin; first < tokens.end; first += step) {
    const IndexSet some = holding->TokensAt(Intersect(tokens, {first, first + step}));
    const WireTensor block = BlockOf(some, *holding->wire, *holding->buffer);
    WireCursor cursor(block, execution_->schedule(), *holding->port,
                      some.size() * holding->token_bytes());
    absl::ReleasableMutexLock lock(mutex_);
    ASSIGN_OR_RETURN(absl::Cord bytes, Store(cursor, cursor.remaining()));
    direct_bytes_ += std::ssize(bytes);
    lock.Release();
    RETURN_IF_ERROR(send(first, std::move(bytes)));
  }
  return absl::OkStatus();
}

std::shared_ptr<void> RankJob::OnAbandon(std::function<void()> cancel) {
  const absl::MutexLock lock(mutex_);
  if (phase_ == Phase::kAbandoned) cancel();
  const auto entry = cancels_.insert(cancels_.end(), std::move(cancel));
  return {nullptr, [this, entry](void*) {
            const absl::MutexLock erasing(mutex_);
            cancels_.erase(entry);
          }};
}

void RankJob::Abandon() {
  const absl::MutexLock lock(mutex_);
  phase_ = Phase::kAbandoned;
  for (const auto& cancel : cancels_) cancel();
}

}  // namespace ringfold

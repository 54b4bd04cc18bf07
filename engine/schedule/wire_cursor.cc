#include "engine/schedule/wire_cursor.h"

#include <algorithm>

namespace ringfold {

Piece PieceCutter::Cut(int64_t limit) {
  Piece piece = rest_;
  int64_t whole_rows = 0;
  if (skipped_ > 0 || limit < rest_.row_bytes) {
    piece.wire_offset += skipped_;
    piece.workspace_offset += skipped_;
    piece.rows = 1;
    piece.row_bytes = std::min(limit, rest_.row_bytes - skipped_);
    skipped_ = (skipped_ + piece.row_bytes) % rest_.row_bytes;
    whole_rows = skipped_ == 0 ? 1 : 0;
  } else {
    whole_rows = piece.rows = limit >= rest_.bytes() ? rest_.rows : limit / rest_.row_bytes;
  }
  rest_.wire_offset += whole_rows * rest_.row_bytes;
  rest_.workspace_offset += whole_rows * rest_.stride;
  rest_.rows -= whole_rows;
  return piece;
}

WireCursor::WireCursor(const WireTensor& tensor, const Schedule& schedule, const Port& port,
                       std::optional<int64_t> bytes)
    : tensor_(&tensor),
      buffer_(&schedule.buffers[port.buffer]),
      column_(port.column),
      remaining_(bytes.value_or(buffer_->tokens.size() * buffer_->heads.size() * tensor.row_bytes)),
      head_(buffer_->heads.begin) {
  if (remaining_ > 0) LoadNextRun();
}

std::vector<Piece> WireCursor::Take(int64_t bytes) {
  std::vector<Piece> pieces;
  for (int64_t taken = 0; taken < bytes; taken += pieces.back().bytes())
    pieces.emplace_back(Cut(bytes - taken)).wire_offset = taken;
  return pieces;
}

std::vector<Piece> WireCursor::TakeWithin(Range window) {
  constexpr size_t kMostPieces = 1 << 16;
  std::vector<Piece> pieces;
  while (remaining_ > 0 && position() < window.end && pieces.size() < kMostPieces)
    pieces.emplace_back(Cut(window.end - position())).wire_offset -= window.begin;
  return pieces;
}

bool WireCursor::SkipBefore(int64_t wire_end) {
  const int64_t before = remaining_;
  while (remaining_ > 0 && position() < wire_end) Cut(wire_end - position());
  return remaining_ < before;
}

std::vector<Range> WireCursor::TakeBefore(int64_t wire_end) {
  std::vector<Range> ranges;
  while (remaining_ > 0 && position() < wire_end) {
    const Piece piece = Cut(wire_end - position());
    if (ranges.empty() || ranges.back().end != piece.wire_offset) {
      ranges.push_back({piece.wire_offset, piece.wire_offset});
    }
    ranges.back().end += piece.bytes();
  }
  return ranges;
}

Piece WireCursor::Cut(int64_t limit) {
  const Piece piece = run_.Cut(limit);
  remaining_ -= piece.bytes();
  if (run_.empty() && remaining_ > 0) LoadNextRun();
  return piece;
}

void WireCursor::LoadNextRun() {
  const WireTensor& wire = *tensor_;
  const Range heads = buffer_->heads;
  Range segment, tokens;
  while (true) {
    segment = wire.segments[segment_];
    const Range rest{std::max(token_, segment.begin), segment.end};
    if (const auto runs = buffer_->tokens.RunsIn(rest); !runs.empty()) {
      tokens = Intersect(runs.front(), rest);
      break;
    }
    // The segment has no more tokens: go through them again for the next head, or move on.
    const bool had_tokens = token_ > segment.begin;
    token_ = 0;
    if (wire.heads_first && had_tokens && ++head_ < heads.end) continue;
    head_ = heads.begin;
    ++segment_;
    segment_start_ += std::max(wire.pitch, segment.size());
  }

  Piece run;
  const int64_t index = tokens.begin - segment.begin;
  run.workspace_offset = buffer_->RowOf(tokens.begin, head_) + column_;
  run.row_bytes = wire.row_bytes;
  if (wire.heads_first) {
    run.wire_offset = ((segment_ * wire.heads + head_) * wire.pitch + index) * wire.row_bytes;
    run.rows = tokens.size();
    run.stride = buffer_->token_bytes();
  } else {
    // Other ranks' heads come between one token and the next.
    if (heads.size() < wire.heads) tokens.end = tokens.begin + 1;
    run.wire_offset = ((segment_start_ + index) * wire.heads + head_) * wire.row_bytes;
    run.rows = tokens.size() * heads.size();
    run.stride = buffer_->row_bytes;
  }
  token_ = tokens.end;
  run_ = PieceCutter(run);
}

}  // namespace ringfold

// Walks one rank's part of a tensor in the order of its bytes on the wire.
//
// The coordinator uses a cursor for each rank to split the client's chunks and to assemble the
// reply. A worker uses the same cursor to learn where those bytes belong in its workspace. So
// neither sends positions with the data, and neither ever holds a whole tensor.

#ifndef RINGFOLD_ENGINE_SCHEDULE_WIRE_CURSOR_H_
#define RINGFOLD_ENGINE_SCHEDULE_WIRE_CURSOR_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/schedule/schedule.h"

namespace ringfold {

// Bytes that are consecutive on the wire, and evenly spaced rows in the workspace.
struct Piece {
  int64_t wire_offset = 0;
  int64_t workspace_offset = 0;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  int64_t stride = 0;

  int64_t bytes() const { return rows * row_bytes; }
};

// Cuts a piece wherever the wire's chunks happen to end, even within a row.
class PieceCutter {
 public:
  PieceCutter() = default;
  explicit PieceCutter(const Piece& piece) : rest_(piece) {}

  bool empty() const { return rest_.rows == 0; }
  int64_t wire_offset() const { return rest_.wire_offset + skipped_; }
  // Returns at least one byte, and at most `limit`, from the front.
  Piece Cut(int64_t limit);

 private:
  Piece rest_;           // From the start of a row...
  int64_t skipped_ = 0;  // ...less this much of that row.
};

class WireCursor {
 public:
  // `tensor` and `schedule` must outlive the cursor. If the tensor has only some of the tokens that
  // the rank holds, `bytes` says how many of the rank's bytes that is.
  WireCursor(const WireTensor& tensor, const Schedule& schedule, const Port& port,
             std::optional<int64_t> bytes = std::nullopt);

  // How many of this rank's bytes are still to come.
  int64_t remaining() const { return remaining_; }

  // Where the next of them lies on the wire, or past its end if there is none.
  int64_t position() const { return remaining_ > 0 ? run_.wire_offset() : tensor_->info.bytes(); }

  // Returns the rank's next `bytes` bytes, which must not exceed remaining(). Their wire offsets
  // are as if they lay end to end.
  std::vector<Piece> Take(int64_t bytes);
  // Returns the rank's bytes before the window's end, with wire offsets from its beginning. That
  // must not be past position(). It stops early if they are in very many pieces.
  std::vector<Piece> TakeWithin(Range window);
  // Returns where the rank's bytes before `wire_end` lie on the wire, as few ranges as possible.
  std::vector<Range> TakeBefore(int64_t wire_end);
  // Returns only whether there were any.
  bool SkipBefore(int64_t wire_end);

 private:
  Piece Cut(int64_t limit);
  void LoadNextRun();

  const WireTensor* tensor_;
  const Buffer* buffer_;
  int64_t column_;
  int64_t remaining_;

  PieceCutter run_;
  // Where the search for the next run resumes.
  int64_t segment_ = 0, head_ = 0, token_ = 0;
  int64_t segment_start_ = 0;  // In tokens on the wire, padding included.
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_SCHEDULE_WIRE_CURSOR_H_

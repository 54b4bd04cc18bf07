#ifndef RINGFOLD_ENGINE_SCHEDULE_ADDRESSES_H_
#define RINGFOLD_ENGINE_SCHEDULE_ADDRESSES_H_

#include <array>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "engine/schedule/schedule.h"

namespace ringfold {

// A device's memory for each of a problem's pages. Null for those of other ranks.
using PageMemory = std::vector<std::shared_ptr<std::byte>>;

// The memory that one run of a schedule is given.
struct Bases {
  std::byte* workspace = nullptr;
  std::array<std::byte*, kArguments> arguments = {};
};

// A row, and the way to those of later tokens and heads, in bytes. The tokens are evenly spaced for
// as long as they are consecutive, in one sequence and in one page.
struct Strided {
  std::byte* data = nullptr;
  int64_t token_stride = 0, head_stride = 0;

  std::byte* At(int64_t token, int64_t head = 0) const {
    return data + token * token_stride + head * head_stride;
  }
};

// Where a schedule's buffers lie on a device: in the workspace, in pages or in the caller's
// tensors. A *column* is an offset in a buffer's row, such as that of the value in a key's. In a
// bound buffer each column is a tensor of its own.
class Addresses {
 public:
  // `problem` and `schedule` must outlive it.
  Addresses(const Problem& problem, const Schedule& schedule, PageMemory pages)
      : problem_(problem),
        schedule_(schedule),
        format_(problem.kv_format()),
        pages_(std::move(pages)) {}

  void Rebase(const Bases& bases) { bases_ = bases; }

  const Problem& problem() const { return problem_; }
  const Schedule& schedule() const { return schedule_; }
  const Buffer& buffer(BufferId id) const { return schedule_.buffers[id]; }

  // Null unless the buffer is bound.
  const RowView* ViewOf(BufferId id, int64_t column = 0) const;
  // Without the data.
  Strided StridesOf(BufferId id, int64_t column = 0) const;
  Strided At(BufferId id, int64_t token, int64_t head, int64_t column = 0) const;
  // Those of At's rows. They have no data, except for pages in 8 bits.
  Strided ScalesAt(BufferId id, int64_t token, int64_t head, int64_t column = 0) const;
  std::byte* Row(BufferId id, int64_t token, int64_t head) const {
    return At(id, token, head).data;
  }
  // Of a buffer that a kernel writes, which is dense even if it is bound: its token at `offset`.
  std::byte* Start(BufferId id, int64_t offset = 0) const;

  struct Rows {
    Strided from, to;
    int64_t tokens, heads, bytes;
    int64_t alignment;  // Of the addresses, the strides and the bytes.
    // If one side is pages in 8 bits: its scales. `bytes` are then those of the other side.
    Strided scales;
    bool encodes = false;
  };
  // Visits what a Copy does for some of the tokens that its two buffers have in common.
  void ForEachCopy(Copy::Move move, const IndexSet& tokens,
                   absl::FunctionRef<void(const Rows&)> visit) const;

 private:
  void CopyColumn(Copy::Move move, Range tokens, int64_t column, const RowView* view,
                  absl::FunctionRef<void(const Rows&)> visit) const;

  const Problem& problem_;
  const Schedule& schedule_;
  const KvFormat format_;
  PageMemory pages_;
  Bases bases_;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_SCHEDULE_ADDRESSES_H_

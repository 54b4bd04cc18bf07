#ifndef RINGFOLD_SERVER_CONTEXTS_FREE_RANGES_H_
#define RINGFOLD_SERVER_CONTEXTS_FREE_RANGES_H_

#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "engine/base/index_set.h"

namespace ringfold {

// Deals out the ranges of a space, each from the smallest gap that it fits in.
class FreeRanges {
 public:
  explicit FreeRanges(int64_t size) { Insert({0, size}); }

  bool CanTake(int64_t size) const { return !by_size_.empty() && by_size_.rbegin()->first >= size; }
  int64_t size() const { return size_; }  // Of all that is free.

  std::optional<Range> Take(int64_t size) {
    const auto found = by_size_.lower_bound({size, 0});
    if (found == by_size_.end()) return std::nullopt;
    const Range gap = Erase(ends_.find(found->second));
    Insert({gap.begin + size, gap.end});
    return Range{gap.begin, gap.begin + size};
  }

  // Returns false unless all of it is free.
  bool TakeAt(Range range) {
    if (ends_.upper_bound(range.begin) == ends_.begin() || !GapAt(range.begin).Contains(range))
      return false;
    const Range gap = Erase(std::prev(ends_.upper_bound(range.begin)));
    Insert({gap.begin, range.begin});
    Insert({range.end, gap.end});
    return true;
  }

  void Give(Range range) {
    if (const auto next = ends_.find(range.end); next != ends_.end()) range.end = Erase(next).end;
    if (const auto above = ends_.lower_bound(range.begin);
        above != ends_.begin() && std::prev(above)->second == range.begin)
      range.begin = Erase(std::prev(above)).begin;
    Insert(range);
  }

  // The whole gap that a free place lies in.
  Range GapAt(int64_t place) const {
    const auto [begin, end] = *std::prev(ends_.upper_bound(place));
    return {begin, end};
  }
  const std::map<int64_t, int64_t>& gaps() const { return ends_; }

 private:
  void Insert(Range gap) {
    if (gap.empty()) return;
    size_ += gap.size();
    ends_[gap.begin] = gap.end;
    by_size_.emplace(gap.size(), gap.begin);
  }

  Range Erase(std::map<int64_t, int64_t>::iterator entry) {
    const Range gap{entry->first, entry->second};
    by_size_.erase({gap.size(), gap.begin});
    ends_.erase(entry);
    size_ -= gap.size();
    return gap;
  }

  int64_t size_ = 0;
  std::map<int64_t, int64_t> ends_;                // By beginning.
  std::set<std::pair<int64_t, int64_t>> by_size_;  // With the beginning.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_FREE_RANGES_H_

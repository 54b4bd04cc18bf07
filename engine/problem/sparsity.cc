#include "engine/problem/sparsity.h"

#include <algorithm>
#include <bit>

namespace ringfold {

void ForEachRunOfBits(const uint64_t* line, Range blocks, absl::FunctionRef<void(Range)> visit) {
  const auto next = [&](int64_t from, uint64_t flip) {
    for (; from < blocks.end; from = RoundUp(from + 1, 64)) {
      if (const uint64_t rest = (line[from / 64] ^ flip) >> from % 64; rest != 0)
        return std::min(blocks.end, from + std::countr_zero(rest));
    }
    return blocks.end;
  };
  for (int64_t begin = next(blocks.begin, 0); begin < blocks.end;) {
    const int64_t end = next(begin, ~uint64_t{0});
    visit({begin, end});
    begin = next(end, 0);
  }
}

std::span<const int32_t> Sparsity::IndicesIn(int64_t row, int64_t query, Range keys) const {
  const std::span all = std::span(indices).subspan(query * width, width);
  const auto first = std::ranges::lower_bound(all, keys.begin - origins[row].key);
  return {first, std::lower_bound(first, all.end(), keys.end - origins[row].key)};
}

void Sparsity::ForEachRun(int64_t row, int64_t head, int64_t query, Range keys, Visit visit) const {
  if (keys.empty()) return;
  const Origin origin = origins[row];
  const auto visit_blocks = [&](Range among) {
    if (!blocks) return visit(among.Shifted(origin.key), nullptr);
    const BlockMask& mask = *blocks;
    const int64_t line = mask.LineOf(row, head, query - origin.query), size = mask.block_keys;
    ForEachRunOfBits(&mask.bits[line], mask.BlocksTouching(among), [&](Range set) {
      const int64_t step = mask.pattern_ids.empty() ? set.size() : 1;
      for (int64_t block = set.begin; block < set.end; block += step) {
        const Range run = Intersect(among, {block * size, (block + step) * size});
        const int64_t id = mask.pattern_ids.empty() ? -1 : mask.pattern_ids[64 * line + block];
        visit(run.Shifted(origin.key),
              id < 0 ? nullptr
                     : &mask.patterns[(id * size + run.begin % size) * mask.block_queries +
                                      (query - origin.query) % mask.block_queries]);
      }
    });
  };
  if (!has_indices()) return visit_blocks(keys.Shifted(-origin.key));
  for (const int64_t key : IndicesIn(row, query, keys)) visit_blocks({key, key + 1});
}

}  // namespace ringfold

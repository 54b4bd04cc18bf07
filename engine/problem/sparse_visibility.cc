// The part of visibility.h that reads a problem's Sparsity.

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "engine/problem/visibility.h"

namespace ringfold {
namespace {

// Counts the pairs of some keys with one block of queries after another, mostly a word at a time.
// Tokens count within their row.
class BlockCounter {
 public:
  BlockCounter(const BlockMask& mask, Band band) : mask_(mask), band_(band) {}

  // They come in order.
  void AddKeys(Range keys) {
    const int64_t size = mask_.block_keys;
    const Range blocks = BlocksWithin(keys);
    const Range within = Intersect(keys, {blocks.begin * size, blocks.end * size});
    for (const Range rest : {Range{keys.begin, within.begin}, Range{within.end, keys.end}}) {
      if (!rest.empty()) parts_.push_back(rest);
    }
    for (int64_t word = blocks.begin / 64; !blocks.empty() && 64 * word < blocks.end; ++word) {
      if (words_.empty() || words_.back().first != word) words_.emplace_back(word, 0);
      words_.back().second |= BitsIn(blocks, word);
    }
  }

  int64_t Count(int64_t line, Range queries) const {
    const int64_t size = mask_.block_keys;
    const Range all{0, mask_.key_blocks * size};
    const Range touched = mask_.BlocksTouching(band_.KeysSeen(queries, all));
    const Range covered = BlocksWithin(
        Intersect(all, {queries.end - 1 + band_.lowest, queries.begin + band_.highest + 1}));
    int64_t blocks = 0, pairs = 0;
    for (const auto& [word, held] : words_) {
      uint64_t bits = mask_.bits[line + word] & held;
      if (bits == 0 || 64 * word >= touched.end) continue;
      const uint64_t inner =
          covered.Contains({64 * word, 64 * word + 64}) ? bits : bits & BitsIn(covered, word);
      blocks += std::popcount(inner);
      if (inner == bits) continue;
      for (bits &= ~inner & BitsIn(touched, word); bits != 0; bits &= bits - 1) {
        const int64_t first = (64 * word + std::countr_zero(bits)) * size;
        pairs += band_.CountPairs(queries, {first, first + size});
      }
    }
    for (const Range part : parts_) {
      if (mask_.Has(line, part.begin / size)) pairs += band_.CountPairs(queries, part);
    }
    return pairs + blocks * size * queries.size();
  }

 private:
  Range BlocksWithin(Range keys) const {
    const int64_t first = CeilDiv(keys.begin, mask_.block_keys);
    return {first, std::max(first, keys.end / mask_.block_keys)};
  }

  const BlockMask& mask_;
  const Band band_;
  absl::InlinedVector<std::pair<int64_t, uint64_t>, 16> words_;  // Of the whole blocks.
  absl::InlinedVector<Range, 16> parts_;                         // Each is within a block.
};

Band LocalBand(const Problem& problem, const Sequence& sequence, Sparsity::Origin origin) {
  return Band::Of(problem.window, {.shift = sequence.shift + origin.query - origin.key});
}

}  // namespace

double CountSparsePairs(const Problem& problem, const Sparsity& sparsity, const Sequence& sequence,
                        Range queries, std::span<const Range> keys, Range heads, int64_t every) {
  if (!sparsity.differs_by_head()) heads = {0, 1};
  const Sparsity::Origin origin = sparsity.origins[sequence.row];
  double pairs = 0;
  if (sparsity.blocks && !sparsity.has_indices()) {
    const BlockMask& mask = *sparsity.blocks;
    BlockCounter counter(mask, LocalBand(problem, sequence, origin));
    for (const Range run : keys)
      counter.AddKeys(Intersect(sequence.keys, run).Shifted(-origin.key));
    for (Range rest = queries.Shifted(-origin.query); !rest.empty();) {
      const Range alike = Intersect(rest, {0, RoundUp(rest.begin + 1, mask.block_queries)});
      for (int64_t head = heads.begin; head < heads.end; ++head)
        pairs +=
            static_cast<double>(counter.Count(mask.LineOf(sequence.row, head, alike.begin), alike));
      rest.begin = alike.end;
    }
    return pairs / static_cast<double>(heads.size());
  }

  const Band band = Band::Of(problem.window, sequence);
  for (int64_t query = queries.begin; query < queries.end; query += every) {
    const Range seen = band.KeysSeen({query, query + 1}, sequence.keys);
    int64_t count = 0;
    for (const Range run : keys) {
      const Range among = Intersect(seen, run);
      if (!sparsity.blocks) count += std::ssize(sparsity.IndicesIn(sequence.row, query, among));
      for (int64_t head = heads.begin; sparsity.blocks && head < heads.end; ++head)
        sparsity.ForEachRun(sequence.row, head, query, among,
                            [&](Range, const uint8_t*) { ++count; });
    }
    pairs += static_cast<double>(count * std::min(every, queries.end - query));
  }
  return pairs / static_cast<double>(heads.size());
}

IndexSet VisibleKeys(const Problem& problem, const IndexSet& queries) {
  if (!problem.sparsity) return KeysInBand(problem, queries);
  const Sparsity& sparsity = *problem.sparsity;
  const BlockMask& outline = sparsity.outline;
  IndexSet outlined;
  const Sequence* last = nullptr;
  std::vector<uint64_t> seen(outline.line_words());  // By the queries of `last`.
  const auto flush = [&] {
    if (last == nullptr) return;
    const int64_t origin = sparsity.origins[last->row].key, size = outline.block_keys;
    const Range blocks = outline.BlocksTouching(last->keys.Shifted(-origin));
    ForEachRunOfBits(seen.data(), blocks, [&](Range run) {
      outlined.Append(
          Intersect(last->keys, Range{run.begin * size, run.end * size}.Shifted(origin)));
    });
    std::fill(seen.begin() + blocks.begin / 64, seen.begin() + CeilDiv(blocks.end, 64), 0);
  };
  ForEachBlock(problem, queries, [&](const Block& block) {
    if (block.sequence != last) flush();
    last = block.sequence;
    const Sparsity::Origin origin = sparsity.origins[last->row];
    const Band band = LocalBand(problem, *last, origin);
    for (Range rest = block.queries.Shifted(-origin.query); !rest.empty();) {
      const Range alike = Intersect(rest, {0, RoundUp(rest.begin + 1, outline.block_queries)});
      const Range blocks =
          outline.BlocksTouching(band.KeysSeen(alike, block.keys.Shifted(-origin.key)));
      const int64_t line = outline.LineOf(last->row, 0, alike.begin), first = blocks.begin / 64,
                    end = CeilDiv(blocks.end, 64);
      for (int64_t word = first; word < end; ++word) {
        seen[word] |= outline.bits[line + word] &
                      (word == first || word + 1 == end ? BitsIn(blocks, word) : ~uint64_t{0});
      }
      rest.begin = alike.end;
    }
  });
  flush();
  return Intersect(outlined, KeysInBand(problem, queries));
}

}  // namespace ringfold

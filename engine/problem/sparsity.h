// The masks that hide most pairs, and are known when a request is planned: block_mask and
// key_indices. What they hide is neither moved nor computed.

#ifndef RINGFOLD_ENGINE_PROBLEM_SPARSITY_H_
#define RINGFOLD_ENGINE_PROBLEM_SPARSITY_H_

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/base/index_set.h"
#include "engine/base/util.h"

namespace ringfold {

// A bit for each block of [rows, heads, queries, keys]. A *line* is the words of one block of
// queries. Tokens count from the first of their row, which is one of the request's sequences.
struct BlockMask {
  static constexpr int64_t kWhole = int64_t{1} << 30;  // The size of a block that is broadcast.

  int64_t rows = 1, heads = 1, query_blocks = 1, key_blocks = 1;  // The first two may broadcast.
  int64_t block_queries = kWhole, block_keys = kWhole;
  std::vector<uint64_t> bits;
  // For blocks that are partly visible: which of the patterns each bit's block has, or -1.
  std::vector<int32_t> pattern_ids;
  std::vector<uint8_t> patterns;  // [id, key, query]

  int64_t line_words() const { return CeilDiv(key_blocks, 64); }
  int64_t word_count() const { return rows * heads * query_blocks * line_words(); }
  // The index of its first word.
  int64_t LineOf(int64_t row, int64_t head, int64_t query) const {
    return (((rows > 1 ? row : 0) * heads + (heads > 1 ? head : 0)) * query_blocks +
            query / block_queries) *
           line_words();
  }
  bool Has(int64_t line, int64_t block) const {
    return (bits[line + block / 64] >> block % 64 & 1) != 0;
  }
  void Set(int64_t line, int64_t block) { bits[line + block / 64] |= uint64_t{1} << block % 64; }
  Range BlocksTouching(Range keys) const {
    return keys.empty() ? Range{} : Range{keys.begin / block_keys, CeilDiv(keys.end, block_keys)};
  }
};

// The bits of one word that stand for `blocks`.
inline uint64_t BitsIn(Range blocks, int64_t word) {
  const Range own = Intersect({0, 64}, blocks.Shifted(-64 * word));
  return own.empty() ? 0 : ~uint64_t{0} >> (64 - own.size()) << own.begin;
}

// Visits the runs of set bits among `blocks`.
void ForEachRunOfBits(const uint64_t* line, Range blocks, absl::FunctionRef<void(Range)> visit);

struct Sparsity {
  struct Origin {
    int64_t query = 0, key = 0;
  };
  std::vector<Origin> origins;  // By row: the global positions of its first tokens.

  std::optional<BlockMask> blocks;
  // For each query, `width` keys of its row in rising order, after a -1 for each that it lacks.
  // With no key_indices, the width is 0.
  std::vector<int32_t> indices;
  int64_t width = 0;
  // All that any head sees, in blocks of keys that are worth a message.
  BlockMask outline;

  bool has_indices() const { return width > 0; }
  bool differs_by_head() const { return blocks && blocks->heads > 1; }
  // So many queries in a row see the same keys, but for patterns and the band.
  int64_t block_queries() const { return blocks && !has_indices() ? blocks->block_queries : 1; }

  // The rest takes global positions.
  int64_t EndOfBlock(int64_t row, int64_t query) const {
    return origins[row].query + RoundUp(query - origins[row].query + 1, block_queries());
  }
  // Those of a query's indices that lie among `keys`.
  std::span<const int32_t> IndicesIn(int64_t row, int64_t query, Range keys) const;
  // Visits, in order, the runs among `keys` that a query's block sees. A run in a block with a
  // pattern comes with that one's element for the query and the run's first key.
  using Visit = absl::FunctionRef<void(Range run, const uint8_t* pattern)>;
  void ForEachRun(int64_t row, int64_t head, int64_t query, Range keys, Visit visit) const;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_SPARSITY_H_

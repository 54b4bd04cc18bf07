// Which queries see which keys, as far as sequences, the window and the sparsity decide. Kernels
// apply the key mask's holes, the dense mask and blocks' patterns. Nothing here costs more than the
// number of runs and sequences involved, and the size of their sparse masks.

#ifndef RINGFOLD_ENGINE_PROBLEM_VISIBILITY_H_
#define RINGFOLD_ENGINE_PROBLEM_VISIBILITY_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/problem/problem.h"

namespace ringfold {

// Query i sees key j if lowest <= j - i <= highest.
struct Band {
  int64_t lowest = 0;
  int64_t highest = 0;

  static Band Of(const Window& window, const Sequence& sequence) {
    return {sequence.shift - window.left, sequence.shift + window.right};
  }
  // Those of `keys` that some query sees.
  Range KeysSeen(Range queries, Range keys) const {
    if (queries.empty()) return {keys.begin, keys.begin};
    return Intersect(keys, {queries.begin + lowest, queries.end + highest});
  }
  // Those of `queries` that see some key.
  Range QueriesSeeing(Range queries, Range keys) const {
    if (keys.empty()) return {queries.begin, queries.begin};
    return Intersect(queries, {keys.begin - highest, keys.end - lowest});
  }
  // Whether every query sees every key.
  bool Covers(Range queries, Range keys) const {
    return keys.begin - (queries.end - 1) >= lowest && keys.end - 1 - queries.begin <= highest;
  }
  int64_t CountPairs(Range queries, Range keys) const;
};

// Consecutive queries and consecutive keys of one sequence. Each key is in the band of some query.
// Blocks take no account of the sparsity.
struct Block {
  const Sequence* sequence = nullptr;
  Band band;
  Range queries;
  Range keys;

  int64_t pairs() const { return band.CountPairs(queries, keys); }
  // Some of it, without the queries that see nothing there and the keys that none sees.
  Block Part(Range of_queries, Range of_keys) const {
    const Range seeing = band.QueriesSeeing(of_queries, of_keys);
    return {sequence, band, seeing, band.KeysSeen(seeing, of_keys)};
  }
};

// Visits blocks that hold each visible pair of `queries` and `keys` once. Two blocks have the
// same queries or none in common, and those with the same queries come one after another.
void ForEachBlock(const Problem& problem, const IndexSet& queries, const IndexSet& keys,
                  absl::FunctionRef<void(const Block&)> visit);
// The same with all the keys, so that no query is in two blocks.
void ForEachBlock(const Problem& problem, const IndexSet& queries,
                  absl::FunctionRef<void(const Block&)> visit);
std::vector<Block> BlocksOf(const Problem& problem, const IndexSet& queries, const IndexSet& keys);

// The keys in the band of some member of `queries`. For all the queries, those that ranks are
// given.
IndexSet KeysInBand(const Problem& problem, const IndexSet& queries);
// Those of them that the sparsity's outline leaves.
IndexSet VisibleKeys(const Problem& problem, const IndexSet& queries);

// Of some of a sequence's queries, for the mean head.
double VisiblePairs(const Problem& problem, const Sequence& sequence, Range queries);
// Of any tokens, for the mean of some heads. With key_indices it goes by a sample of the queries.
double EstimatePairs(const Problem& problem, const IndexSet& queries, const IndexSet& keys,
                     Range heads);
// What both use for the problem's sparsity. With key_indices, one query stands for `every`.
double CountSparsePairs(const Problem& problem, const Sparsity& sparsity, const Sequence& sequence,
                        Range queries, std::span<const Range> keys, Range heads, int64_t every = 1);

// The multiplications and additions of the matrix products (two, or five backward), over visible
// pairs.
double CountFlops(const Problem& problem);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_VISIBILITY_H_

#include "engine/problem/visibility.h"

#include <algorithm>
#include <span>

namespace ringfold {
namespace {

// Those of `sequences` whose queries or keys, as `side` says, reach into `range`.
std::span<const Sequence> Overlapping(std::span<const Sequence> sequences, Range Sequence::* side,
                                      Range range) {
  const auto first = std::ranges::partition_point(
      sequences, [&](const Sequence& s) { return (s.*side).end <= range.begin; });
  const auto last = std::partition_point(
      first, sequences.end(), [&](const Sequence& s) { return (s.*side).begin < range.end; });
  return {first, last};
}

}  // namespace

int64_t Band::CountPairs(Range queries, Range keys) const {
  const int64_t n = queries.size(), m = keys.size();
  const auto triangle = [](int64_t side) { return side > 0 ? side * (side + 1) / 2 : 0; };
  // The pairs with j - i <= limit: a triangle, less its parts outside the rectangle.
  const auto up_to = [&](int64_t limit) {
    const int64_t d = std::clamp(limit + queries.begin - keys.begin, -n, m);
    return triangle(d + n) - triangle(d) - triangle(d + n - m);
  };
  return up_to(highest) - up_to(lowest - 1);
}

void ForEachBlock(const Problem& problem, const IndexSet& queries, const IndexSet& keys,
                  absl::FunctionRef<void(const Block&)> visit) {
  for (const Range query_run : queries.runs()) {
    const auto sequences = Overlapping(problem.sequences, &Sequence::queries, query_run);
    for (const Range key_run :
         keys.RunsIn({sequences.front().keys.begin, sequences.back().keys.end})) {
      for (const Sequence& sequence : Overlapping(sequences, &Sequence::keys, key_run)) {
        Block block{&sequence, Band::Of(problem.window, sequence),
                    Intersect(sequence.queries, query_run)};
        block.keys = block.band.KeysSeen(block.queries, Intersect(sequence.keys, key_run));
        if (!block.keys.empty()) visit(block);
      }
    }
  }
}

void ForEachBlock(const Problem& problem, const IndexSet& queries,
                  absl::FunctionRef<void(const Block&)> visit) {
  ForEachBlock(problem, queries, IndexSet({0, Window::kUnbounded}), visit);
}

std::vector<Block> BlocksOf(const Problem& problem, const IndexSet& queries, const IndexSet& keys) {
  std::vector<Block> blocks;
  ForEachBlock(problem, queries, keys, [&](const Block& block) { blocks.push_back(block); });
  return blocks;
}

IndexSet KeysInBand(const Problem& problem, const IndexSet& queries) {
  IndexSet visible;
  for (const Range run : queries.runs()) {
    for (const Sequence& sequence : Overlapping(problem.sequences, &Sequence::queries, run)) {
      const Band band = Band::Of(problem.window, sequence);
      visible.Append(band.KeysSeen(Intersect(sequence.queries, run), sequence.keys));
    }
  }
  return visible;
}

double VisiblePairs(const Problem& problem, const Sequence& sequence, Range queries) {
  if (problem.sparsity) {
    return CountSparsePairs(problem, *problem.sparsity, sequence, queries, {&sequence.keys, 1},
                            {0, problem.heads});
  }
  return static_cast<double>(Band::Of(problem.window, sequence).CountPairs(queries, sequence.keys));
}

double EstimatePairs(const Problem& problem, const IndexSet& queries, const IndexSet& keys,
                     Range heads) {
  constexpr int64_t kSampledQueries = 64;
  double pairs = 0;
  if (!problem.sparsity) {
    ForEachBlock(problem, queries, keys,
                 [&](const Block& block) { pairs += static_cast<double>(block.pairs()); });
    return pairs;
  }
  ForEachBlock(problem, queries, [&](const Block& block) {
    if (const std::span<const Range> runs = keys.RunsIn(block.keys); !runs.empty()) {
      pairs += CountSparsePairs(problem, *problem.sparsity, *block.sequence, block.queries, runs,
                                heads, CeilDiv(queries.size(), kSampledQueries));
    }
  });
  return pairs;
}

double CountFlops(const Problem& problem) {
  double pairs = 0;
  for (const Sequence& sequence : problem.sequences)
    pairs += VisiblePairs(problem, sequence, sequence.queries);
  return pairs * static_cast<double>(problem.heads * problem.flops_per_pair());
}

}  // namespace ringfold

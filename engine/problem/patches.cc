#include "engine/problem/patches.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace ringfold {

std::vector<WaveBlock> CutIntoPatches(const Problem& problem, std::span<const Block> blocks,
                                      int64_t most_queries, int64_t most_keys, bool paged) {
  std::vector<WaveBlock> patches;
  Range last_queries;
  int64_t next_wave = 0;  // For another block with those queries.
  for (const Block& block : blocks) {
    if (std::exchange(last_queries, block.queries) != block.queries) next_wave = 0;
    const int64_t first_wave = next_wave;
    const Range seeing = block.band.QueriesSeeing(block.queries, block.keys);
    for (int64_t query = seeing.begin; query < seeing.end; query += most_queries) {
      WaveBlock patch{block, first_wave};
      patch.queries = {query, std::min(seeing.end, query + most_queries)};
      const Range seen = block.band.KeysSeen(patch.queries, block.keys);
      for (int64_t key = seen.begin; key < seen.end; key = patch.keys.end, ++patch.wave) {
        patch.keys = {key, std::min(seen.end, key + most_keys)};
        if (paged) patch.keys = Intersect(patch.keys, problem.pages[problem.PageOf(key)].keys);
        if (!problem.tree_mask.empty() && key < problem.FirstAppended(*block.sequence))
          patch.keys.end = std::min(patch.keys.end, problem.FirstAppended(*block.sequence));
        patches.push_back(patch);
      }
      next_wave = std::max(next_wave, patch.wave);
    }
  }
  std::ranges::stable_sort(patches, {}, &WaveBlock::wave);
  return patches;
}

std::vector<WaveBlock> CutIntoCells(std::span<const Block> blocks, int64_t most_queries,
                                    int64_t most_keys) {
  // Each sequence has a grid, and a patch lies within one of its cells.
  const auto row_of = [&](const Block& b, int64_t query) {
    return (query - b.sequence->queries.begin) / most_queries;
  };
  const auto column_of = [&](const Block& b, int64_t key) {
    return (key - b.sequence->keys.begin) / most_keys;
  };
  std::vector<WaveBlock> patches;
  for (const Block& block : blocks) {
    const Range seeing = block.band.QueriesSeeing(block.queries, block.keys);
    WaveBlock patch{block};
    for (int64_t query = seeing.begin; query < seeing.end; query = patch.queries.end) {
      patch.queries = {query, std::min(seeing.end, block.sequence->queries.begin +
                                                       (row_of(block, query) + 1) * most_queries)};
      const Range seen = block.band.KeysSeen(patch.queries, block.keys);
      for (int64_t key = seen.begin; key < seen.end; key = patch.keys.end) {
        patch.keys = {key, std::min(seen.end, block.sequence->keys.begin +
                                                  (column_of(block, key) + 1) * most_keys)};
        patch.wave = row_of(block, query) - column_of(block, key);
        patches.push_back(patch);
      }
    }
  }
  // The cells of a diagonal share nothing, so taking those in turn makes the waves long.
  std::ranges::stable_sort(patches, {}, &WaveBlock::wave);
  absl::flat_hash_map<std::pair<const Sequence*, int64_t>, int64_t> rows_free, columns_free;
  for (WaveBlock& patch : patches) {
    int64_t& row = rows_free[{patch.sequence, row_of(patch, patch.queries.begin)}];
    int64_t& column = columns_free[{patch.sequence, column_of(patch, patch.keys.begin)}];
    patch.wave = std::max(row, column);
    row = column = patch.wave + 1;
  }
  std::ranges::stable_sort(patches, {}, &WaveBlock::wave);
  return patches;
}

}  // namespace ringfold

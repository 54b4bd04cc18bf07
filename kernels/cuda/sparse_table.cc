#include "kernels/cuda/sparse_table.h"

#include <numeric>
#include <vector>

namespace ringfold::cuda {
namespace {

void AddBlocks(const BlockMask& mask, Table& table, SparseParams& params) {
  params.whole = params.seen = table.Add(mask.bits);
  params.line_words = static_cast<int32_t>(mask.line_words());
  params.head_words = mask.heads > 1 ? mask.query_blocks * mask.line_words() : 0;
  params.sequence_words = mask.rows > 1 ? mask.word_count() / mask.rows : 0;
  params.block_queries = static_cast<int32_t>(mask.block_queries);
  params.block_keys = static_cast<int32_t>(mask.block_keys);
  if (mask.patterns.empty()) return;
  std::vector<uint64_t> whole = mask.bits;
  for (size_t bit = 0; bit < mask.pattern_ids.size(); ++bit) {
    if (mask.pattern_ids[bit] >= 0) whole[bit / 64] &= ~(uint64_t{1} << bit % 64);
  }
  params.whole = table.Add(whole);
  params.pattern_ids = table.Add(mask.pattern_ids);
  params.patterns = table.Add(mask.patterns);
}

void AddPickers(const Problem& problem, const Sparsity& sparsity, Table& table,
                SparseParams& params) {
  const auto for_each_pair = [&](auto visit) {
    for (const Sequence& sequence : problem.sequences) {
      const int64_t origin = sparsity.origins[sequence.row].key;
      for (int64_t query = sequence.queries.begin; query < sequence.queries.end; ++query) {
        for (const int32_t key : sparsity.IndicesIn(sequence.row, query, sequence.keys))
          visit(query, origin + key);
      }
    }
  };
  // Filling a key's list moves its start on to that of the next key, one place up.
  std::vector<int64_t> starts(problem.inputs[kKeyInput].tokens().size() + 2);
  for_each_pair([&](int64_t, int64_t key) { ++starts[key + 2]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int32_t> pickers(starts.back());
  for_each_pair([&](int64_t query, int64_t key) {
    pickers[starts[key + 1]++] = static_cast<int32_t>(query);
  });
  params.picker_starts = table.Add(starts);
  params.pickers = table.Add(pickers);
}

}  // namespace

SparseParams AddSparsity(const Problem& problem, Table& table) {
  SparseParams params;
  if (!problem.sparsity) return params;
  const Sparsity& sparsity = *problem.sparsity;
  if (sparsity.blocks) AddBlocks(*sparsity.blocks, table, params);
  params.indices = table.Add(sparsity.indices);
  params.width = static_cast<int32_t>(sparsity.width);
  if (sparsity.has_indices() && problem.is_backward()) AddPickers(problem, sparsity, table, params);
  return params;
}

}  // namespace ringfold::cuda

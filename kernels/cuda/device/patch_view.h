// Where a patch's rows are, and the rules for its pairs. Every attention kernel goes through it.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_PATCH_VIEW_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_PATCH_VIEW_H_

#include "kernels/cuda/device/masks.h"

namespace ringfold::cuda {

// It reads the patch again each time, so that it holds few registers during a main loop.
class PatchView {
 public:
  RINGFOLD_DEVICE PatchView(const AttendParams& params, int64_t tile) : params_(params) {
    Find(tile);
  }

  // Moves to the last patch of the tile's chain.
  RINGFOLD_DEVICE void Find(int64_t tile) {
    address_ =
        params_.tiles_per_patch > 0
            ? params_.patches + static_cast<int>(tile) / params_.tiles_per_patch * sizeof(Patch)
            : FindRecord<Patch>(params_.patches, params_.patch_count, tile);
  }

  RINGFOLD_DEVICE Patch get() const { return Load<Patch>(address_); }

  // Moves to the chain's previous patch, if there is one.
  RINGFOLD_DEVICE bool Retreat() {
    if (!get().continues_chain) return false;
    address_ -= sizeof(Patch);
    return true;
  }

  RINGFOLD_DEVICE int KvHeadOf(int head) const {
    return (head + params_.group_offset) / params_.group;
  }
  RINGFOLD_DEVICE int FirstHeadOf(int kv_head) const {
    return Max(0, Min(params_.heads, kv_head * params_.group - params_.group_offset));
  }

  // Whether another kernel does this patch.
  RINGFOLD_DEVICE bool IsDone() const {
    return params_.guards != 0 && Load<int32_t>(params_.guards + get().guard) != 0;
  }

// NOLINTBEGIN(bugprone-macro-parentheses): `operand` is a member's name.
#define RINGFOLD_ROW_OF(Name, operand)                                     \
  RINGFOLD_DEVICE Address Name(int token, int head) const {                \
    const Strides& strides = params_.strides.operand;                      \
    return get().at.operand + token * strides.token + head * strides.head; \
  }
  // NOLINTEND(bugprone-macro-parentheses)
  RINGFOLD_ROW_OF(Query, q)
  RINGFOLD_ROW_OF(Key, k)
  RINGFOLD_ROW_OF(Value, v)
  RINGFOLD_ROW_OF(MaskRow, mask)
  RINGFOLD_ROW_OF(Biases, biases)
  RINGFOLD_ROW_OF(Dout, dout)
  RINGFOLD_ROW_OF(GivenLse, lse)
  RINGFOLD_ROW_OF(Sums, sums)
  RINGFOLD_ROW_OF(Stats, stats)
  RINGFOLD_ROW_OF(KeyGradient, dk)
  RINGFOLD_ROW_OF(ValueGradient, dv)
#undef RINGFOLD_ROW_OF

  RINGFOLD_DEVICE bool IsPadding(int key) const {
    return params_.key_mask != 0 && IsMaskedKey(params_.key_mask, get().first_key + key);
  }

  RINGFOLD_DEVICE bool IsOffTree(int query, int key) const {
    if (params_.tree_mask == 0 || key < get().first_appended) return false;
    const int64_t row = (get().first_query + query) * params_.tree_width;
    return Load<uint8_t>(params_.tree_mask + row + (key - get().first_appended)) == 0;
  }

  // How much of some pairs the block mask leaves, if there is one.
  RINGFOLD_DEVICE Coverage Covered(Extent heads, Extent queries, Extent keys) const {
    if (params_.sparse.seen == 0) return {};
    const Patch patch = get();
    return CoverageOf(params_.sparse, patch.sequence,
                      {params_.first_head + heads.first, heads.count},
                      {patch.query_in_sequence + queries.first, queries.count},
                      {patch.key_in_sequence + keys.first, keys.count});
  }
  // The first query, or key, of the next block.
  RINGFOLD_DEVICE int EndOfBlock(int token, bool is_key) const {
    const int size = is_key ? params_.sparse.block_keys : params_.sparse.block_queries;
    const int origin = is_key ? get().key_in_sequence : get().query_in_sequence;
    return (BlockOf(origin + token, size) + 1) * size - origin;
  }

  RINGFOLD_DEVICE Picks KeysOf(int query) const {
    const SparseParams& sparse = params_.sparse;
    return {sparse.indices + 4 * (get().first_query + query) * sparse.width, sparse.width,
            get().key_in_sequence};
  }
  RINGFOLD_DEVICE Picks QueriesOf(int key) const {
    const Address starts = params_.sparse.picker_starts + 8 * (get().first_key + key);
    const auto first = Load<int64_t>(starts);
    return {params_.sparse.pickers + 4 * first, static_cast<int>(Load<int64_t>(starts + 8) - first),
            static_cast<int>(get().first_query)};
  }

  // From a dot product to a score, in two steps. The second gives -inf if a mask hides the key.
  RINGFOLD_DEVICE float Capped(float dot) const {
    const float score = dot * params_.scale;
    return params_.softcap > 0 ? params_.softcap * tanhf(score / params_.softcap) : score;
  }
  RINGFOLD_DEVICE float Masked(float score, int query, int head, int key) const {
    if (IsPadding(key)) return kNegativeInfinity;
    if (params_.sparse.seen != 0 &&
        IsOffBlocks(params_.sparse, get().sequence, params_.first_head + head,
                    get().query_in_sequence + query, get().key_in_sequence + key))
      return kNegativeInfinity;
    if (params_.slopes != 0) {
      const auto slope = Load<float>(params_.slopes + (get().slope_offset + head) * sizeof(float));
      score -= slope * fabsf(static_cast<float>(key - query - get().shift));
    }
    if (!params_.has_mask) return score;
    const Element type = params_.mask_dtype;
    const Address element = MaskRow(query, head) + key * params_.mask_key_stride;
    if (type == Element::kBool) return Load<uint8_t>(element) != 0 ? score : kNegativeInfinity;
    const float bias = LoadBias(type, element);
    const auto row = Load<RowBias>(Biases(query, head));
    if (bias <= row.Floor(type == Element::kFloat16)) return kNegativeInfinity;
    return (score + (bias - row.early())) - row.late();
  }

  // Whether a pair gets past the dense mask, which the patch must have.
  RINGFOLD_DEVICE bool IsShown(int query, int head, int key) const {
    const Element type = params_.mask_dtype;
    const Address element = MaskRow(query, head) + key * params_.mask_key_stride;
    if (type == Element::kBool) return Load<uint8_t>(element) != 0;
    return !(LoadBias(type, element) <=
             Load<RowBias>(Biases(query, head)).Floor(type == Element::kFloat16));
  }

  // A given lse, in the terms of those scores.
  RINGFOLD_DEVICE float RelativeLse(float lse, int query, int head) const {
    if (!params_.has_mask || params_.mask_dtype == Element::kBool) return lse * params_.lse_unit;
    return Load<RowBias>(Biases(query, head)).Relative(lse, params_.lse_unit);
  }

  RINGFOLD_DEVICE bool Drops(int query, int head, int key) const {
    const Patch patch = get();
    const Dropout& dropout = params_.dropout;
    return !dropout.Keeps(
        dropout.RowKey(patch.sequence, params_.first_head + head, patch.first_query + query),
        patch.first_key + key);
  }

 private:
  const AttendParams& params_;
  Address address_ = 0;
};

// The band as a tile sees it. The tile's tokens count from its first, and the columns from the
// patch's.
struct TileBand {
  TileBand() = default;
  // In the patch, a pair is visible if low <= column - token <= high.
  RINGFOLD_DEVICE TileBand(int first_token, int token_count, int columns, int low, int high)
      : tokens(token_count),
        lowest(low + first_token),
        highest(high + first_token),
        begin(Max(0, lowest)),
        end(Min(columns, tokens + highest)) {}

  RINGFOLD_DEVICE bool empty() const { return begin >= end; }
  RINGFOLD_DEVICE bool Allows(int token, int column) const {
    return lowest <= column - token && column - token <= highest;
  }
  RINGFOLD_DEVICE bool Holds(int token, int column) const {
    return token < tokens && column < end && Allows(token, column);
  }
  // Whether it holds all of `count` columns for all the tokens.
  RINGFOLD_DEVICE bool Covers(int column, int count) const {
    return column + count <= end && column - (tokens - 1) >= lowest &&
           column + count - 1 <= highest;
  }

  int tokens = 0;
  int lowest = 0, highest = 0;
  int begin = 0, end = 0;  // The columns that some token sees. The others are skipped.
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_PATCH_VIEW_H_

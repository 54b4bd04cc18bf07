// One block's work in a forward kernel.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_QUERY_TILE_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_QUERY_TILE_H_

#include "kernels/cuda/device/patch_view.h"

namespace ringfold::cuda {

// A tile of a chain's queries, for some heads of one KV head. Row r is head r % fold of the tile's
// query r / fold. With kIsPlain, nothing is folded and a chain is one patch.
template <bool kIsPlain>
class QueryTile {
 public:
  RINGFOLD_DEVICE QueryTile(const AttendParams& params, int rows)
      : params_(params),
        patch_(params, Index(params)),
        head_(BlockIndex() % params.blocks_per_tile) {
    if (fold() > 1) {
      const int folds = params.blocks_per_tile / params.kv_heads, kv_head = head_ / folds;
      head_ = patch_.FirstHeadOf(kv_head) + head_ % folds * fold();
      heads_ = patch_.FirstHeadOf(kv_head + 1) - head_;
    }
    const Patch patch = patch_.get();
    const int height = rows / fold();
    first_query_ = static_cast<int>(Index(params) - patch.first_tile) * height;
    Enter(Min(height, patch.query_count - first_query_));
  }

  // These move to the first and the next patch in which the tile sees keys, if there is one.
  RINGFOLD_DEVICE bool First() {
    return heads_ > 0 && !patch_.IsDone() && (!band_.empty() || Next());
  }
  RINGFOLD_DEVICE bool Next() {
    while (!kIsPlain && patch_.Retreat()) {
      Enter(band_.tokens);
      if (!band_.empty()) return true;
    }
    return false;
  }

  // Goes back to where the constructor left it.
  RINGFOLD_DEVICE void Restart() {
    if (kIsPlain) return;
    patch_.Find(Index(params_));
    Enter(band_.tokens);
  }

  RINGFOLD_DEVICE const TileBand& band() const { return band_; }
  RINGFOLD_DEVICE bool Has(int row) const {
    return row / fold() < band_.tokens && row % fold() < heads_;
  }

  RINGFOLD_DEVICE Address Query(int row) const { return patch_.Query(QueryOf(row), HeadOf(row)); }
  RINGFOLD_DEVICE Address Out(int row) const { return patch_.Sums(QueryOf(row), HeadOf(row)); }
  RINGFOLD_DEVICE Address Lse(int row) const { return patch_.Stats(QueryOf(row), HeadOf(row)); }
  RINGFOLD_DEVICE Address Keys() const { return patch_.Key(0, patch_.KvHeadOf(head_)); }
  RINGFOLD_DEVICE Address Values() const { return patch_.Value(0, patch_.KvHeadOf(head_)); }

  // Gives the address of each key, or of each value, wherever it lies.
  RINGFOLD_DEVICE auto Finder(bool is_value) const {
    const Vectors all{is_value ? Values() : Keys(),
                      is_value ? params_.value_page_stride : params_.key_page_stride,
                      is_value ? params_.strides.v.token : params_.strides.k.token};
    return [&params = params_, all, sequence = patch_.get().sequence](int key) -> Address {
      if (!params.is_paged) return all.data + key * all.token;
      return params.paging.Find(all, params.paging.PageOf<DeviceReader>(sequence, key), key, 0);
    };
  }
  RINGFOLD_DEVICE int ToScale(bool is_value) const {
    return params_.format.ToScale(patch_.KvHeadOf(head_), is_value);
  }

  // Whether the band leaves all of `count` keys to all the queries.
  RINGFOLD_DEVICE bool Covers(int key, int count) const {
    if (kIsPlain || params_.paging.world == 1) return band_.Covers(key, count);
    return key + count <= band_.end && band_.Allows(band_.tokens - 1, PositionOf(key)) &&
           band_.Allows(0, PositionOf(key + count - 1));
  }

  // Padding is never loaded, so whatever it holds cannot reach a result.
  RINGFOLD_DEVICE bool IsPresent(int key) const {
    return key < band_.end && (kIsPlain || !patch_.IsPadding(key));
  }

  // From a dot product to a score, with every rule. A hidden key gets -inf.
  RINGFOLD_DEVICE float Score(float dot, int row, int key) const {
    if (!Has(row) || key >= band_.end) return kNegativeInfinity;
    const int position = PositionOf(key);
    if (!band_.Allows(row / fold(), position) || patch_.IsOffTree(QueryOf(row), position))
      return kNegativeInfinity;
    return patch_.Masked(patch_.Capped(dot), QueryOf(row), HeadOf(row), position);
  }
  RINGFOLD_DEVICE bool Drops(int row, int key) const {
    return patch_.Drops(QueryOf(row), HeadOf(row), key);
  }

 private:
  // Later tiles have more causal work, so they start first.
  static RINGFOLD_DEVICE int64_t Index(const AttendParams& params) {
    return params.tiles - 1 - BlockIndex() / params.blocks_per_tile;
  }

  RINGFOLD_DEVICE int fold() const { return kIsPlain ? 1 : params_.fold; }
  RINGFOLD_DEVICE int QueryOf(int row) const { return first_query_ + row / fold(); }
  RINGFOLD_DEVICE int PositionOf(int key) const { return params_.paging.PositionOf(key); }
  RINGFOLD_DEVICE int HeadOf(int row) const { return head_ + row % fold(); }

  RINGFOLD_DEVICE void Enter(int queries) {
    const Patch patch = patch_.get();
    band_ = {first_query_, queries, patch.key_count, patch.lowest, patch.highest};
    if (kIsPlain || !params_.is_paged) return;
    // The patch's tiles are as many as the sequence with the most queries needs.
    band_.begin = Max(patch.key_begin, params_.paging.SlotsBefore(band_.lowest));
    band_.end = queries <= 0
                    ? 0
                    : Min(patch.key_count, params_.paging.SlotsBefore(queries + band_.highest));
  }

  const AttendParams& params_;
  PatchView patch_;
  int head_;
  int heads_ = 1;  // That read the KV head, from head_ on.
  int first_query_;
  TileBand band_;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_QUERY_TILE_H_

// One block's work in a forward kernel.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_QUERY_TILE_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_QUERY_TILE_H_

#include "kernels/cuda/device/patch_view.h"

namespace ringfold::cuda {

// Gives the address of each of a patch's keys, or of its value, wherever it lies.
struct KeyFinder {
  const AttendParams& params;
  Address keys, values;
  int64_t sequence;
  Picks picks;

  RINGFOLD_DEVICE Address Find(int key, bool is_value) const {
    if (params.sparse.indices != 0) key = params.paging.SlotsBefore(picks.At(key));
    const Vectors all{is_value ? values : keys,
                      is_value ? params.value_page_stride : params.key_page_stride,
                      is_value ? params.strides.v.token : params.strides.k.token};
    if (!params.is_paged) return all.data + key * all.token;
    return params.paging.Find(all, params.paging.PageOf<DeviceReader>(sequence, key), key, 0);
  }
};

// A tile of a chain's queries, for some heads of one KV head. Row r is head r % fold of the tile's
// query r / fold. With kIsPlain, nothing is folded and a chain is one patch.
//
// With key_indices a tile is one query, and a *key* is then an index into that one's list.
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
    const int height = has_picks() ? 1 : rows / fold();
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
  RINGFOLD_DEVICE KeyFinder Finder() const {
    return {params_, Keys(), Values(), patch_.get().sequence, patch_.KeysOf(first_query_)};
  }
  RINGFOLD_DEVICE int ToScale(bool is_value) const {
    return params_.format.ToScale(patch_.KvHeadOf(head_), is_value);
  }

  RINGFOLD_DEVICE bool has_picks() const { return !kIsPlain && params_.sparse.indices != 0; }

  // From `key` on, the start of the next `count` keys of which the block mask leaves some.
  RINGFOLD_DEVICE int NextSeen(int key, int count) const {
    const bool has_blocks = !kIsPlain && params_.sparse.seen != 0 && !has_picks();
    while (has_blocks && key < band_.end && !Covered(key, Min(count, band_.end - key)).any)
      key = patch_.EndOfBlock(key + count - 1, /*is_key=*/true);
    return key;
  }
  // The same for the dense mask too. All the block's threads must call it.
  RINGFOLD_DEVICE int NextShown(int key, int count) const {
    for (key = NextSeen(key, count); !kIsPlain && params_.has_mask && key < band_.end;
         key = NextSeen(key + count, count)) {
      bool shows = false;
      RINGFOLD_UNROLL_BY(1)
      for (int i = ThreadIndex(); !shows && i < band_.tokens * fold() * count; i += kThreads) {
        const int row = i / count, column = key + i % count;
        shows = Has(row) && column < band_.end &&
                patch_.IsShown(QueryOf(row), HeadOf(row), PositionOf(column));
      }
      if (AnyInBlock(shows)) break;
    }
    return key;
  }

  // Whether the band and the block mask leave all of `count` keys to all the queries.
  RINGFOLD_DEVICE bool Covers(int key, int count) const {
    if (kIsPlain) return band_.Covers(key, count);
    if (has_picks())
      return key + count <= band_.end && params_.paging.world == 1 && params_.sparse.seen == 0;
    if (params_.paging.world == 1) return band_.Covers(key, count) && Covered(key, count).all;
    return key + count <= band_.end && band_.Allows(band_.tokens - 1, PositionOf(key)) &&
           band_.Allows(0, PositionOf(key + count - 1));
  }

  // Whether some query may not see one of those. Keys past the band's end do not count, since they
  // are not loaded.
  RINGFOLD_DEVICE bool Hides(int key, int count) const {
    return (!kIsPlain && (params_.has_mask || params_.tree_mask != 0)) ||
           !Covers(key, Min(count, band_.end - key));
  }

  // Padding is never loaded, so whatever it holds cannot reach a result.
  RINGFOLD_DEVICE bool IsPresent(int key) const {
    return key < band_.end && (kIsPlain || (IsHere(key) && (params_.key_mask == 0 ||
                                                            !patch_.IsPadding(PositionOf(key)))));
  }

  // From a dot product to a score, with every rule. A hidden key gets -inf.
  RINGFOLD_DEVICE float Score(float dot, int row, int key) const {
    if (!Has(row) || key >= band_.end || !IsHere(key)) return kNegativeInfinity;
    const int position = PositionOf(key);
    if (!band_.Allows(row / fold(), position) || patch_.IsOffTree(QueryOf(row), position))
      return kNegativeInfinity;
    return patch_.Masked(patch_.Capped(dot), QueryOf(row), HeadOf(row), position);
  }
  RINGFOLD_DEVICE bool Drops(int row, int key) const {
    return key < band_.end && patch_.Drops(QueryOf(row), HeadOf(row), PositionOf(key));
  }

 private:
  // Later tiles have more causal work, so they start first.
  static RINGFOLD_DEVICE int64_t Index(const AttendParams& params) {
    return params.tiles - 1 - BlockIndex() / params.blocks_per_tile;
  }

  RINGFOLD_DEVICE int fold() const { return kIsPlain ? 1 : params_.fold; }
  RINGFOLD_DEVICE int QueryOf(int row) const { return first_query_ + row / fold(); }
  RINGFOLD_DEVICE int PositionOf(int key) const {
    return has_picks() ? patch_.KeysOf(first_query_).At(key) : params_.paging.PositionOf(key);
  }
  RINGFOLD_DEVICE Coverage Covered(int key, int count) const {
    return patch_.Covered({head_, Min(heads_, fold())}, {first_query_, band_.tokens}, {key, count});
  }
  // On a paged cache, a picked key may be another rank's. Nothing has checked the list there.
  RINGFOLD_DEVICE bool IsHere(int key) const {
    if (!has_picks() || !params_.is_paged) return true;
    const int position = PositionOf(key), slot = params_.paging.SlotsBefore(position);
    return position >= 0 && params_.paging.Holds(position) && slot >= patch_.get().key_begin &&
           slot < patch_.get().key_count;
  }
  RINGFOLD_DEVICE int HeadOf(int row) const { return head_ + row % fold(); }

  RINGFOLD_DEVICE void Enter(int queries) {
    const Patch patch = patch_.get();
    band_ = {first_query_, queries, patch.key_count, patch.lowest, patch.highest};
    if (kIsPlain) return;
    const Paging& paging = params_.paging;
    if (params_.is_paged) {
      // The patch's tiles are as many as the sequence with the most queries needs.
      band_.begin = Max(patch.key_begin, paging.SlotsBefore(band_.lowest));
      band_.end =
          queries <= 0 ? 0 : Min(patch.key_count, paging.SlotsBefore(queries + band_.highest));
    }
    if (band_.empty() || heads_ <= 0) return;
    if (has_picks()) {
      const Picks picks = patch_.KeysOf(first_query_);
      band_.begin = picks.Find(paging.PositionOf(band_.begin));
      band_.end = picks.Find(paging.PositionOf(band_.end - 1) + 1);
    }
    band_.begin = NextShown(band_.begin, kKeyMultiple);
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

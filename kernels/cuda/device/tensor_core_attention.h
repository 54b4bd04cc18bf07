// Flash attention on tensor cores, for 16-bit inputs whose head sizes are multiples of 8.
//
// A block takes a tile of query rows, and each of its four warps 16 or 32 of them. Q stays in
// shared memory. K and V pass through one buffer each: while the warps multiply by K, that tile's V
// is on its way, and while they multiply by V, the next K is.
//
// Decoding has too few rows to share out, so there all the warps take the same 16, and each a
// quarter of the keys. With wide heads they take the same keys too, and each a quarter of the head.
//
// A hidden key has a weight of 0, which must not meet a NaN. So where some rows cannot see some
// keys, values that are not finite are zeroed, and a second pass gives them to the rows that see
// them.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_ATTENTION_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_ATTENTION_H_

#include <type_traits>

#include "kernels/cuda/device/query_tile.h"
#include "kernels/cuda/device/wide_tiles.h"

namespace ringfold::cuda {

// Role::kPlain has only the band, which leaves more registers for the products.
template <Element kType, int kDim, Role kRole>
class TensorCoreAttention {
  using Shape = TensorCoreShape<kDim, kRole>;
  static constexpr bool kIsPlain = kRole == Role::kPlain, kDecodes = kRole == Role::kDecode;
  static constexpr int kRowTiles = Shape::kRowTiles, kKeys = Shape::kColumns;
  static constexpr bool kIsWide = kRole == Role::kWide;
  using Tile = std::conditional_t<kIsWide, WideTiles<kType, kKeys>, Tiles<kType, kDim>>;
  static constexpr int kQueryBuffer = 0;
  static constexpr int kKeyBuffer = Shape::kRows * Tile::kRowBytes;
  static constexpr int kValueBuffer = kKeyBuffer + kKeys * Tile::kRowBytes;
  static constexpr int kDotBuffer = kValueBuffer + kKeys * Tile::kRowBytes;  // With wide heads.
  static_assert(kIsWide || kDotBuffer == Shape::kSharedBytes);

 public:
  RINGFOLD_DEVICE explicit TensorCoreAttention(const AttendParams& params)
      : params_(params), tile_(params, Shape::kRows) {
    RINGFOLD_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) top_[r] = kNegativeInfinity;
  }

  RINGFOLD_DEVICE void Run() {
    if (!tile_.First()) return;
    Tile::template FetchScattered<Shape::kRows>(
        kQueryBuffer, [&](int row) { return tile_.Query(row); }, params_.head_dim,
        [&](int row) { return tile_.Has(row); });
    do {
      AttendToPatch();
    } while (tile_.Next());

    InTurns([&] { FoldIntoState(); });
    if (!AnyInBlock(has_cleared_)) return;
    RINGFOLD_UNROLL_BY(1)
    for (int sign = 0; sign < 2; ++sign) RestoreNonFinite(/*negative=*/sign == 1);
  }

 private:
  using Scores = Fragments<kRowTiles, Shape::kWarpColumns / 8>;

  static RINGFOLD_DEVICE int WarpRow() { return Shape::kSharesRows ? 0 : Warp() * kRowTiles * 16; }
  static RINGFOLD_DEVICE int WarpKey() { return kDecodes ? Warp() * Shape::kWarpColumns : 0; }
  // This thread holds parts of 2 * kRowTiles rows.
  static RINGFOLD_DEVICE int RowOf(int r) { return WarpRow() + FragmentRow(r); }

  // When decoding, the warps write to the same rows, one after another.
  template <typename Write>
  static RINGFOLD_DEVICE void InTurns(Write write) {
    if constexpr (kDecodes) {
      RINGFOLD_UNROLL_BY(1)
      for (int turn = 0; turn < kWarps; ++turn) {
        if (turn == Warp()) write();
        SyncBlock();
      }
    } else {
      write();
    }
  }

  RINGFOLD_DEVICE void AttendToPatch() {
    const TileBand& band = tile_.band();
    Address keys = tile_.Keys() + band.begin * params_.strides.k.token,
            values = tile_.Values() + band.begin * params_.strides.v.token;
    FetchKeys(keys, band.begin);
    for (int key = band.begin; key < band.end; key += kKeys) {
      WaitForCopies();
      Widen</*kIsValue=*/false>();
      SyncBlock();  // K is here, and every warp is done with the last V.
      FetchValues(values, key);
      keys += kKeys * params_.strides.k.token;
      values += kKeys * params_.strides.v.token;
      Scores scores = {};
      if constexpr (kIsWide) {
        Tile::ScatterDots(kQueryBuffer, kKeyBuffer, params_.head_dim, kDotBuffer);
      } else {
        Tile::MultiplyRows(kQueryBuffer, WarpRow(), kKeyBuffer + WarpKey() * Tile::kRowBytes,
                           scores);
      }

      WaitForCopies();
      Widen</*kIsValue=*/true>();
      if (HidesKeys(key)) has_cleared_ |= ClearValues();
      SyncBlock();  // V is here, and every warp is done with K.
      if (key + kKeys < band.end) FetchKeys(keys, key + kKeys);
      if constexpr (kIsWide) Tile::GatherDots(kDotBuffer, scores);
      Mask(scores, key + WarpKey());
      Softmax(scores);
      if (!kIsPlain && params_.dropout.is_on()) Drop(scores, key + WarpKey());
      AddValues(scores);
    }
  }

  RINGFOLD_DEVICE bool HidesKeys(int key) const {
    return (!kIsPlain && (params_.has_mask || params_.tree_mask != 0)) || !tile_.Covers(key, kKeys);
  }

  // These take the address of `key`, which counts only if the keys are evenly spaced.
  RINGFOLD_DEVICE void FetchKeys(Address keys, int key) const { Fetch<false>(keys, key); }
  RINGFOLD_DEVICE void FetchValues(Address values, int key) const { Fetch<true>(values, key); }

  template <bool kIsValue>
  RINGFOLD_DEVICE void Fetch(Address first, int key) const {
    const int buffer = kIsValue ? kValueBuffer : kKeyBuffer,
              size = kIsValue ? params_.value_dim : params_.head_dim;
    const auto is_present = [&](int row) { return tile_.IsPresent(key + row); };
    if (kIsPlain || !(params_.is_paged || params_.format.is_float8)) {
      const int64_t stride = kIsValue ? params_.strides.v.token : params_.strides.k.token;
      return Tile::template Fetch<kKeys>(buffer, first, stride, size, is_present);
    }
    const auto find = tile_.Finder(kIsValue);
    Tile::template FetchStored<kKeys>(
        buffer, [&](int row) { return find(key + row); }, size, tile_.ToScale(kIsValue),
        is_present);
  }

  // Turns what this thread has fetched into 16 bits.
  template <bool kIsValue>
  RINGFOLD_DEVICE void Widen() const {
    if (kIsPlain || !params_.format.is_float8) return;
    Tile::template WidenCodes<kKeys>(kIsValue ? kValueBuffer : kKeyBuffer,
                                     kIsValue ? params_.value_dim : params_.head_dim,
                                     tile_.ToScale(kIsValue));
  }

  RINGFOLD_DEVICE bool ClearValues() const {
    if constexpr (kIsWide) {
      return Tile::template ClearNonFinite<kKeys>(kValueBuffer, params_.value_dim);
    } else {
      return Tile::template ClearNonFinite<kKeys>(kValueBuffer);
    }
  }

  RINGFOLD_DEVICE void AddValues(const Scores& weights) {
    if constexpr (kIsWide) {
      Tile::AddWeightedRows(weights, kValueBuffer, params_.value_dim, out_);
    } else {
      Tile::AddWeightedRows(weights, kValueBuffer + WarpKey() * Tile::kRowBytes, out_);
    }
  }

  // Adds an infinity to each element of the state that sees one of that sign, or a NaN. Both signs
  // together make a NaN. The tensor cores do the counting, so bad values cost no more than good
  // ones.
  RINGFOLD_DEVICE void RestoreNonFinite(bool negative) {
    ForEachElement(out_, [](float& sum, int, int) { sum = 0; });
    tile_.Restart();
    do {
      const TileBand& band = tile_.band();
      for (int key = band.begin; key < band.end; key += kKeys) {
        if (!HidesKeys(key)) continue;
        FetchValues(tile_.Values() + key * params_.strides.v.token, key);
        Scores seen = {};
        Mask(seen, key + WarpKey());
        ForEachElement(seen, [](float& s, int, int) { s = s == kNegativeInfinity ? 0 : 1; });
        WaitForCopies();
        Widen</*kIsValue=*/true>();
        Tile::template MarkNonFinite<kKeys>(kValueBuffer, negative);
        SyncBlock();  // The marks are here.
        AddValues(seen);
        SyncBlock();  // Every warp is done with them.
      }
    } while (tile_.Next());
    InTurns([&] {
      ForEachElement(out_, [&](float& count, int r, int offset) {
        const int column = FragmentColumn(Tile::SumColumn(offset / 8) + offset % 8);
        if (count > 0 && tile_.Has(RowOf(r)))
          AddTo<1>(tile_.Out(RowOf(r)) + column * sizeof(float),
                   {{negative ? -INFINITY : INFINITY}});
      });
    });
  }

  // Turns dot products into scores in base 2.
  RINGFOLD_DEVICE void Mask(Scores& scores, int key) const {
    const TileBand& band = tile_.band();
    const bool is_covered = tile_.Covers(key, Shape::kWarpColumns);
    if (!kIsPlain && (params_.has_extras || !is_covered)) {
      return ForEachElement(scores, [&](float& s, int r, int offset) {
        s = RoundedProduct(kLog2E, tile_.Score(s, RowOf(r), key + FragmentColumn(offset)));
      });
    }
    const float scale = kLog2E * params_.scale;
    ForEachElement(scores, [&](float& s, int, int) { s = RoundedProduct(s, scale); });
    if (is_covered) return;
    // Three limits for the thread, from which those of each score differ by a constant.
    const int column = key + FragmentColumn(0), query = RowOf(0);
    const int end = band.end - column, lowest = band.lowest + query - column,
              highest = band.highest + query - column;
    ForEachElement(scores, [&](float& s, int r, int offset) {
      s = offset < end && lowest <= offset - 8 * r && offset - 8 * r <= highest ? s
                                                                                : kNegativeInfinity;
    });
  }

  // Turns scores into weights, and shrinks what came before to match.
  RINGFOLD_DEVICE void Softmax(Scores& scores) {
    float top[2 * kRowTiles];
    RINGFOLD_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) top[r] = top_[r];
    ForEachElement(scores, [&](float& s, int r, int) { top[r] = fmaxf(top[r], s); });
    RINGFOLD_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) {
      top[r] = RowMax(top[r]);
      const float decay = FastExp2(top_[r] - SafeTop(top[r]));
      top_[r] = top[r];
      top[r] = SafeTop(top[r]);
      sum_[r] *= decay;
      RINGFOLD_UNROLL
      for (int n = 0; n < Tile::kSumTiles; ++n) {
        out_[r / 2][n][r % 2 * 2] *= decay;
        out_[r / 2][n][r % 2 * 2 + 1] *= decay;
      }
    }
    ForEachElement(scores, [&](float& s, int r, int) { sum_[r] += s = FastExp2(s - top[r]); });
  }

  // The boost waits for the epilogue, where it cannot overflow float16.
  RINGFOLD_DEVICE void Drop(Scores& weights, int key) const {
    ForEachElement(weights, [&](float& weight, int r, int offset) {
      if (tile_.Drops(RowOf(r), key + FragmentColumn(offset))) weight = 0;
    });
  }

  // The epilogue is the merge: the block's result goes straight from registers into (out, lse).
  RINGFOLD_DEVICE void FoldIntoState() {
    RINGFOLD_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) {
      float sum = sum_[r] + ShuffleXor(sum_[r], 1);
      sum += ShuffleXor(sum, 2);
      const bool sees_keys = tile_.Has(RowOf(r)) && sum != 0;
      const Address lse = tile_.Lse(RowOf(r));
      const float old_lse = sees_keys ? Load<float>(lse) : 0;
      if constexpr (kIsWide) SyncBlock();  // Every warp has read it.
      if constexpr (!kIsWide) SyncWarp();  // All four lanes of the row have.
      if (!sees_keys) continue;
      const Fold fold(old_lse, top_[r] / kLog2E, sum, kIsPlain ? 1 : params_.dropout.boost);
      if (Lane() % 4 == 0 && (!kIsWide || Warp() == 0)) Store(lse, fold.lse);
      const Address out = tile_.Out(RowOf(r)) + FragmentColumn(0) * sizeof(float);
      RINGFOLD_UNROLL
      for (int n = 0; n < Tile::kSumTiles; ++n) {
        if (Tile::SumColumn(n) >= params_.value_dim) continue;
        fold.Apply<2>(out + Tile::SumColumn(n) * sizeof(float),
                      {{out_[r / 2][n][r % 2 * 2], out_[r / 2][n][r % 2 * 2 + 1]}});
      }
    }
  }

  const AttendParams& params_;
  QueryTile<kIsPlain> tile_;
  bool has_cleared_ = false;
  Fragments<kRowTiles, Tile::kSumTiles> out_ = {};
  float top_[2 * kRowTiles];       // In base 2.
  float sum_[2 * kRowTiles] = {};  // Of this thread's columns only.
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_ATTENTION_H_

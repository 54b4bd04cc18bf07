// Flash attention on tensor cores, for 16-bit inputs whose head sizes are multiples of 8.
//
// A block takes a tile of query rows, and each of its four warps 16 or 32 of them. Q stays in
// shared memory. K and V pass through one buffer each: while the warps multiply by K, that tile's V
// is on its way, and while they multiply by V, the next K is.
//
// A hidden key has a weight of 0, which must not meet a NaN. So where some rows cannot see some
// keys, values that are not finite are zeroed, and a second pass gives them to the rows that see
// them.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_ATTENTION_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_ATTENTION_H_

#include "kernels/cuda/device/running_softmax.h"

namespace ringfold::cuda {

// Role::kPlain has only the band, which leaves more registers for the products.
template <Element kType, int kDim, Role kRole>
class TensorCoreAttention {
  using Shape = TensorCoreShape<kDim, kRole>;
  static constexpr bool kIsPlain = kRole == Role::kPlain;
  static constexpr int kRowTiles = Shape::kRowTiles, kKeys = Shape::kColumns;
  using Tile = Tiles<kType, kDim>;
  static constexpr int kQueryBuffer = 0;
  static constexpr int kKeyBuffer = Shape::kRows * Tile::kRowBytes;
  static constexpr int kValueBuffer = kKeyBuffer + kKeys * Tile::kRowBytes;
  static_assert(kValueBuffer + kKeys * Tile::kRowBytes == Shape::kSharedBytes);

 public:
  RINGFOLD_DEVICE explicit TensorCoreAttention(const AttendParams& params)
      : params_(params), tile_(params, Shape::kRows) {}

  RINGFOLD_DEVICE void Run() {
    if (!tile_.First()) return;
    Tile::template FetchScattered<Shape::kRows>(
        kQueryBuffer, [&](int row) { return tile_.Query(row); }, params_.head_dim,
        [&](int row) { return tile_.Has(row); });
    do {
      AttendToPatch();
    } while (tile_.Next());

    FoldIntoState();
    if (!AnyInBlock(has_cleared_)) return;
    RINGFOLD_UNROLL_BY(1)
    for (int sign = 0; sign < 2; ++sign) RestoreNonFinite(/*negative=*/sign == 1);
  }

 private:
  using Scores = Fragments<kRowTiles, kKeys / 8>;

  static RINGFOLD_DEVICE int WarpRow() { return Warp() * kRowTiles * 16; }
  // This thread holds parts of 2 * kRowTiles rows.
  static RINGFOLD_DEVICE int RowOf(int r) { return WarpRow() + FragmentRow(r); }

  RINGFOLD_DEVICE void AttendToPatch() {
    const TileBand& band = tile_.band();
    Address keys = tile_.Keys() + band.begin * params_.strides.k.token,
            values = tile_.Values() + band.begin * params_.strides.v.token;
    FetchKeys(keys, band.begin);
    for (int key = band.begin, next = 0; key < band.end; key = next) {
      WaitForCopies();
      Widen</*kIsValue=*/false>();
      SyncBlock();  // K is here, and every warp is done with the last V.
      FetchValues(values, key);
      keys += kKeys * params_.strides.k.token;
      values += kKeys * params_.strides.v.token;
      Scores scores = {};
      Tile::MultiplyRows(kQueryBuffer, WarpRow(), kKeyBuffer, scores);

      WaitForCopies();
      Widen</*kIsValue=*/true>();
      if (tile_.Hides(key, kKeys))
        has_cleared_ |= Tile::template ClearNonFinite<kKeys>(kValueBuffer);
      SyncBlock();  // V is here, and every warp is done with K.
      next = tile_.NextShown(key + kKeys, kKeys);
      if (next < band.end) FetchKeys(keys, next);
      Mask(scores, key);
      rows_.Weigh(scores);
      if (!kIsPlain && params_.dropout.is_on()) Drop(tile_, WarpRow(), key, scores);
      Tile::AddWeightedRows(scores, kValueBuffer, rows_.out);
      if (kDim > 128)
        next = tile_.NextShown(key + kKeys, kKeys);  // There is no register to keep it in.
    }
  }

  // These take the address of `key`. Only the plain kernel has the registers to keep track of that.
  RINGFOLD_DEVICE void FetchKeys(Address keys, int key) const { Fetch<false>(keys, key); }
  RINGFOLD_DEVICE void FetchValues(Address values, int key) const { Fetch<true>(values, key); }

  template <bool kIsValue>
  RINGFOLD_DEVICE void Fetch(Address first, int key) const {
    const int buffer = kIsValue ? kValueBuffer : kKeyBuffer,
              size = kIsValue ? params_.value_dim : params_.head_dim;
    const auto is_present = [&](int row) { return tile_.IsPresent(key + row); };
    if (kIsPlain || !(params_.is_paged || params_.format.is_float8 || tile_.has_picks())) {
      const int64_t stride = kIsValue ? params_.strides.v.token : params_.strides.k.token;
      if (!kIsPlain) first = (kIsValue ? tile_.Values() : tile_.Keys()) + key * stride;
      return Tile::template Fetch<kKeys>(buffer, first, stride, size, is_present);
    }
    const KeyFinder finder = tile_.Finder();
    // An absent row's address is not read, but finding it could read a block table anywhere.
    const auto address_of = [&](int row) {
      return row > 0 || is_present(0) ? finder.Find(key + row, kIsValue) : finder.keys;
    };
    Tile::template FetchStored<kKeys>(buffer, address_of, size, tile_.ToScale(kIsValue),
                                      is_present);
  }

  // Turns what this thread has fetched into 16 bits.
  template <bool kIsValue>
  RINGFOLD_DEVICE void Widen() const {
    if (kIsPlain || !params_.format.is_float8) return;
    Tile::template WidenCodes<kKeys>(kIsValue ? kValueBuffer : kKeyBuffer, tile_.ToScale(kIsValue));
  }

  // Adds an infinity to each element of the state that sees one of that sign, or a NaN. Both signs
  // together make a NaN. The tensor cores do the counting, so bad values cost no more than good
  // ones.
  RINGFOLD_DEVICE void RestoreNonFinite(bool negative) {
    ForEachElement(rows_.out, [](float& sum, int, int) { sum = 0; });
    tile_.Restart();
    do {
      const TileBand& band = tile_.band();
      for (int key = band.begin; key < band.end; key = tile_.NextShown(key + kKeys, kKeys)) {
        if (!tile_.Hides(key, kKeys)) continue;
        FetchValues(tile_.Values() + key * params_.strides.v.token, key);
        Scores seen = {};
        Mask(seen, key);
        ForEachElement(seen, [](float& s, int, int) { s = s == kNegativeInfinity ? 0 : 1; });
        WaitForCopies();
        Widen</*kIsValue=*/true>();
        Tile::template MarkNonFinite<kKeys>(kValueBuffer, negative);
        SyncBlock();  // The marks are here.
        Tile::AddWeightedRows(seen, kValueBuffer, rows_.out);
        SyncBlock();  // Every warp is done with them.
      }
    } while (tile_.Next());
    ForEachElement(rows_.out, [&](float& count, int r, int offset) {
      if (count > 0 && tile_.Has(RowOf(r)))
        AddTo<1>(tile_.Out(RowOf(r)) + FragmentColumn(offset) * sizeof(float),
                 {{negative ? -INFINITY : INFINITY}});
    });
  }

  // Turns dot products into scores in base 2.
  RINGFOLD_DEVICE void Mask(Scores& scores, int key) const {
    const TileBand& band = tile_.band();
    const bool is_covered = tile_.Covers(key, kKeys);
    if (!kIsPlain && (params_.has_extras || !is_covered))
      return ApplyRules(tile_, WarpRow(), key, scores);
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

  // The epilogue is the merge: the block's result goes straight from registers into (out, lse).
  RINGFOLD_DEVICE void FoldIntoState() {
    RINGFOLD_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) {
      const float sum = rows_.RowSum(r);
      const bool sees_keys = tile_.Has(RowOf(r)) && sum != 0;
      const Address lse = tile_.Lse(RowOf(r));
      const float old_lse = sees_keys ? Load<float>(lse) : 0;
      SyncWarp();  // All four lanes of the row have read it.
      if (!sees_keys) continue;
      const Fold fold(old_lse, rows_.top[r] / kLog2E, sum, kIsPlain ? 1 : params_.dropout.boost);
      if (Lane() % 4 == 0) Store(lse, fold.lse);
      const Address out = tile_.Out(RowOf(r)) + FragmentColumn(0) * sizeof(float);
      RINGFOLD_UNROLL
      for (int n = 0; n < Tile::kSumTiles; ++n) {
        const float (&sums)[4] = rows_.out[r / 2][n];
        if (8 * n < params_.value_dim)
          fold.Apply<2>(out + 8 * n * sizeof(float), {{sums[r % 2 * 2], sums[r % 2 * 2 + 1]}});
      }
    }
  }

  const AttendParams& params_;
  QueryTile<kIsPlain> tile_;
  bool has_cleared_ = false;
  RunningSoftmax<kRowTiles, Tile::kSumTiles> rows_;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_ATTENTION_H_

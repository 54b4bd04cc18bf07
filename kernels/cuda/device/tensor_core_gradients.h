// The backward pass on tensor cores, for the inputs that the forward kernel takes.
//
// A block keeps both operands of 64 rows in shared memory, and each warp gathers the gradients of
// 16. The columns pass through two stages, so that the next ones arrive during the products. Where
// dk and dv together would not fit in the registers, two blocks each take half of both.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_GRADIENTS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_GRADIENTS_H_

#include "kernels/cuda/device/gradient_tile.h"
#include "kernels/cuda/device/tensor_core_tiles.h"

namespace ringfold::cuda {

// kWidth elements of the gradients of a warp's rows.
//
// The weights of its terms can have any size, and float16 has little range. So for that type a row
// counts in a unit of its own, a power of two that keeps its largest weight so far near the top.
template <Element kType, int kDim, int kWidth>
class GradientSums {
 public:
  template <int kColumnTiles>
  RINGFOLD_DEVICE void Add(Fragments<1, kColumnTiles>& weights, int tile) {
    if constexpr (kType == Element::kFloat16) Rescale(weights);
    Tiles<kType, kDim>::AddWeightedRows(weights, tile, sums_);
  }

  // Adds one of this thread's two rows to the first `size` floats at `to`.
  RINGFOLD_DEVICE void AddRowTo(int r, Address to, int size) const {
    const float unit = kType == Element::kFloat16 ? units_[r] : 1;
    RINGFOLD_UNROLL
    for (int n = 0; n < kWidth / 8; ++n) {
      if (8 * n >= size) continue;
      AddTo<2>(to + FragmentColumn(8 * n) * sizeof(float),
               {{unit * sums_[0][n][2 * r], unit * sums_[0][n][2 * r + 1]}});
    }
  }

 private:
  template <int kColumnTiles>
  RINGFOLD_DEVICE void Rescale(Fragments<1, kColumnTiles>& weights) {
    constexpr uint32_t kExponent = 0x7f800000, kTwiceTheBias = 0x7f000000;
    float tops[2] = {}, inverses[2], shrinks[2];
    ForEachElement(weights, [&](float& w, int r, int) { tops[r] = fmaxf(tops[r], fabsf(w)); });
    RINGFOLD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float least = fminf(RowMax(tops[r]) * 0x1p-14f, 0x1p120f);
      const float unit = fmaxf(units_[r], FloatOf(BitsOf(least) & kExponent));
      inverses[r] = FloatOf(kTwiceTheBias - BitsOf(unit));
      shrinks[r] = units_[r] * inverses[r];
      units_[r] = unit;
    }
    ForEachElement(weights, [&](float& w, int r, int) { w *= inverses[r]; });
    if (shrinks[0] != 1 || shrinks[1] != 1)
      ForEachElement(sums_, [&](float& sum, int r, int) { sum *= shrinks[r]; });
  }

  Fragments<1, kWidth / 8> sums_ = {};
  float units_[2] = {0x1p-120f, 0x1p-120f};
};

template <Element kType, int kDim, Role kRole>
class TensorCoreGradients {
  using Shape = TensorCoreShape<kDim, kRole>;
  using Tile = Tiles<kType, kDim>;
  static constexpr bool kOfKeys = kRole == Role::kKeyGradients;
  static constexpr int kRows = Shape::kRows, kColumns = Shape::kColumns;
  static constexpr int kWidth = kDim / Shape::kParts;
  // The queries' QueryStats come last: those of the rows, or those of the two stages.
  static constexpr int kStatsBuffer = (2 * kRows + 4 * kColumns) * Tile::kRowBytes;
  static_assert(kStatsBuffer + kRows * sizeof(QueryStats) == Shape::kSharedBytes);
  static_assert(2 * kColumns <= kRows && kColumns <= 32);

 public:
  RINGFOLD_DEVICE explicit TensorCoreGradients(const AttendParams& params)
      : params_(params), tile_(params, kRows, Shape::kParts) {}

  RINGFOLD_DEVICE void Run() {
    if (!tile_.HasWork()) return;
    auto at = tile_.Seek({tile_.first_head(), tile_.band().begin}, kColumns);
    if (at.head >= tile_.end_head()) return;
    FetchRows();
    FetchColumns(0, at.head, at.column);
    for (int stage = 0; at.head < tile_.end_head(); stage ^= 1) {
      const bool is_dense = !params_.has_extras && tile_.Covers(at, kColumns);
      const auto next = tile_.Seek({at.head, at.column + kColumns}, kColumns);
      WaitForCopies();
      // A hidden pair has weights of 0, which must not meet a NaN. A visible one still gets its
      // NaN, through the QueryStats.
      if (!is_dense) Tile::template ClearNonFinite<2 * kColumns>(ColumnBuffer(stage, 0));
      SyncBlock();  // This stage is here, and every warp is done with the other.
      if (next.head < tile_.end_head()) FetchColumns(stage ^ 1, next.head, next.column);
      Gather(stage, at.head, at.column, is_dense);
      at = next;
    }
    AddToGradients();
  }

 private:
  using Products = Fragments<1, kColumns / 8>;

  static RINGFOLD_DEVICE int RowBuffer(int operand) { return operand * kRows * Tile::kRowBytes; }
  static RINGFOLD_DEVICE int ColumnBuffer(int stage, int operand) {
    return RowBuffer(2) + (2 * stage + operand) * kColumns * Tile::kRowBytes;
  }
  static RINGFOLD_DEVICE int StatsAt(int slot) {
    return kStatsBuffer + slot * static_cast<int>(sizeof(QueryStats));
  }
  static RINGFOLD_DEVICE int RowOf(int r) { return 16 * Warp() + FragmentRow(r); }

  RINGFOLD_DEVICE void FetchStats(int slot, int row, int column, int head, bool present) const {
    CopyAsync<4>(StatsAt(slot), present ? tile_.Lse(row, column, head) : params_.patches, present);
    CopyAsync<4>(StatsAt(slot) + 4, present ? tile_.Dot(row, column, head) : params_.patches,
                 present);
  }

  RINGFOLD_DEVICE void FetchRows() const {
    const auto is_present = [&](int row) { return row < tile_.band().tokens; };
    RINGFOLD_UNROLL
    for (int operand = 0; operand < 2; ++operand) {
      Tile::template Fetch<kRows>(RowBuffer(operand), tile_.Row(0, operand),
                                  tile_.RowStride(operand), tile_.SizeOf(operand), is_present);
    }
    if (const int row = ThreadIndex(); !kOfKeys && row < kRows)
      FetchStats(row, row, 0, tile_.first_head(), is_present(row));
  }

  RINGFOLD_DEVICE void FetchColumns(int stage, int head, int first) const {
    const auto is_present = [&](int i) { return first + i < tile_.band().end; };
    RINGFOLD_UNROLL
    for (int operand = 0; operand < 2; ++operand) {
      Tile::template Fetch<kColumns>(
          ColumnBuffer(stage, operand), tile_.Column(first, head, operand),
          tile_.ColumnStride(operand), tile_.SizeOf(operand), is_present);
    }
    if (const int i = ThreadIndex(); kOfKeys && i < kColumns)
      FetchStats(stage * kColumns + i, 0, first + i, head, is_present(i));
  }

  RINGFOLD_DEVICE void Gather(int stage, int head, int column, bool is_dense) {
    Products weights = {}, slopes = {};  // At first, dot products and dP.
    Tile::MultiplyRows(RowBuffer(0), 16 * Warp(), ColumnBuffer(stage, 0), weights);
    Tile::MultiplyRows(RowBuffer(1), 16 * Warp(), ColumnBuffer(stage, 1), slopes);
    const auto for_each_pair = [&](auto differentiate) {
      ForEachElement(weights, [&](float& weight, int r, int offset) {
        float& slope = slopes[0][offset / 8][2 * r + offset % 2];
        const auto stats = LoadShared<QueryStats>(
            StatsAt(kOfKeys ? stage * kColumns + FragmentColumn(offset) : RowOf(r)));
        const PairGradient pair = differentiate(weight, slope, stats, r, offset);
        weight = pair.weight;
        slope = pair.slope;
      });
    };
    if (is_dense) {
      const float scale = kLog2E * params_.scale, unit = kLog2E * params_.lse_unit;
      for_each_pair([&](float dot, float dp, QueryStats stats, int, int) {
        const float weight =
            FastExp2(dot * scale - (IsInfinite(stats.lse) ? INFINITY : stats.lse * unit));
        return PairGradient{weight, weight * params_.scale * (dp - stats.dot)};
      });
    } else {
      // All the draws come first and without branches, so that a query's share their hashing.
      const auto bit_of = [](int r, int offset) { return 1U << (offset + 2 * r); };
      uint32_t dropped = 0;
      if (params_.dropout.is_on()) {
        ForEachElement(weights, [&](float&, int r, int offset) {
          dropped |=
              tile_.Drops(RowOf(r), column + FragmentColumn(offset), head) ? bit_of(r, offset) : 0;
        });
      }
      for_each_pair([&](float dot, float dp, QueryStats stats, int r, int offset) {
        return tile_.Differentiate(dot, dp, stats, (dropped & bit_of(r, offset)) != 0, RowOf(r),
                                   column + FragmentColumn(offset), head);
      });
    }
    const int part = tile_.part() * kWidth * 2;
    sums_[0].Add(slopes, ColumnBuffer(stage, 0) + part);
    if constexpr (kOfKeys) sums_[1].Add(weights, ColumnBuffer(stage, 1) + part);
  }

  RINGFOLD_DEVICE void AddToGradients() const {
    const int skipped = tile_.part() * kWidth;
    RINGFOLD_UNROLL
    for (int r = 0; r < 2; ++r) {
      if (RowOf(r) >= tile_.band().tokens) continue;
      RINGFOLD_UNROLL
      for (int operand = 0; operand < (kOfKeys ? 2 : 1); ++operand) {
        sums_[operand].AddRowTo(r, tile_.Gradient(RowOf(r), operand) + skipped * sizeof(float),
                                tile_.SizeOf(operand) - skipped);
      }
    }
  }

  const AttendParams& params_;
  const GradientTile<kOfKeys> tile_;
  GradientSums<kType, kDim, kWidth> sums_[kOfKeys ? 2 : 1];
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_GRADIENTS_H_

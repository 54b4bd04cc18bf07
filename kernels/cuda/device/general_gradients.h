// The backward pass in float32 arithmetic, for any type and head size.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_GRADIENTS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_GRADIENTS_H_

#include "kernels/cuda/device/general_tiles.h"
#include "kernels/cuda/device/gradient_tile.h"

namespace ringfold::cuda {

// A block gathers the gradient of one operand, which its part names.
template <bool kOfKeys>
class GeneralGradients {
  using Tile = GeneralTiles;
  static constexpr int kRows = Tile::kRows;

 public:
  RINGFOLD_DEVICE explicit GeneralGradients(const AttendParams& params)
      : params_(params),
        tile_(params, GeneralShape::kRows, kOfKeys ? GeneralShape::kKeyParts : 1) {}

  RINGFOLD_DEVICE void Run() {
    const TileBand& band = tile_.band();
    if (!tile_.HasWork()) return;
    for (int operand = 0; operand < 2; ++operand) {
      Tile::LoadRows(operand, params_.dtype, tile_.SizeOf(operand),
                     [&](int row) { return row < band.tokens ? tile_.Row(row, operand) : 0; });
    }
    constexpr int kColumns = GeneralShape::kColumns;
    for (auto at = tile_.Seek({tile_.first_head(), band.begin}, kColumns);
         at.head < tile_.end_head(); at = tile_.Seek({at.head, at.column + kColumns}, kColumns))
      Gather(at.head, at.column);
    RINGFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (Tile::RowOf(r) >= band.tokens) continue;
      const Address to = tile_.Gradient(Tile::RowOf(r), tile_.part());
      Tile::ForEachSum(sums_, r, tile_.SizeOf(tile_.part()),
                       [&](Address offset, float sum) { AddTo<1>(to + offset, {{sum}}); });
    }
  }

 private:
  RINGFOLD_DEVICE void Gather(int head, int first) {
    const auto columns_of = [&](int operand) {
      return [&, address = tile_.Column(first, head, operand),
              stride = tile_.ColumnStride(operand)](int j) {
        return first + j < tile_.band().end ? address + j * stride : 0;
      };
    };
    const int operand = tile_.part(), column = first + Lane();
    float dots[kRows] = {}, dps[kRows] = {}, weights[kRows] = {};
    Tile::MultiplyRows(0, params_.dtype, params_.head_dim, columns_of(0), dots);
    if (operand == 0) Tile::MultiplyRows(1, params_.dtype, params_.value_dim, columns_of(1), dps);
    RINGFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const int row = Tile::RowOf(r);
      if (!tile_.band().Holds(row, column)) continue;
      const QueryStats stats{Load<float>(tile_.Lse(row, column, head)),
                             Load<float>(tile_.Dot(row, column, head))};
      const bool is_dropped = params_.dropout.is_on() && tile_.Drops(row, column, head);
      const PairGradient pair =
          tile_.Differentiate(dots[r], dps[r], stats, is_dropped, row, column, head);
      weights[r] = operand == 0 ? pair.slope : pair.weight;
    }
    Tile::AddWeightedRows(weights, params_.dtype, tile_.SizeOf(operand), columns_of(operand),
                          sums_);
  }

  const AttendParams& params_;
  const GradientTile<kOfKeys> tile_;
  Tile::Sums sums_ = {};
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_GRADIENTS_H_

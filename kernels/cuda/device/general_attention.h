// Tiled attention in float32 arithmetic, for any type and head size.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_ATTENTION_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_ATTENTION_H_

#include "kernels/cuda/device/general_tiles.h"
#include "kernels/cuda/device/query_tile.h"

namespace ringfold::cuda {

class GeneralAttention {
  using Tile = GeneralTiles;
  static constexpr int kRows = Tile::kRows, kColumns = GeneralShape::kColumns;

 public:
  RINGFOLD_DEVICE explicit GeneralAttention(const AttendParams& params)
      : params_(params), tile_(params, GeneralShape::kRows) {
    RINGFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) top_[r] = kNegativeInfinity;
  }

  RINGFOLD_DEVICE void Run() {
    if (!tile_.First()) return;
    Tile::LoadRows(0, params_.dtype, params_.head_dim,
                   [&](int row) { return tile_.Has(row) ? tile_.Query(row) : 0; });
    do {
      AttendToPatch();
    } while (tile_.Next());
    FoldIntoState();
  }

 private:
  RINGFOLD_DEVICE void AttendToPatch() {
    for (int key = tile_.band().begin; key < tile_.band().end;
         key = tile_.NextShown(key + kColumns, kColumns)) {
      const auto columns_of = [&](bool is_value) {
        return [&, is_value, finder = tile_.Finder()](int j) {
          return tile_.IsPresent(key + j) ? finder.Find(key + j, is_value) : 0;
        };
      };
      const auto stored = [&](bool is_value) {
        return Stored{params_.dtype, tile_.ToScale(is_value)};
      };
      float weights[kRows] = {};
      Tile::MultiplyRows(0, stored(false), params_.head_dim, columns_of(false), weights);
      Softmax(weights, key + Lane());
      Tile::AddWeightedRows(weights, stored(true), params_.value_dim, columns_of(true), out_);
    }
  }

  // Turns dot products into weights, and shrinks what came before to match.
  RINGFOLD_DEVICE void Softmax(float (&dots)[kRows], int key) {
    RINGFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float score = tile_.Score(dots[r], Tile::RowOf(r), key);
      const float top = WarpMax(fmaxf(top_[r], score));
      const float decay = expf(top_[r] - SafeTop(top)), weight = expf(score - SafeTop(top));
      top_[r] = top;
      sum_[r] = sum_[r] * decay + weight;
      // A weight of 0 skips its value, but a visible NaN must reach the row under any top.
      dots[r] = weight == 0 && score != kNegativeInfinity ? 0x1p-149f : weight;
      if (params_.dropout.is_on() && tile_.Drops(Tile::RowOf(r), key)) dots[r] = 0;
      RINGFOLD_UNROLL
      for (float& element : out_[r]) element *= decay;
    }
  }

  RINGFOLD_DEVICE void FoldIntoState() const {
    RINGFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const float sum = WarpSum(sum_[r]);
      if (sum == 0) continue;  // As it is for a row that the tile lacks.
      const Address lse = tile_.Lse(Tile::RowOf(r)), out = tile_.Out(Tile::RowOf(r));
      const Fold fold(Load<float>(lse), top_[r], sum, params_.dropout.boost);
      SyncWarp();  // Every lane has read the lse.
      if (Lane() == 0) Store(lse, fold.lse);
      Tile::ForEachSum(out_, r, params_.value_dim,
                       [&](Address offset, float term) { fold.Apply<1>(out + offset, {{term}}); });
    }
  }

  const AttendParams& params_;
  QueryTile<false> tile_;
  Tile::Sums out_ = {};
  float top_[kRows];
  float sum_[kRows] = {};  // Of this lane's keys only.
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_ATTENTION_H_

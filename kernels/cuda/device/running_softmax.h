// A warp's rows in a forward kernel on tensor cores, while the keys stream past them.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_RUNNING_SOFTMAX_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_RUNNING_SOFTMAX_H_

#include "kernels/cuda/device/query_tile.h"
#include "kernels/cuda/device/tensor_core_tiles.h"

namespace ringfold::cuda {

// A thread holds parts of 2 * kRowTiles rows.
template <int kRowTiles, int kSumTiles>
struct RunningSoftmax {
  RINGFOLD_DEVICE RunningSoftmax() {
    RINGFOLD_UNROLL
    for (float& row : top) row = kNegativeInfinity;
  }

  // Turns scores in base 2 into weights, and shrinks what came before to match.
  template <int kColumnTiles>
  RINGFOLD_DEVICE void Weigh(Fragments<kRowTiles, kColumnTiles>& scores) {
    float next[2 * kRowTiles];
    RINGFOLD_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) next[r] = top[r];
    ForEachElement(scores, [&](float& s, int r, int) { next[r] = fmaxf(next[r], s); });
    RINGFOLD_UNROLL
    for (int r = 0; r < 2 * kRowTiles; ++r) {
      next[r] = RowMax(next[r]);
      const float decay = FastExp2(top[r] - SafeTop(next[r]));
      top[r] = next[r];
      next[r] = SafeTop(next[r]);
      sum[r] *= decay;
      RINGFOLD_UNROLL
      for (int n = 0; n < kSumTiles; ++n) {
        out[r / 2][n][r % 2 * 2] *= decay;
        out[r / 2][n][r % 2 * 2 + 1] *= decay;
      }
    }
    ForEachElement(scores, [&](float& s, int r, int) { sum[r] += s = FastExp2(s - next[r]); });
  }

  RINGFOLD_DEVICE float RowSum(int r) const {
    const float half = sum[r] + ShuffleXor(sum[r], 1);
    return half + ShuffleXor(half, 2);
  }

  Fragments<kRowTiles, kSumTiles> out = {};
  float top[2 * kRowTiles];
  float sum[2 * kRowTiles] = {};  // Of this thread's columns only.
};

// These two take a warp's fragments from the tile's row `row` and its patch's key `key` on. The
// first turns dot products into scores in base 2, by every rule.
template <typename Tile, typename Scores>
RINGFOLD_DEVICE void ApplyRules(const Tile& tile, int row, int key, Scores& dots) {
  ForEachElement(dots, [&](float& s, int r, int offset) {
    s = RoundedProduct(kLog2E, tile.Score(s, row + FragmentRow(r), key + FragmentColumn(offset)));
  });
}

// The boost waits for the epilogue, where it cannot overflow float16.
template <typename Tile, typename Scores>
RINGFOLD_DEVICE void Drop(const Tile& tile, int row, int key, Scores& weights) {
  ForEachElement(weights, [&](float& weight, int r, int offset) {
    if (tile.Drops(row + FragmentRow(r), key + FragmentColumn(offset))) weight = 0;
  });
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_RUNNING_SOFTMAX_H_

// Merges a decode step's splits. It has few rows with up to hundreds of splits each, so its time is
// that of the longest chain of loads. Hence a warp takes only some of a row's elements, and
// `split_lanes` of its lanes share out the splits of each.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_SPLITS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_SPLITS_H_

#include "kernels/cuda/device/common.h"

namespace ringfold::cuda {

// One row's splits.
struct SplitRow {
  Address lse, out;
  int64_t lse_stride, out_stride;
  int count, dim;
};

// A lane's elements of the sum of exp(lse - top) * out over the splits.
template <int kCount>
struct SplitSum {
  // By a whole warp, the `index`-th of the row. `split_lanes` is a power of two.
  RINGFOLD_DEVICE SplitSum(const SplitRow& row, int index, int split_lanes) {
    const int width = kWarpSize / split_lanes;
    first = (index * width + Lane() % width) * kCount;
    is_writer = Lane() < width && first < row.dim;
    const Address out = row.out + (first < row.dim ? first : 0) * sizeof(float);
    for (int done = Lane() / width; done < row.count; done += kSplitsInFlight * split_lanes) {
      float lses[kSplitsInFlight], next = top;
      Bundle<float, kCount> outs[kSplitsInFlight];
      RINGFOLD_UNROLL
      for (int n = 0; n < kSplitsInFlight; ++n) {
        const int split = done + n * split_lanes;
        lses[n] = kNegativeInfinity;
        outs[n] = {};
        if (split >= row.count) continue;
        lses[n] = Load<float>(row.lse + split * row.lse_stride);
        outs[n] = Load<Bundle<float, kCount>>(out + split * row.out_stride);
      }
      RINGFOLD_UNROLL
      for (const float lse : lses) next = fmaxf(next, lse);
      RaiseTop(next);
      RINGFOLD_UNROLL
      for (int n = 0; n < kSplitsInFlight; ++n) {
        if (lses[n] == kNegativeInfinity) continue;  // Its out was never written.
        const float weight = expf(lses[n] - SafeTop(top));
        sum += weight;
        RINGFOLD_UNROLL
        for (int i = 0; i < kCount; ++i) terms.at[i] += weight * outs[n].at[i];
      }
    }
    float next = top;
    for (int lanes = width; lanes < kWarpSize; lanes *= 2)
      next = fmaxf(next, ShuffleXor(next, lanes));
    RaiseTop(next);
    for (int lanes = width; lanes < kWarpSize; lanes *= 2) {
      sum += ShuffleXor(sum, lanes);
      RINGFOLD_UNROLL
      for (float& term : terms.at) term += ShuffleXor(term, lanes);
    }
  }

  RINGFOLD_DEVICE void RaiseTop(float next) {
    const float decay = expf(top - SafeTop(next));
    top = next;
    sum *= decay;
    RINGFOLD_UNROLL
    for (float& term : terms.at) term *= decay;
  }

  int first;       // Of its elements.
  bool is_writer;  // Whether they exist, and it is the first lane that has them.
  float top = kNegativeInfinity, sum = 0;
  Bundle<float, kCount> terms = {};
};

// A block folds one row's splits into the state.
template <int kCount>
RINGFOLD_DEVICE void MergeSplits(const SplitParams& params) {
  const auto splits =
      Load<Splits>(FindRecord<Splits>(params.records, params.record_count, BlockIndex()));
  const int64_t index = BlockIndex() - splits.first_block;
  const int64_t row = index / params.heads * params.state_heads + index % params.heads,
                stride = int64_t{splits.tokens} * params.state_heads * 4;
  const SplitRow sides{splits.split_lse + 4 * row,
                       splits.split_out + 4 * row * params.dim,
                       stride,
                       stride * params.dim,
                       splits.count,
                       params.dim};
  const auto old_lse = Load<float>(splits.lse + 4 * row);
  SyncBlock();  // Every thread has read it.
  const int split_lanes = params.dim <= 128 ? 4 : (params.dim <= 256 ? 2 : 1);
  for (int warp = Warp(); warp * kWarpSize / split_lanes * kCount < params.dim; warp += kWarps) {
    const SplitSum<kCount> part(sides, warp, split_lanes);
    if (part.sum == 0 || !part.is_writer) continue;
    const Fold fold(old_lse, part.top, part.sum);
    if (part.first == 0) Store(splits.lse + 4 * row, fold.lse);
    fold.Apply(splits.out + 4 * (row * params.dim + part.first), part.terms);
  }
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_SPLITS_H_

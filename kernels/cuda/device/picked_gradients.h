// The backward pass with key_indices, in float32 arithmetic. No two queries need share a key, so
// there is no tile to multiply. A warp takes one token through the pairs that it is in.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_PICKED_GRADIENTS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_PICKED_GRADIENTS_H_

#include "kernels/cuda/device/gradient_tile.h"

namespace ringfold::cuda {

template <bool kOfKeys>
class PickedGradients {
  // A lane's share of both operands: every 32nd element.
  static constexpr int kShare = GeneralShape::kMaxDim / kWarpSize, kGradients = kOfKeys ? 2 : 1;
  using Share = float[2][kShare];

 public:
  RINGFOLD_DEVICE explicit PickedGradients(const AttendParams& params)
      : params_(params), tile_(params, kWarps, 1) {}

  RINGFOLD_DEVICE void Run() {
    if (!tile_.HasWork() || Warp() >= tile_.band().tokens) return;
    const Picks picks = tile_.PicksOf(Warp());
    const int first = picks.Find(tile_.band().begin), end = picks.Find(tile_.band().end);
    if (first == end) return;
    LoadShare([&](int operand) { return tile_.Row(Warp(), operand); }, own_);
    for (int head = tile_.first_head(); head < tile_.end_head(); ++head) {
      for (int i = first; i < end; ++i) Gather(head, picks.At(i));
    }
    ForEachElement<kGradients>([&](int operand, int i, int d) {
      AddTo<1>(tile_.Gradient(Warp(), operand) + d * sizeof(float), {{sums_[operand][i]}});
    });
  }

 private:
  template <int kOperands, typename Visitor>
  RINGFOLD_DEVICE void ForEachElement(Visitor visit) const {
    RINGFOLD_UNROLL
    for (int operand = 0; operand < kOperands; ++operand) {
      RINGFOLD_UNROLL
      for (int i = 0; i < kShare; ++i) {
        if (const int d = i * kWarpSize + Lane(); d < tile_.SizeOf(operand)) visit(operand, i, d);
      }
    }
  }

  template <typename AddressOf>
  RINGFOLD_DEVICE void LoadShare(AddressOf address_of, Share& share) const {
    const Address rows[2] = {address_of(0), address_of(1)};
    ForEachElement<2>([&](int operand, int i, int d) {
      share[operand][i] = LoadElement(params_.dtype, rows[operand], d);
    });
  }

  RINGFOLD_DEVICE void Gather(int head, int column) {
    const int row = Warp();
    Share other = {};
    LoadShare([&](int operand) { return tile_.Column(column, head, operand); }, other);
    float dots[2] = {};
    ForEachElement<2>(
        [&](int operand, int i, int) { dots[operand] += own_[operand][i] * other[operand][i]; });
    const float dot = WarpSum(dots[0]), dp = WarpSum(dots[1]);
    const QueryStats stats{Load<float>(tile_.Lse(row, column, head)),
                           Load<float>(tile_.Dot(row, column, head))};
    const bool is_dropped = params_.dropout.is_on() && tile_.Drops(row, column, head);
    const PairGradient pair = tile_.Differentiate(dot, dp, stats, is_dropped, row, column, head);
    ForEachElement<kGradients>([&](int operand, int i, int) {
      // A factor of 0 hides the other token, whatever that holds.
      if (const float factor = operand == 0 ? pair.slope : pair.weight; factor != 0)
        sums_[operand][i] += factor * other[operand][i];
    });
  }

  const AttendParams& params_;
  const GradientTile<kOfKeys> tile_;
  Share own_ = {};
  float sums_[kGradients][kShare] = {};
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_PICKED_GRADIENTS_H_

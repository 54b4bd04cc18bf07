// Attention on tensor cores for 16 rows, whose time is that of reading the keys.
//
// All four warps have the same queries, in registers. Each takes a quarter of the keys, and they
// meet only at the end. With a wide head, each takes a quarter of the head instead, and they add up
// their dot products through shared memory.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_DECODE_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_DECODE_H_

#include "kernels/cuda/device/key_ring.h"
#include "kernels/cuda/device/running_softmax.h"

namespace ringfold::cuda {

template <Element kType, int kDim, Role kRole>
class TensorCoreDecode {
  using Shape = TensorCoreShape<kDim, kRole>;
  using Ring = KeyRing<kType, Shape>;
  static constexpr int kKeys = Shape::kKeys, kSteps = Shape::kWarpDim / 16;
  using Scores = Fragments<1, kKeys / 8>;
  using Weights = uint32_t[kKeys / 16][4];  // Rounded, as left operands.

 public:
  RINGFOLD_DEVICE explicit TensorCoreDecode(const AttendParams& params)
      : params_(params), tile_(params, Shape::kRows) {}

  RINGFOLD_DEVICE void Run() {
    if (!tile_.First()) return;
    LoadQueries();
    int slot = 0;
    do {
      Ring ring(params_, tile_, slot);
      for (int key = tile_.band().begin + Ring::FirstKey(); key < tile_.band().end;
           key = Ring::After(tile_, key))
        AttendTo(ring, key);
      slot = ring.slot();
    } while (tile_.Next());
    FoldIntoState();
  }

 private:
  // In the order of the columns that the ring gives.
  RINGFOLD_DEVICE void LoadQueries() {
    RINGFOLD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int size = tile_.Has(FragmentRow(r)) ? params_.head_dim : 0;
      const Address row = tile_.Query(FragmentRow(r));
      const auto pair_at = [&](int d) { return d < size ? Load<uint32_t>(row + 2 * d) : 0; };
      RINGFOLD_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const int d = Ring::FirstColumn() + 16 * step + Ring::ColumnOf(0, FragmentColumn(0));
        const uint32_t a = pair_at(d), b = pair_at(d + (Shape::kIsFloat8 ? 2 : 8));
        queries_[step][r] = Shape::kIsFloat8 ? (a & 0xffff) | b << 16 : a;
        queries_[step][2 + r] = Shape::kIsFloat8 ? a >> 16 | (b & 0xffff0000) : b;
      }
    }
  }

  RINGFOLD_DEVICE void AttendTo(Ring& ring, int key) {
    ring.Advance(/*to_values=*/false);
    Scores scores = {};
    RINGFOLD_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      typename Ring::Operands keys;
      ring.ReadKeys(step, keys);
      RINGFOLD_UNROLL
      for (int j = 0; j < kKeys / 8; ++j)
        Mma<kType>(scores[0][j], queries_[step], keys[j][0], keys[j][1]);
    }
    if constexpr (Shape::kDividesHead) AddUpDots(scores);
    if constexpr (Shape::kIsFloat8) {
      ForEachElement(
          scores, [&](float& s, int, int offset) { s *= ring.KeyFactor(FragmentColumn(offset)); });
    }
    if (params_.has_extras || !tile_.Covers(key, kKeys)) {
      ApplyRules(tile_, 0, key, scores);
    } else {
      const float scale = kLog2E * params_.scale;
      ForEachElement(scores, [&](float& s, int, int) { s = RoundedProduct(s, scale); });
    }

    uint32_t hidden = 0;
    const bool hides = tile_.Hides(key, kKeys);
    if (hides) {
      ForEachElement(scores, [&](float& s, int r, int offset) {
        hidden |= s == kNegativeInfinity ? BitOf(r, offset) : 0;
      });
    }
    rows_.Weigh(scores);
    if (params_.dropout.is_on()) Drop(tile_, 0, key, scores);
    ring.Advance(/*to_values=*/true);
    const typename Ring::ValueScales scales = ring.ReadValueScales();
    if constexpr (Shape::kIsFloat8) {
      ForEachElement(scores, [&](float& weight, int r, int offset) {
        if ((hidden & BitOf(r, offset)) == 0) weight *= scales.rests[offset / 8][offset % 2];
      });
    }
    Weights weights;
    RINGFOLD_UNROLL
    for (int j = 0; j < kKeys / 16; ++j) RoundWeights<kType>(scores[0], j, weights[j]);
    if (!Shape::kIsFloat8 && hides) return AddAroundHidden(ring, scales, weights, ~hidden);
    ForEachProduct(ring, scales, weights, [](float (&sums)[4], auto& left, uint32_t a, uint32_t b) {
      Mma<kType>(sums, left, a, b);
    });
  }

  // Two buffers take turns, so that one barrier is enough.
  RINGFOLD_DEVICE void AddUpDots(Scores& dots) {
    const auto place = [&](int warp, int j) {
      return dot_buffer_ + 16 * ((warp * kKeys / 8 + j) * kWarpSize + Lane());
    };
    RINGFOLD_UNROLL
    for (int j = 0; j < kKeys / 8; ++j) {
      float (&own)[4] = dots[0][j];
      StoreShared(place(Warp(), j), Bundle<float, 4>{{own[0], own[1], own[2], own[3]}});
    }
    SyncBlock();  // Every warp's part is here.
    RINGFOLD_UNROLL
    for (int n = 0; n < kWarps * kKeys / 8; ++n) {
      const auto part = LoadShared<Bundle<float, 4>>(place(n % kWarps, n / kWarps));
      float (&all)[4] = dots[0][n / kWarps];
      RINGFOLD_UNROLL
      for (int i = 0; i < 4; ++i) all[i] = n % kWarps == 0 ? part.at[i] : all[i] + part.at[i];
    }
    dot_buffer_ = Shape::kDotBytes / 2 - dot_buffer_;
  }

  // Calls visit(sums, left operand, right operands) for each mma of the weights with the values.
  template <typename Visitor>
  RINGFOLD_DEVICE void ForEachProduct(const Ring& ring, const typename Ring::ValueScales& scales,
                                      const Weights& weights, Visitor visit) {
    RINGFOLD_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      typename Ring::Operands values;
      ring.ReadValues(step, scales, values);
      RINGFOLD_UNROLL
      for (int n = 0; n < kKeys / 8; ++n) {
        const int half = n % 2, j = n / 2;
        visit(rows_.out[0][2 * step + half], weights[j], values[2 * j][half],
              values[2 * j + 1][half]);
      }
    }
  }

  static RINGFOLD_DEVICE uint32_t BitOf(int r, int offset) { return 1U << (offset + 2 * r); }

  // A hidden key has a weight of 0, which must not meet a NaN. So values that are not finite are
  // zeroed, and the tensor cores then count how many of each sign an element sees.
  RINGFOLD_DEVICE void AddAroundHidden(const Ring& ring, const typename Ring::ValueScales& scales,
                                       Weights& weights, uint32_t seen) {
    ForEachProduct(ring, scales, weights, [](float (&sums)[4], auto& left, uint32_t a, uint32_t b) {
      Mma<kType>(sums, left, FiniteOf<kType>(a), FiniteOf<kType>(b));
    });
    RINGFOLD_UNROLL
    for (int n = 0; n < kKeys / 4; ++n) {  // Two adjacent keys of one row.
      const uint32_t pair = seen / BitOf(n % 2, n / 2 * 8);
      weights[n / 4][n % 4] = ((pair & 1) | (pair & 2) << 15) << 14;
    }
    RINGFOLD_UNROLL_BY(1)
    for (int sign = 0; sign < 2; ++sign) {
      const bool negative = sign == 1;
      ForEachProduct(
          ring, scales, weights, [&](float (&sums)[4], auto& ones, uint32_t a, uint32_t b) {
            float counts[4] = {};
            Mma<kType>(counts, ones, MarksOf<kType>(a, negative), MarksOf<kType>(b, negative));
            RINGFOLD_UNROLL
            for (int i = 0; i < 4; ++i)
              sums[i] += counts[i] > 0 ? (negative ? -INFINITY : INFINITY) : 0;
          });
    }
  }

  // The warps' results meet in shared memory, where the rings were. Eight threads then take a row.
  RINGFOLD_DEVICE void FoldIntoState() {
    constexpr int kSides = Shape::kDividesHead ? 1 : kWarps;
    constexpr int kPitch = 4 * kDim + 16;  // A row ends with its top and its sum.
    static_assert(kSides * Shape::kRows * kPitch <= Shape::kSharedBytes);
    const auto row_at = [](int side, int row) { return (side * Shape::kRows + row) * kPitch; };
    const int row = ThreadIndex() / 8, own = Warp() % kSides;
    const float old_lse = tile_.Has(row) ? Load<float>(tile_.Lse(row)) : 0;

    SyncBlock();  // Every warp is done with its ring.
    ForEachElement(rows_.out, [&](float& sum, int r, int offset) {
      const int column = Ring::FirstColumn() + offset / 16 * 16 +
                         Ring::ColumnOf(offset / 8 % 2, FragmentColumn(offset % 2));
      StoreShared(row_at(own, FragmentRow(r)) + 4 * column, sum);
    });
    RINGFOLD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Bundle<float, 2> stats{{rows_.top[r], rows_.RowSum(r)}};
      if (Lane() % 4 == 0 && Warp() < kSides)
        StoreShared(row_at(own, FragmentRow(r)) + 4 * kDim, stats);
    }
    SyncBlock();  // They are all here.

    float top = kNegativeInfinity, sum = 0, weights[kSides];
    RINGFOLD_UNROLL
    for (int side = 0; side < kSides; ++side)
      top = fmaxf(top, weights[side] = LoadShared(row_at(side, row) + 4 * kDim));
    RINGFOLD_UNROLL
    for (int side = 0; side < kSides; ++side) {
      weights[side] = FastExp2(weights[side] - SafeTop(top));
      sum += weights[side] * LoadShared(row_at(side, row) + 4 * kDim + 4);
    }
    if (!tile_.Has(row) || sum == 0) return;
    const Fold fold(old_lse, top / kLog2E, sum, params_.dropout.boost);
    const Address out = tile_.Out(row);
    if (ThreadIndex() % 8 == 0) Store(tile_.Lse(row), fold.lse);
    for (int d = ThreadIndex() % 8 * 4; d < params_.value_dim; d += 32) {
      Bundle<float, 4> sums = {};
      RINGFOLD_UNROLL
      for (int side = 0; side < kSides; ++side) {
        const auto terms = LoadShared<Bundle<float, 4>>(row_at(side, row) + 4 * d);
        RINGFOLD_UNROLL
        for (int i = 0; i < 4; ++i) sums.at[i] += weights[side] * terms.at[i];
      }
      fold.Apply(out + d * sizeof(float), sums);
    }
  }

  const AttendParams& params_;
  QueryTile<false> tile_;
  uint32_t queries_[kSteps][4];
  RunningSoftmax<1, 2 * kSteps> rows_;
  int dot_buffer_ = 0;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_DECODE_H_

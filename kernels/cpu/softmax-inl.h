// The forward pass between its two products. Highway includes this once for each instruction set.

#if defined(RINGFOLD_KERNELS_CPU_SOFTMAX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RINGFOLD_KERNELS_CPU_SOFTMAX_INL_H_
#undef RINGFOLD_KERNELS_CPU_SOFTMAX_INL_H_
#else
#define RINGFOLD_KERNELS_CPU_SOFTMAX_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <span>

#include "engine/base/util.h"
#include "hwy/highway.h"
#include "kernels/cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

// A panel's first lines: the top, which is the largest score so far or on AMX not far below, and
// the sum of exp(score - top). The output that is to be divided by that follows.
inline constexpr int64_t kSoftmaxLines = 2;
inline float* Top(const Panel& panel) { return panel.line(Panel::kOwnLines); }
inline float* Total(const Panel& panel) { return panel.line(Panel::kOwnLines + 1); }
inline float* Out(const Panel& panel) { return panel.line(Panel::kOwnLines + kSoftmaxLines); }

// A panel's tops, raised by the scores that pass through.
template <int kVectors>
struct Tops {
  Vector of[kVectors];

  explicit HWY_INLINE Tops(const Panel& panel) {
    for (int v = 0; v < kVectors; ++v) of[v] = hn::Load(kFloats, Top(panel) + v * kLanes);
  }
  HWY_INLINE Vector operator()(Vector score, int v) {
    of[v] = hn::Max(of[v], score);
    return score;
  }
};

// `Kernel` is PanelKernel, or adds products to it.
template <typename Kernel>
class OnlineSoftmax : protected Kernel {
 protected:
  using Kernel::scores_, Kernel::staging_, Kernel::staging_pitch_, Kernel::tile_;

  OnlineSoftmax(const Tile& tile, auto room)
      : Kernel(tile, room),
        defers_scale_(tile.softcap == 0 && tile.slopes == nullptr && tile.mask.data == nullptr &&
                      tile.scale > 1e-6f && tile.scale < 1e6f),
        unit_(defers_scale_ ? tile.scale : 1) {}

  void Begin(const Panel& panel, int64_t out_lines) const {
    this->MarkRows(panel);
    std::fill_n(Top(panel), panel.width, kMinusInfinity);
    std::fill(Total(panel), Out(panel) + out_lines * panel.width, 0.0f);
  }

  // Turns products into scores. Returns whether it may have hidden a key.
  bool FinishScores(const Panel& panel, Range keys) {
    if (!defers_scale_) this->ScaleScores(panel, keys);
    if (tile_.softcap > 0) this->ApplySoftcap(panel, keys);
    return this->ApplyMasks(panel, keys);
  }

  template <int kVectors>
  HWY_NOINLINE Tops<kVectors> FindTops(const Panel& panel, int64_t count) const {
    const auto score = [&](int64_t j, int v) HWY_ATTR {
      return hn::Load(kFloats, scores_ + (j * kVectors + v) * kLanes);
    };
    Tops<kVectors> tops(panel);
    int64_t j = 0;
    for (; j + 4 <= count; j += 4) {
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; ++v)
        tops(hn::Max(hn::Max(score(j, v), score(j + 1, v)),
                     hn::Max(score(j + 2, v), score(j + 3, v))),
             v);
    }
    for (; j < count; ++j) {
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; ++v) tops(score(j, v), v);
    }
    return Tops<kVectors>(tops);  // A copy, since what is returned lives in memory.
  }

  // Replaces the scores by their weights under the new tops, after dropout, and gives the factor by
  // which earlier weights shrink. This needs little of the caches, so where tiles are stacked it
  // prefetches `later`, a line with each key.
  template <int kVectors>
  HWY_NOINLINE void Weigh(const Panel& panel, Range keys, const Tops<kVectors>& tops,
                          float* HWY_RESTRICT decay, std::span<const float> later = {}) {
    float* HWY_RESTRICT scores = scores_;
    const float unit = unit_;
    Vector top[kVectors], sum[kVectors];
    HWY_UNROLL(3)
    for (int v = 0; v < kVectors; ++v) {
      top[v] = tops.of[v];
      const Vector old_top = hn::Load(kFloats, Top(panel) + v * kLanes);
      hn::Store(top[v], kFloats, Top(panel) + v * kLanes);
      // A row that has seen no key must not compute -inf - -inf.
      top[v] = hn::IfThenZeroElse(hn::Eq(top[v], hn::Set(kFloats, kMinusInfinity)), top[v]);
      hn::Store(QuickExp(hn::Sub(old_top, top[v]), unit), kFloats, decay + v * kLanes);
      sum[v] = hn::Zero(kFloats);
    }
    for (int64_t j = 0; j < keys.size(); ++j, scores += kVectors * kLanes) {
      if (kMostStackedTiles > 1 && j * kLineFloats < std::ssize(later))
        __builtin_prefetch(&later[j * kLineFloats], 0, 2);
      Vector weights[kVectors];
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; ++v)
        weights[v] = hn::Sub(hn::Load(kFloats, scores + v * kLanes), top[v]);
      QuickExp(weights, unit);
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; ++v) {
        sum[v] = hn::Add(sum[v], weights[v]);
        hn::Store(weights[v], kFloats, scores + v * kLanes);
      }
    }
    HWY_UNROLL(3)
    for (int v = 0; v < kVectors; ++v) {
      float* at = Total(panel) + v * kLanes;
      hn::Store(hn::MulAdd(hn::Load(kFloats, at), hn::Load(kFloats, decay + v * kLanes), sum[v]),
                kFloats, at);
    }
    if (!tile_.dropout.is_on()) return;
    this->ChangeScores(panel, keys, [&](Vector weight, int64_t key, int64_t lane) HWY_ATTR {
      return hn::Mul(weight, this->Draw(panel, key, lane));
    });
  }

  // Merges a panel's result into the tile's state.
  void Fold(const Panel& panel) {
    Transpose(Out(panel), panel.width, RoundUp(tile_.value_dim, 4), panel.width, staging_,
              staging_pitch_);
    const int64_t row_bytes = tile_.value_dim * int64_t{sizeof(float)};
    this->ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) HWY_ATTR {
      const int64_t row = token * tile_.state_heads + head;
      float* out = tile_.out + row * tile_.value_dim;
      PrefetchLaterRow(out, row_bytes, row_bytes * tile_.state_heads);
      // A score that overflows gives NaN, as if it had been scaled at once.
      const float top = unit_ * Top(panel)[lane];
      FoldRow(top, top == INFINITY ? NAN : Total(panel)[lane], staging_ + lane * staging_pitch_,
              tile_.value_dim, tile_.lse[row], out);
    });
  }

  // Where scores are only ever hidden, the scale joins the exponential's own factor. They, and the
  // tops, are then in units of it.
  const bool defers_scale_;
  const float unit_;
};

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // RINGFOLD_KERNELS_CPU_SOFTMAX_INL_H_

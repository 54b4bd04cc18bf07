// The backward pass between its products. Highway includes this once for each instruction set.
//
// With weights P = exp(score - lse), after dropout P', a tile's five products are
//
//     score = Q K^T      dP = dout V^T      dS = scale * (P' * dP - P * dot(dout, out))
//     dq += dS K         dk += dS^T Q       dv += P'^T dout
//
// The first three have query rows in the lanes, as the forward pass does. The last two have the
// head in the lanes and sum over a panel's rows, so a panel also keeps Q and dout untransposed.

#if defined(RINGFOLD_KERNELS_CPU_DERIVATIVES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RINGFOLD_KERNELS_CPU_DERIVATIVES_INL_H_
#undef RINGFOLD_KERNELS_CPU_DERIVATIVES_INL_H_
#else
#define RINGFOLD_KERNELS_CPU_DERIVATIVES_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <cstring>

#include "hwy/highway.h"
#include "kernels/cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

inline void AddFloats(const float* from, int64_t count, float* to) {
  ForEachVector(count, [&](int64_t i, int64_t n) HWY_ATTR {
    StoreFloats(hn::Add(LoadFloats(from + i, n), LoadFloats(to + i, n)), to + i, n);
  });
}

// A panel's first lines: lse, dot(dout, out), and a taint, which is NaN for a row whose dout is not
// finite. dq follows. The arrays are the scores, dP, and the scores as the softcap left them.
inline constexpr int64_t kDerivativeLines = 3, kDerivativeArrays = 3;
inline float* Lse(const Panel& panel) { return panel.line(Panel::kOwnLines); }
inline float* Dot(const Panel& panel) { return panel.line(Panel::kOwnLines + 1); }
inline float* Taint(const Panel& panel) { return panel.line(Panel::kOwnLines + 2); }
inline float* Dq(const Panel& panel) { return panel.line(Panel::kOwnLines + kDerivativeLines); }
inline bool IsEmpty(const Panel& panel, int64_t lane) { return std::isinf(Lse(panel)[lane]); }

// `Kernel` adds products to PanelKernel. A hidden pair has P' = dS = 0, which must not meet a NaN.
// So the last three products take what is not finite in K, Q and dout as zero. A visible pair is
// NaN through its score or its row's taint.
template <typename Kernel>
class Derivatives : protected Kernel {
 protected:
  using Kernel::block_keys_, Kernel::scores_, Kernel::staging_, Kernel::staging_pitch_,
      Kernel::tile_;

  Derivatives(const Tile& tile, auto room) : Kernel(tile, room) {}

  float* Slopes() const { return scores_ + this->score_floats_; }

  void Begin(const Panel& panel, int64_t dq_lines) const {
    this->MarkRows(panel);
    std::fill_n(Lse(panel), panel.width, kMinusInfinity);
    std::fill(Dot(panel), Dq(panel) + dq_lines * panel.width, 0.0f);
    // amx::Matrix needs a NaN without a payload.
    const auto plain = [](float x) { return std::isnan(x) ? NAN : x; };
    this->ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) {
      float lse = 0;
      std::memcpy(&lse, tile_.lses.At(token, head), sizeof(lse));
      if (std::isinf(lse)) return;
      Lse(panel)[lane] = plain(tile_.mask.BiasOf(token, head).Relative(lse, tile_.lse_unit));
      Dot(panel)[lane] = plain(tile_.lse[token * tile_.state_heads + head]);
    });
  }

  // Turns the scores, which are scaled, into P', and dP, which Slopes() holds, into dS. Meanwhile
  // it prefetches two cache lines for each vector, from `ahead` on.
  void Differentiate(const Panel& panel, Range keys, const float* ahead) {
    if (tile_.softcap > 0) {
      this->ApplySoftcap(panel, keys);
      std::copy_n(scores_, keys.size() * panel.width, Capped());
    }
    this->ApplyMasks(panel, keys);
    tile_.softcap == 0 && !tile_.dropout.is_on() ? Weigh<true>(panel, keys, ahead)
                                                 : Weigh<false>(panel, keys, ahead);
  }

  // Adds the block's dk and dv, of which each key has a row in `from`, to the tile's.
  void StoreKeyGradients(const float* from, int64_t pitch, int64_t dv_offset) const {
    for (int64_t key = block_keys_.begin; key < block_keys_.end; ++key, from += pitch) {
      float* to = tile_.gradients + (tile_.picks == nullptr
                                         ? key * tile_.gradient_stride
                                         : tile_.picks[key].gradient / SizeOf(DType::kFloat32));
      AddFloats(from, tile_.head_dim, to);
      AddFloats(from + dv_offset, tile_.value_dim, to + tile_.head_dim);
    }
  }

  void StoreQueryGradients(const Panel& panel) const {
    Transpose(Dq(panel), panel.width, RoundUp(tile_.head_dim, 4), panel.width, staging_,
              staging_pitch_);
    this->ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) HWY_ATTR {
      AddFloats(staging_ + lane * staging_pitch_, tile_.head_dim,
                tile_.out + (token * tile_.state_heads + head) * tile_.head_dim);
    });
  }

 private:
  float* Capped() const { return Slopes() + this->score_floats_; }

  template <bool kIsPlain>
  HWY_NOINLINE void Weigh(const Panel& panel, Range keys, const float* ahead) {
    float *HWY_RESTRICT scores = scores_, *HWY_RESTRICT slopes = Slopes();
    const float* capped = Capped();
    const Vector zero = hn::Zero(kFloats), scale = hn::Set(kFloats, tile_.scale);
    const int64_t width = panel.width;
    for (int64_t lane = 0; lane < width; lane += kLanes) {
      const Vector lse = hn::Load(kFloats, Lse(panel) + lane),
                   dot = hn::Load(kFloats, Dot(panel) + lane),
                   taint = hn::Load(kFloats, Taint(panel) + lane);
      const auto is_empty = hn::IsInf(lse);
      for (int64_t j = 0; j < keys.size(); ++j, ahead += 2 * kLineFloats) {
        __builtin_prefetch(ahead, 0, 2);
        __builtin_prefetch(ahead + kLineFloats, 0, 2);
        const int64_t at = j * width + lane;
        const Vector score = hn::Load(kFloats, scores + at);
        // A hidden key stays so even if the lse is NaN.
        const Vector weight =
            hn::IfThenZeroElse(hn::Or(is_empty, hn::Eq(score, hn::Set(kFloats, kMinusInfinity))),
                               QuickExp(hn::Sub(score, lse)));
        Vector kept = weight, slope = hn::Load(kFloats, slopes + at), factor = scale;
        if (!kIsPlain && tile_.dropout.is_on()) {
          const Vector draw = this->Draw(panel, keys.begin + j, lane);
          kept = hn::Mul(kept, draw);
          slope = hn::Mul(slope, draw);
        }
        if (!kIsPlain && tile_.softcap > 0) {
          const Vector tanh =
              hn::Div(hn::Load(kFloats, capped + at), hn::Set(kFloats, tile_.softcap));
          factor = hn::NegMulAdd(hn::Mul(tanh, tanh), scale, scale);
        }
        slope = hn::Mul(hn::Mul(weight, factor), hn::Sub(slope, dot));
        const auto is_hidden = hn::Eq(weight, zero);
        hn::Store(hn::IfThenZeroElse(is_hidden, hn::Add(kept, taint)), kFloats, scores + at);
        hn::Store(hn::IfThenZeroElse(is_hidden, slope), kFloats, slopes + at);
      }
    }
  }
};

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // RINGFOLD_KERNELS_CPU_DERIVATIVES_INL_H_

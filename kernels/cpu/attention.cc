// panels-inl.h explains the shapes.

#include "kernels/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <optional>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/panels-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {
namespace {

class Forward : PanelKernel {
 public:
  explicit Forward(const Tile& tile)
      : PanelKernel(tile, {.block_keys = kMostBlockKeys,
                           .key_floats = Pitch(tile.head_dim),
                           .strip_floats = Pitch(tile.value_dim),
                           .panel_lines = 2 + Pitch(tile.head_dim) + Pitch(tile.value_dim),
                           .score_arrays = 1}),
        defers_scale_(tile.softcap == 0 && tile.slopes == nullptr && tile.mask.data == nullptr &&
                      tile.scale > 1e-6f && tile.scale < 1e6f),
        unit_(defers_scale_ ? tile.scale : 1) {}

  void Run() {
    for (int64_t p = 0; p < panels_; ++p) {
      const Panel panel = PanelAt(p);
      MarkRows(panel);
      LoadPanel(panel, 0, tile_.head_dim, Queries(panel));
      std::fill_n(Top(panel), panel.width, kMinusInfinity);
      std::fill(Total(panel), Queries(panel), 0.0f);
    }
    ForEachBlock(
        [&](int64_t key) HWY_ATTR {
          LoadOperand(KeyAt(key), tile_.head_dim, BlockRow(key));
          Widen(ValueAt(key), tile_.value_dim, IntoStrips(key));
        },
        [&](const Panel& panel, Range keys) HWY_ATTR {
          WithVectors(panel.width, [&](auto vectors) HWY_ATTR { Attend<vectors>(panel, keys); });
        },
        [&] { values_are_finite_.reset(); });
    for (int64_t p = 0; p < panels_; ++p) Fold(PanelAt(p));
  }

 private:
  // The online softmax: the largest score so far, the sum of exp(score - top), and the output that
  // is to be divided by that.
  static float* Top(const Panel& panel) { return panel.line(Panel::kOwnLines); }
  static float* Total(const Panel& panel) { return panel.line(Panel::kOwnLines + 1); }
  static float* Out(const Panel& panel) { return panel.line(Panel::kOwnLines + 2); }
  float* Queries(const Panel& panel) const { return Out(panel) + value_pitch_ * panel.width; }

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

  bool ValuesAreFinite() {
    if (!values_are_finite_) {
      auto bad = hn::MaskFalse(kFloats);
      for (int64_t key = block_keys_.begin; key < block_keys_.end; ++key) {
        Widen(ValueAt(key), tile_.value_dim,
              [&](int64_t, Vector x) HWY_ATTR { bad = hn::Or(bad, hn::Not(hn::IsFinite(x))); });
      }
      values_are_finite_ = hn::AllFalse(kFloats, bad);
    }
    return *values_are_finite_;
  }

  // Folds the block into a panel.
  template <int kVectors>
  void Attend(const Panel& panel, Range keys) {
    // Taking the maximum here saves a pass. It holds unless the scores
    // change, or the micro-kernel overran them.
    Tops<kVectors> tops = Score<kVectors>(Queries(panel), BlockRow(keys.begin), keys.size(),
                                          tile_.head_dim, scores_, Tops<kVectors>(panel));
    if (!defers_scale_) {
      ChangeScores(panel, keys, [scale = tile_.scale](Vector score, int64_t, int64_t) HWY_ATTR {
        return hn::Mul(score, hn::Set(kFloats, scale));
      });
    }
    if (tile_.softcap > 0) ApplySoftcap(panel, keys);
    const bool hides = ApplyMasks(panel, keys);
    if (hides || !defers_scale_ || keys.size() % kColumns != 0)
      tops = FindTops<kVectors>(panel, keys.size());

    HWY_ALIGN float decay[kVectors * kLanes];
    Softmax<kVectors>(panel, keys.size(), tops, decay);
    if (tile_.dropout.is_on()) {
      ChangeScores(panel, keys, [&](Vector weight, int64_t key, int64_t lane) HWY_ATTR {
        return hn::Mul(weight, Draw(panel, key, lane));
      });
    }
    // A hidden key has weight 0, but 0 times NaN is NaN.
    const auto accumulate = hides && !ValuesAreFinite()
                                ? &Forward::Accumulate<kVectors, Product::kSkipZeros>
                                : &Forward::Accumulate<kVectors, Product::kPlain>;
    (this->*accumulate)(scores_, keys, tile_.value_dim, decay, Out(panel));
  }

  template <int kVectors>
  HWY_NOINLINE Tops<kVectors> FindTops(const Panel& panel, int64_t count) const {
    Tops<kVectors> tops(panel);
    for (int64_t j = 0; j < count; ++j) {
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; ++v)
        tops(hn::Load(kFloats, scores_ + (j * kVectors + v) * kLanes), v);
    }
    return tops;
  }

  // Turns the scores into weights under the new tops, and gives the factor by which earlier weights
  // shrink.
  template <int kVectors>
  HWY_NOINLINE void Softmax(const Panel& panel, int64_t count, const Tops<kVectors>& tops,
                            float* HWY_RESTRICT decay) {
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
      hn::Store(ExpOfNonPositive(hn::Sub(old_top, top[v]), unit), kFloats, decay + v * kLanes);
      sum[v] = hn::Zero(kFloats);
    }
    for (int64_t j = 0; j < count; ++j) {
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; ++v) {
        float* at = scores + (j * kVectors + v) * kLanes;
        const Vector weight = ExpOfNonPositive(hn::Sub(hn::Load(kFloats, at), top[v]), unit);
        hn::Store(weight, kFloats, at);
        sum[v] = hn::Add(sum[v], weight);
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      float* at = Total(panel) + v * kLanes;
      hn::Store(hn::MulAdd(hn::Load(kFloats, at), hn::Load(kFloats, decay + v * kLanes), sum[v]),
                kFloats, at);
    }
  }

  void Fold(const Panel& panel) {
    Transpose(Out(panel), panel.width, RoundUp(tile_.value_dim, 4), panel.width, staging_,
              staging_pitch_);
    const int64_t row_bytes = tile_.value_dim * int64_t{sizeof(float)};
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) HWY_ATTR {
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
  std::optional<bool> values_are_finite_;  // Of the block. Found when first needed.
};

}  // namespace

void AttendTile(const Tile& tile) { Forward(tile).Run(); }

const char* InstructionSet() { return hwy::TargetName(HWY_TARGET); }

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfold::cpu {

HWY_EXPORT(AttendTile);
HWY_EXPORT(InstructionSet);

void AttendTile(const Tile& tile) { HWY_DYNAMIC_DISPATCH(AttendTile)(tile); }

const char* InstructionSet() { return HWY_DYNAMIC_DISPATCH(InstructionSet)(); }

}  // namespace ringfold::cpu
#endif

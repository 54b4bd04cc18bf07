// With weights P = exp(score - lse), after dropout P', a tile's five products are
//
//     score = Q K^T      dP = dout V^T      dS = scale * (P' * dP - P * dot(dout, out))
//     dq += dS K         dk += dS^T Q       dv += P'^T dout
//
// The first three have query rows in the lanes, as the forward pass does. The last two have the
// head in the lanes and sum over a panel's rows, so a panel also keeps Q and dout untransposed.

#include "kernels/cpu/gradients.h"

#include <algorithm>
#include <cmath>
#include <cstring>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gradients.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/panels-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

void AddFloats(const float* from, int64_t count, float* to) {
  ForEachVector(count, [&](int64_t i, int64_t n) HWY_ATTR {
    StoreFloats(hn::Add(LoadFloats(from + i, n), LoadFloats(to + i, n)), to + i, n);
  });
}

namespace {

// A block should take well under L2, which is at least 1 MiB on most processors with AVX-512.
constexpr int64_t kBlockKeys = HWY_TARGET <= HWY_AVX3 ? 128 : 64;

class Backward : PanelKernel {
 public:
  explicit Backward(const Tile& tile)
      : PanelKernel(tile, {.block_keys = kBlockKeys,
                           .key_floats = 2 * Pitch(tile.head_dim) + 2 * Pitch(tile.value_dim),
                           .strip_floats = Pitch(tile.head_dim),
                           .panel_lines = 3 + 3 * Pitch(tile.head_dim) + 2 * Pitch(tile.value_dim) +
                                          kLineFloats,
                           .score_arrays = 3}),
        both_(head_pitch_ + value_pitch_),
        row_pitch_(both_ | kLineFloats) {}

  void Run() {
    for (int64_t p = 0; p < panels_; ++p) Load(PanelAt(p));
    // A key's row of the block: K and V as operands, and then dk and dv. The strips hold K.
    ForEachBlock(
        [&](int64_t key) HWY_ATTR {
          float* to = BlockRow(key);
          LoadOperand(KeyAt(key), tile_.head_dim, to);
          LoadOperand(ValueAt(key), tile_.value_dim, to + head_pitch_);
          std::fill_n(to + both_, both_, 0.0f);
          WidenFinite(KeyAt(key), tile_.head_dim, IntoStrips(key));
        },
        [&](const Panel& panel, Range keys) HWY_ATTR {
          WithVectors(panel.width, [&](auto vectors) HWY_ATTR { Attend<vectors>(panel, keys); });
        },
        [&]() HWY_ATTR { StoreKeyGradients(); });
    for (int64_t p = 0; p < panels_; ++p) StoreQueryGradients(PanelAt(p));
  }

 private:
  static float* Lse(const Panel& panel) { return panel.line(Panel::kOwnLines); }
  static float* Dot(const Panel& panel) { return panel.line(Panel::kOwnLines + 1); }
  // NaN for a row whose dout is not finite, else 0.
  static float* Taint(const Panel& panel) { return panel.line(Panel::kOwnLines + 2); }
  static float* Dq(const Panel& panel) { return panel.line(Panel::kOwnLines + 3); }
  float* Queries(const Panel& panel) const { return Dq(panel) + head_pitch_ * panel.width; }
  float* Douts(const Panel& panel) const { return Queries(panel) + head_pitch_ * panel.width; }
  // [row][q and dout]
  float* Rows(const Panel& panel) const { return Douts(panel) + value_pitch_ * panel.width; }

  // A hidden pair has P' = dS = 0, which must not meet a NaN. So this zeroes what is not finite,
  // and returns whether all was. A visible pair is NaN through its score or its row's taint.
  template <typename Put>
  HWY_INLINE bool WidenFinite(const std::byte* from, int64_t size, Put put) const {
    bool is_finite = true;
    Widen(from, size, [&](int64_t d, Vector x) HWY_ATTR {
      const auto lanes = hn::IsFinite(x);
      put(d, hn::IfThenElseZero(lanes, x));
      is_finite &= hn::AllTrue(kFloats, lanes);
    });
    return is_finite;
  }

  void Load(const Panel& panel) {
    MarkRows(panel);
    LoadPanel(panel, 0, tile_.head_dim, Queries(panel));
    LoadPanel(panel, tile_.query_row.dout, tile_.value_dim, Douts(panel));
    std::fill_n(Lse(panel), panel.width, kMinusInfinity);
    std::fill(Dot(panel), Queries(panel), 0.0f);
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) HWY_ATTR {
      const std::byte* row = QueryRowAt(token, head);
      float lse = 0, *to = Rows(panel) + lane * row_pitch_;
      std::memcpy(&lse, row + tile_.query_row.lse, sizeof(lse));
      if (std::isinf(lse)) {
        std::fill_n(to, both_, 0.0f);
        return;
      }
      Lse(panel)[lane] = lse * tile_.lse_unit;
      Dot(panel)[lane] = tile_.lse[token * tile_.state_heads + head];
      WidenFinite(row, tile_.head_dim, IntoRow(to));
      if (!WidenFinite(row + tile_.query_row.dout, tile_.value_dim, IntoRow(to + head_pitch_)))
        Taint(panel)[lane] = NAN;
    });
  }

  template <int kVectors>
  void Attend(const Panel& panel, Range keys) {
    float *first = BlockRow(keys.begin), *slopes = scores_ + score_floats_,
          *capped = slopes + score_floats_;
    const int64_t count = keys.size();
    Score<kVectors>(Queries(panel), first, count, tile_.head_dim, scores_,
                    [scale = tile_.scale](Vector score, int)
                        HWY_ATTR { return hn::Mul(score, hn::Set(kFloats, scale)); });
    Score<kVectors>(Douts(panel), first + head_pitch_, count, tile_.value_dim, slopes,
                    [](Vector slope, int) HWY_ATTR { return slope; });
    if (tile_.softcap > 0) {
      ApplySoftcap(panel, keys);
      std::copy_n(scores_, count * panel.width, capped);
    }
    ApplyMasks(panel, keys);
    const bool is_plain = tile_.softcap == 0 && !tile_.dropout.is_on();
    is_plain ? Differentiate<kVectors, true>(panel, keys, slopes, capped)
             : Differentiate<kVectors, false>(panel, keys, slopes, capped);
    for (float* array : {scores_, slopes})
      std::fill(array + count * panel.width, array + RoundUp(count, kColumns) * panel.width, 0.0f);

    HWY_ALIGN float ones[kVectors * kLanes];
    std::ranges::fill(ones, 1.0f);
    Accumulate<kVectors, Product::kPlain>(slopes, keys, tile_.head_dim, ones, Dq(panel));
    AddToKeys<kVectors>(panel, slopes, count, 0, tile_.head_dim, first + both_);
    AddToKeys<kVectors>(panel, scores_, count, head_pitch_, tile_.value_dim, first + both_);
  }

  // Turns the scores into P', and dP, which `slopes` holds, into dS.
  template <int kVectors, bool kIsPlain>
  HWY_NOINLINE void Differentiate(const Panel& panel, Range keys, float* HWY_RESTRICT slopes,
                                  const float* capped) {
    float* HWY_RESTRICT scores = scores_;
    const Vector zero = hn::Zero(kFloats), scale = hn::Set(kFloats, tile_.scale);
    // This loop needs nothing from beyond L2, so it fetches what AddToKeys will.
    const float* ahead = Rows(panel);
    for (int v = 0; v < kVectors; ++v) {
      const Vector lse = hn::Load(kFloats, Lse(panel) + v * kLanes),
                   dot = hn::Load(kFloats, Dot(panel) + v * kLanes),
                   taint = hn::Load(kFloats, Taint(panel) + v * kLanes);
      const auto is_empty = hn::IsInf(lse);
      for (int64_t j = 0; j < keys.size(); ++j, ahead += 2 * kLineFloats) {
        __builtin_prefetch(ahead, 0, 2);
        __builtin_prefetch(ahead + kLineFloats, 0, 2);
        const int64_t at = (j * kVectors + v) * kLanes;
        const Vector weight = hn::IfThenZeroElse(
            is_empty, ExpOfNonPositive(hn::Sub(hn::Load(kFloats, scores + at), lse)));
        Vector kept = weight, slope = hn::Load(kFloats, slopes + at), factor = scale;
        if (!kIsPlain && tile_.dropout.is_on()) {
          const Vector draw = Draw(panel, keys.begin + j, v * kLanes);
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

  // to[key][offset + d] += the sum over the rows of weights[key][row] * Rows[row][offset + d].
  template <int kVectors>
  HWY_NOINLINE void AddToKeys(const Panel& panel, const float* weights, int64_t count,
                              int64_t offset, int64_t size, float* HWY_RESTRICT to) const {
    constexpr int64_t kWidth = kVectors * kLanes;
    const Strides strides{row_pitch_, 1, kWidth};
    const int64_t pitch = block_pitch_, depth = panel.rows.size();
    for (int64_t d = offset, step = 0; d < offset + size; d += step) {
      // Four vectors go as two and two, since one alone cannot keep the multipliers busy.
      const int64_t left = CeilDiv(offset + size - d, kLanes);
      step = (left == 4 ? 2 : std::min<int64_t>(left, 3)) * kLanes;
      WithVectors(step, [&](auto vectors) HWY_ATTR {
        for (int64_t j = 0; j < count; j += kColumns) {
          Multiply<vectors, Product::kPlain>(Rows(panel) + d, weights + j * kWidth, depth, strides,
                                             [&](int c, int v, Vector sum) HWY_ATTR {
                                               float* at = to + (j + c) * pitch + d + v * kLanes;
                                               hn::Store(hn::Add(hn::Load(kFloats, at), sum),
                                                         kFloats, at);
                                             });
        }
      });
    }
  }

  void StoreKeyGradients() const {
    for (int64_t key = block_keys_.begin; key < block_keys_.end; ++key) {
      float* to = tile_.gradients + key * tile_.gradient_stride;
      AddFloats(BlockRow(key) + both_, tile_.head_dim, to);
      AddFloats(BlockRow(key) + both_ + head_pitch_, tile_.value_dim, to + tile_.head_dim);
    }
  }

  void StoreQueryGradients(const Panel& panel) const {
    Transpose(Dq(panel), panel.width, RoundUp(tile_.head_dim, 4), panel.width, staging_,
              staging_pitch_);
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) HWY_ATTR {
      AddFloats(staging_ + lane * staging_pitch_, tile_.head_dim,
                tile_.out + (token * tile_.state_heads + head) * tile_.head_dim);
    });
  }

  const int64_t both_, row_pitch_;
};

}  // namespace

void BackwardTile(const Tile& tile) { Backward(tile).Run(); }

float DotOfRow(const Problem& problem, const std::byte* row) {
  const QueryRow layout = problem.query_row();
  Vector sum = hn::Zero(kFloats);
  WithElement(problem.dtype, [&]<typename Dout>(Dout*) HWY_ATTR {
    WithElement(problem.out_dtype, [&]<typename Out>(Out*) HWY_ATTR {
      ForEachVector(problem.value_dim, [&](int64_t d, int64_t n) HWY_ATTR {
        sum = hn::MulAdd(LoadFloats(reinterpret_cast<const Dout*>(row + layout.dout) + d, n),
                         LoadFloats(reinterpret_cast<const Out*>(row + layout.out) + d, n), sum);
      });
    });
  });
  return hn::ReduceSum(kFloats, sum);
}

void RoundFloats(const float* from, int64_t count, DType dtype, std::byte* to) {
  WithElement(dtype, [&]<typename T>(T*) HWY_ATTR {
    ForEachVector(count, [&](int64_t i, int64_t n) HWY_ATTR {
      StoreFloats(LoadFloats(from + i, n), reinterpret_cast<T*>(to) + i, n);
    });
  });
}

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfold::cpu {

HWY_EXPORT(BackwardTile);
HWY_EXPORT(DotOfRow);
HWY_EXPORT(AddFloats);
HWY_EXPORT(RoundFloats);

void BackwardTile(const Tile& tile) { HWY_DYNAMIC_DISPATCH(BackwardTile)(tile); }

float DotOfRow(const Problem& problem, const std::byte* row) {
  return HWY_DYNAMIC_DISPATCH(DotOfRow)(problem, row);
}

void AddFloats(const float* from, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(AddFloats)(from, count, to);
}

void RoundFloats(const float* from, int64_t count, DType dtype, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(RoundFloats)(from, count, dtype, to);
}

}  // namespace ringfold::cpu
#endif

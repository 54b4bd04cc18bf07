// A panel's products on AMX, for inputs of type T.

#include "hwy/highway.h"

#if HWY_TARGET == HWY_AVX3_SPR && !defined(RINGFOLD_KERNELS_CPU_AMX_PRODUCTS_INL_H_)
#define RINGFOLD_KERNELS_CPU_AMX_PRODUCTS_INL_H_

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/amx-inl.h"
#include "kernels/cpu/amx.h"
#include "kernels/cpu/panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

using amx::kStep;

// Inputs are exact. Weights keep 16 bits, which is more than float16 has, or all for float32.
template <typename T>
using AmxInput = amx::Matrix<sizeof(T) == 4 ? 3 : (std::is_same_v<T, hwy::float16_t> ? 2 : 1)>;
template <typename T>
using AmxWeights = amx::Matrix<sizeof(T) == 4 ? 3 : 2, sizeof(T) != 4>;

// A row's elements from `d` on, with zeros past its end. A null row has only zeros.
template <typename T>
HWY_INLINE Vector ElementsAt(const std::byte* row, int64_t size, int64_t d) {
  if (row == nullptr || d >= size) return hn::Zero(kFloats);
  return LoadFloats(reinterpret_cast<const T*>(row) + d, std::min(size - d, kLanes));
}

// Cutting a block into pieces pays only if enough rows use it, and its heads fill most of a step.
inline bool SuitsAmx(const Tile& tile) {
  return tile.tokens * tile.heads >= kLanes * SizeOf(tile.dtype) &&
         tile.head_dim + tile.value_dim > kStep && HasAmx();
}

class AmxKernel : protected PanelKernel {
 protected:
  static constexpr int64_t kMostPanelRows = 96;

  AmxKernel(const Tile& tile, Room room) : PanelKernel(tile, InSteps(room)) {}

  // Each lane's row of a tensor. It is null past the last row.
  std::array<const std::byte*, kMostPanelRows> RowsOf(const Panel& panel,
                                                      const Strided& from) const {
    std::array<const std::byte*, kMostPanelRows> rows = {};
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) {
      rows[lane] = from.At(token, head);
    });
    return rows;
  }

  // Those vectors, as [row][d] for the right.
  template <typename T>
  HWY_NOINLINE void LoadPanel(const Panel& panel, const Strided& from, int64_t size,
                              AmxInput<T> to) {
    const auto rows = RowsOf(panel, from);
    Cut<T>(to, panel.width, size, [&](int64_t lane, int64_t d) HWY_ATTR {
      if (d == 0 && rows[lane] != nullptr)
        PrefetchLaterRow(rows[lane], size * element_bytes_, from.token_stride);
      return ElementsAt<T>(rows[lane], size, d);
    });
    to.ChangeSides(panel.width, size);
  }

  // The block's keys or values, as [key][d] for the left.
  template <typename T>
  HWY_NOINLINE void LoadKeys(const Strided& from, int64_t size, AmxInput<T> to) {
    const auto rows = BlockRows(from);
    const bool are_keys = &from == &tile_.key_rows;
    Cut<T>(to, block_keys_.size(), size, [&](int64_t j, int64_t d) HWY_ATTR {
      if (d == 0 && are_keys) PrefetchLaterKey(block_keys_.begin + j);
      return ElementsAt<T>(rows[j], size, d);
    });
  }

  // Likewise as [d][key]. A hidden key has weight 0, but 0 times NaN is NaN. So an element that is
  // not finite becomes zero, and its key is given to on_non_finite.
  template <typename T, typename OnNonFinite>
  HWY_NOINLINE void LoadTransposedKeys(const Strided& from, int64_t size, AmxInput<T> to,
                                       OnNonFinite on_non_finite) const {
    const auto rows = BlockRows(from);
    const int64_t count = block_keys_.size();
    to.FillAcross(size, count, [&](int64_t j, int64_t d) HWY_ATTR {
      return OnlyFinite(ElementsAt<T>(j < count ? rows[j] : nullptr, size, d),
                        [&] { on_non_finite(block_keys_.begin + j); });
    });
    to.ChangeSides(size, count);
  }

  // from[key][row], as [row][key] for the right.
  template <typename Weights>
  static HWY_NOINLINE void LoadWeights(const Panel& panel, int64_t count, const float* from,
                                       Weights to) {
    to.FillAcross(panel.width, count, [=, width = panel.width](int64_t j, int64_t lane) HWY_ATTR {
      return j < count ? hn::Load(kFloats, from + j * width + lane) : hn::Zero(kFloats);
    });
  }

  // A whole product, to[m * pitch + n], for m < height in whole steps and n < width in whole
  // vectors.
  template <amx::Sums kSums, typename Left, typename Right>
  HWY_NOINLINE void Multiply(Left left, int64_t height, Right right, int64_t width, int64_t depth,
                             float* to, int64_t pitch) {
    for (int64_t n = 0; n < width; n += kStep) {
      WithVectors<2>(width - n, [&](auto vectors) HWY_ATTR {
        for (int64_t m = 0; m < height; m += kStep) {
          PrefetchNextBlock();
          amx::Multiply<vectors, kSums>(left.From(m, 0), right.From(n, 0), depth,
                                        to + m * pitch + n, pitch);
        }
      });
    }
  }

  // What LoadPanel and LoadKeys were given.
  struct Source {
    const Strided &rows, &keys;
    int64_t size;
  };

  // to[key][row] = dot(the row's vector, the key's).
  template <typename T>
  void Score(const Panel& panel, Range keys, AmxInput<T> rows, AmxInput<T> block, Source source,
             float* to) {
    Multiply<amx::Sums::kReplace>(block.From(keys.begin - block_keys_.begin, 0), keys.size(), rows,
                                  panel.width, source.size, to, panel.width);
    if (has_cut_infinity_) MendScores<T>(panel, keys, source, to);
  }

 private:
  // `from` is the tile's keys, or its values.
  const std::byte* RowAt(const Strided& from, int64_t key) const {
    return &from == &tile_.key_rows ? KeyAt(key) : ValueAt(key);
  }
  std::array<const std::byte*, kMostBlockKeys> BlockRows(const Strided& from) const {
    std::array<const std::byte*, kMostBlockKeys> rows{};
    for (int64_t j = 0; j < block_keys_.size(); ++j) rows[j] = RowAt(from, block_keys_.begin + j);
    return rows;
  }

  template <typename T, typename Get>
  HWY_INLINE void Cut(AmxInput<T> to, int64_t width, int64_t depth, Get get) {
    auto is_infinite = hn::MaskFalse(kFloats);
    to.FillAlong(width, depth, [&](int64_t i, int64_t d) HWY_ATTR {
      const Vector x = get(i, d);
      is_infinite = hn::Or(is_infinite, hn::IsInf(x));
      return x;
    });
    if constexpr (!std::is_same_v<T, hwy::bfloat16_t>)
      has_cut_infinity_ |= !hn::AllFalse(kFloats, is_infinite);
  }

  // An infinite score may be capped, or hide its key. So this redoes the NaNs on the vector units.
  template <typename T>
  HWY_NOINLINE void MendScores(const Panel& panel, Range keys, Source source, float* scores) const {
    const auto rows = RowsOf(panel, source.rows);
    for (int64_t key = keys.begin; key < keys.end; ++key, scores += panel.width) {
      const std::byte* vector = RowAt(source.keys, key);
      for (int64_t lane = 0; lane < panel.rows.size(); ++lane) {
        if (!std::isnan(scores[lane]) || IsHidden(key)) continue;
        Vector sum = hn::Zero(kFloats);
        for (int64_t d = 0; d < source.size; d += kLanes) {
          sum = hn::MulAdd(ElementsAt<T>(rows[lane], source.size, d),
                           ElementsAt<T>(vector, source.size, d), sum);
        }
        scores[lane] = hn::ReduceSum(kFloats, sum);
      }
    }
  }

  static Room InSteps(Room room) {
    room.columns = room.key_multiple = kStep;
    return room;
  }

  const amx::Registers registers_;
  bool has_cut_infinity_ = false;
};

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // RINGFOLD_KERNELS_CPU_AMX_PRODUCTS_INL_H_

// What the forward and backward kernels share: the walk over a tile, and its masks. Highway
// includes this once for each instruction set.
//
// Vector lanes hold query rows, a row being one token and head. A *panel* is a few vectors of rows.
// With Q and the output transposed, both products have one form, a panel times a key's elements:
//
//     scores[key][row] = sum over d   of queries[d][row]  * K[key][d]
//     out[d][row]     += sum over key of weights[key][row] * V[key][d]
//
// So the softmax needs no step across lanes, and heads that share a KV head are simply more rows.
// The products themselves are in products-inl.h for the vector units, and in amx_products-inl.h for
// AMX.
//
// Keys come in blocks of 64 to 256. A block is converted once, and then used by all the tile's
// panels, so loading it costs a few hundredths of the arithmetic, or a tenth on AMX. A panel's
// scores stay in or near L1, and the block and the panels in L2. Each panel visits only the keys
// that the band lets it see. The next block is prefetched a few cache lines at a time, since a
// burst is dropped by some processors and stalls others.

#if defined(RINGFOLD_KERNELS_CPU_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RINGFOLD_KERNELS_CPU_PANELS_INL_H_
#undef RINGFOLD_KERNELS_CPU_PANELS_INL_H_
#else
#define RINGFOLD_KERNELS_CPU_PANELS_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <bitset>
#include <cstring>
#include <utility>

#include "engine/base/util.h"
#include "hwy/aligned_allocator.h"
#include "hwy/highway.h"
#include "kernels/cpu/mask-inl.h"
#include "kernels/cpu/tile.h"
#include "kernels/cpu/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

inline constexpr int64_t kMostBlockKeys = 256;
// How many of a block's last panels prefetch the next. On Zen 4, lines that come earlier have left
// L2 again by the time they are wanted.
inline constexpr int64_t kPrefetchingPanels = HWY_TARGET == HWY_AVX3_ZEN4 ? 2 : INT32_MAX;
// Where AVX2 is the best set, L2 seldom holds even one tile's rows. Zen 3 reads them from L3 at no
// loss, and gains two hundredths from loading keys less often.
inline constexpr int64_t kMostStackedTiles = HWY_TARGET == HWY_AVX2 ? 4 : 1;
inline constexpr int64_t kLineFloats = 16, kLineBytes = 64, kTokensAhead = 4;

inline int64_t Pitch(int64_t size) { return RoundUp(size, kLineFloats); }

// A head's rows lie a token apart, which is too far for the processor to foresee. So a loop that
// reads one asks for that of a later token.
HWY_INLINE void PrefetchLaterRow(const void* row, int64_t bytes, int64_t token_bytes) {
  const std::byte* later = static_cast<const std::byte*>(row) + kTokensAhead * token_bytes;
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(later + at);
}

// Calls `visit` with the number of vectors that `floats` take, as a constant.
template <int kMost, typename Visitor>
HWY_INLINE void WithVectors(int64_t floats, Visitor visit) {
  if constexpr (kMost > 1) {
    if (floats <= (kMost - 1) * kLanes) return WithVectors<kMost - 1>(floats, visit);
  }
  visit(std::integral_constant<int, kMost>());
}

// Zeroes the lanes that are not finite, and calls on_any if there is one.
template <typename OnAny>
HWY_INLINE Vector OnlyFinite(Vector x, OnAny on_any) {
  const auto is_finite = hn::IsFinite(x);
  if (HWY_LIKELY(hn::AllTrue(kFloats, is_finite))) return x;
  on_any();
  return hn::IfThenElseZero(is_finite, x);
}

// Each array's last axis has `width` lanes.
struct Panel {
  Range rows;
  Range tokens;
  int64_t width;
  float* memory;

  enum Line : uint8_t { kToken, kSlope, kLateOffset, kDrawLow, kDrawHigh, kOwnLines };
  float* line(int64_t index) const { return memory + index * width; }
};

// Walks a tile's blocks and panels, and turns them into masked scores.
class PanelKernel {
 protected:
  // A kernel's shapes and needs.
  struct Room {
    int64_t panel_rows, block_keys;
    int64_t columns = 1;       // A product takes this many keys, or elements of a value, at a time.
    int64_t key_multiple = 1;  // Of the first key that a panel visits in a block.
    int64_t block_floats, panel_lines, score_arrays;
  };

  PanelKernel(const Tile& tile, Room room)
      : tile_(tile),
        room_(room),
        rows_(tile.tokens * tile.heads),
        panels_(CeilDiv(rows_, room.panel_rows)),
        staging_pitch_(std::max({Pitch(tile.head_dim), Pitch(tile.value_dim), room.block_keys})),
        // A product may overrun the last key.
        score_floats_((room.block_keys + room.columns) * room.panel_rows),
        panel_floats_((Panel::kOwnLines + room.panel_lines) * room.panel_rows) {
    const int64_t scores = (1 + room.score_arrays) * score_floats_,
                  staging = room.panel_rows * staging_pitch_;
    block_ = Scratch(room.block_floats + scores + staging + panels_ * panel_floats_);
    addends_ = block_ + room.block_floats;
    scores_ = addends_ + score_floats_;
    staging_ = addends_ + scores;
    panel_memory_ = staging_ + staging;
  }

  Panel PanelAt(int64_t index) const {
    const Range rows{index * room_.panel_rows, std::min(rows_, (index + 1) * room_.panel_rows)};
    return {rows,
            {rows.begin / tile_.heads, CeilDiv(rows.end, tile_.heads)},
            RoundUp(rows.size(), kLanes),
            panel_memory_ + index * panel_floats_};
  }

  // Calls visit(lane, token, head) for each of the panel's rows.
  template <typename Visitor>
  HWY_INLINE void ForEachRow(const Panel& panel, Visitor visit) const {
    int64_t token = panel.tokens.begin, head = panel.rows.begin - token * tile_.heads;
    for (int64_t lane = 0; lane < panel.rows.size(); ++lane) {
      visit(lane, token, head);
      if (++head == tile_.heads) {
        head = 0;
        ++token;
      }
    }
  }

  // Fills the lines that masks and dropout read.
  void MarkRows(const Panel& panel) const {
    std::fill(panel.line(0), panel.line(Panel::kOwnLines), 0.0f);
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) {
      panel.line(Panel::kToken)[lane] = static_cast<float>(token);
      if (tile_.slopes != nullptr) panel.line(Panel::kSlope)[lane] = tile_.slopes[head];
      panel.line(Panel::kLateOffset)[lane] = tile_.mask.BiasOf(token, head).late();
      if (!tile_.dropout.is_on()) return;
      const uint64_t key =
          tile_.dropout.RowKey(tile_.sequence, tile_.first_head + head, tile_.first_query + token);
      panel.line(Panel::kDrawLow)[lane] = std::bit_cast<float>(static_cast<uint32_t>(key));
      panel.line(Panel::kDrawHigh)[lane] = std::bit_cast<float>(static_cast<uint32_t>(key >> 32));
    });
  }

  HWY_INLINE const std::byte* KeyAt(int64_t key) const {
    return tile_.picks == nullptr ? tile_.key_rows.At(key)
                                  : tile_.key_rows.data + tile_.picks[key].key;
  }
  HWY_INLINE const std::byte* ValueAt(int64_t key) const {
    return tile_.picks == nullptr ? tile_.value_rows.At(key)
                                  : tile_.value_rows.data + tile_.picks[key].value;
  }

  // Calls put(d, the elements from d on as floats), with zeros past the end.
  template <typename Put>
  HWY_INLINE void Widen(const std::byte* from, int64_t size, Put put) const {
    WithElement(tile_.dtype, [&]<typename T>(T*) HWY_ATTR {
      ForEachVector(size, [&](int64_t d, int64_t count) HWY_ATTR {
        put(d, LoadFloats(reinterpret_cast<const T*>(from) + d, count));
      });
    });
  }

  // For each block that is not wholly hidden: calls load(), then visit(panel, keys) for each panel
  // and the keys that it may see, and then end().
  template <typename Load, typename Visit, typename End>
  HWY_INLINE void ForEachBlock(Load load, Visit visit, End end) {
    for (int64_t first = 0; first < tile_.keys; first += room_.block_keys) {
      if (!BeginBlock(BlockAt(first))) continue;
      load();
      const Range next = BlockAt(first + room_.block_keys);
      const Range seeing =
          tile_.band.QueriesSeeing({0, tile_.tokens}, tile_.PositionsOf(block_keys_));
      const Range active{seeing.begin * tile_.heads / room_.panel_rows,
                         CeilDiv(seeing.end * tile_.heads, room_.panel_rows)};
      const Range late = Intersect(active, {active.end - kPrefetchingPanels, active.end});
      const int64_t products = CeilDiv(block_keys_.size() + tile_.value_dim, room_.columns);
      lines_ahead_ = CeilDiv(next.size() * CeilDiv(key_value_bytes_, kLineBytes),
                             std::max<int64_t>(1, late.size() * products));
      for (int64_t p = active.begin; p < active.end; ++p) {
        ahead_ = {p < late.begin ? Range{} : next.Part(p - late.begin, late.size())};
        const Panel panel = PanelAt(p);
        Range keys = tile_.KeysSeen(panel.tokens, block_keys_);
        if (keys.empty()) continue;
        keys.begin &= -room_.key_multiple;
        if (tile_.mask.data == nullptr || LoadAddends(panel, keys)) visit(panel, keys);
      }
      end();
    }
  }

  HWY_INLINE void PrefetchLaterKey(int64_t key) const {
    const int64_t later = std::min(key + kTokensAhead, tile_.keys - 1);
    PrefetchLaterRow(KeyAt(later), key_bytes_, 0);
    PrefetchLaterRow(ValueAt(later), key_value_bytes_ - key_bytes_, 0);
  }

  // Each product of `columns` calls this once.
  HWY_INLINE void PrefetchNextBlock() {
    auto [keys, offset] = ahead_;
    for (int64_t line = 0; line < lines_ahead_ && !keys.empty(); ++line) {
      const std::byte* row =
          offset < key_bytes_ ? KeyAt(keys.begin) : ValueAt(keys.begin) - key_bytes_;
      __builtin_prefetch(row + offset, 0, 2);
      offset += kLineBytes;
      if (offset < key_value_bytes_) continue;
      offset = 0;
      ++keys.begin;
    }
    ahead_ = {keys, offset};
  }

  // Whether the key mask hides this key of the block.
  bool IsHidden(int64_t key) const { return hidden_keys_[key - block_keys_.begin]; }

  // Replaces each vector of scores by change(scores, key, first lane).
  template <typename Change>
  HWY_INLINE void ChangeScores(const Panel& panel, Range keys, Change change) {
    float* at = scores_;
    const int64_t width = panel.width;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      for (int64_t lane = 0; lane < width; lane += kLanes, at += kLanes) {
        hn::Store(change(hn::Load(kFloats, at), key, lane), kFloats, at);
      }
    }
  }

  void ScaleScores(const Panel& panel, Range keys) {
    const Vector scale = hn::Set(kFloats, tile_.scale);
    ChangeScores(panel, keys,
                 [&](Vector s, int64_t, int64_t) HWY_ATTR { return hn::Mul(s, scale); });
  }

  void ApplySoftcap(const Panel& panel, Range keys) {
    ChangeScores(panel, keys,
                 [&](Vector s, int64_t, int64_t) HWY_ATTR { return Softcap(s, tile_.softcap); });
  }

  bool MayHide(const Panel& panel, Range keys) const {
    return !tile_.band.Covers(panel.tokens, tile_.PositionsOf(keys)) ||
           tile_.mask.data != nullptr || hidden_keys_.any() || tile_.has_patterns;
  }

  // All that comes after the softcap. Returns whether it may have hidden a key.
  bool ApplyMasks(const Panel& panel, Range keys) {
    const bool on_edge = !tile_.band.Covers(panel.tokens, tile_.PositionsOf(keys)),
               has_mask = tile_.mask.data != nullptr;
    if (tile_.slopes != nullptr) ApplyAlibi(panel, keys);
    if (has_mask) ApplyAddends(panel, keys);
    if (on_edge) ApplyBand(panel, keys);
    if (hidden_keys_.any()) ApplyKeyMask(panel, keys);
    const bool has_patterns = tile_.has_patterns && ApplyPatterns(panel, keys);
    return on_edge || has_mask || hidden_keys_.any() || has_patterns;
  }

  // Calls weigh(), which turns the scores into weights, and then makes each hidden key's -0. That
  // tells it from a visible key whose weight has underflowed, and whose NaN must reach the row.
  template <typename Weigh>
  void MarkHidden(const Panel& panel, Range keys, Weigh weigh) {
    const int64_t count = keys.size() * panel.width;
    std::copy_n(scores_, count, addends_);
    weigh();
    for (int64_t i = 0; i < count; ++i) {
      if (addends_[i] == kMinusInfinity) scores_[i] = -0.0f;
    }
  }

  // Dropout::Keeps for a vector of rows, as a factor: the boost, or 0.
  HWY_INLINE Vector Draw(const Panel& panel, int64_t key, int64_t lane) const {
    const hn::RebindToUnsigned<Floats> words;
    const auto mix = [&](auto x) HWY_ATTR {
      x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(words, Dropout::kFirstFactor));
      x = hn::Mul(hn::Xor(x, hn::ShiftRight<13>(x)), hn::Set(words, Dropout::kSecondFactor));
      return hn::Xor(x, hn::ShiftRight<16>(x));
    };
    const auto half = [&](Panel::Line line) HWY_ATTR {
      return hn::BitCast(words, hn::Load(kFloats, panel.line(line) + lane));
    };
    const auto position =
        hn::Set(words, static_cast<uint32_t>(tile_.first_key + tile_.PositionOf(key)));
    const auto draw =
        mix(hn::Add(mix(hn::Xor(position, half(Panel::kDrawLow))), half(Panel::kDrawHigh)));
    return hn::IfThenZeroElse(
        hn::RebindMask(kFloats, hn::Lt(draw, hn::Set(words, tile_.dropout.threshold))),
        hn::Set(kFloats, tile_.dropout.boost));
  }

  const Tile& tile_;
  const Room room_;
  const int64_t rows_, panels_, staging_pitch_, score_floats_;
  const int64_t element_bytes_ = SizeOf(tile_.dtype);
  float* block_ = nullptr;    // The kernel's own form of the block.
  float* scores_ = nullptr;   // [key][row], for one panel. The kernel's other such arrays follow.
  float* staging_ = nullptr;  // [row][...], on the way into or out of a transpose.
  Range block_keys_;

 private:
  // Lanes and columns past the ends compute on whatever is there, and are never read back.
  static float* Scratch(int64_t floats) {
    thread_local hwy::AlignedVector<float> memory;
    if (std::ssize(memory) < floats) memory.assign(floats, 0);
    return memory.data();
  }

  Range BlockAt(int64_t first) const {
    return Intersect({0, tile_.keys}, {first, first + room_.block_keys});
  }

  // Returns false if the key mask hides the whole block.
  bool BeginBlock(Range keys) {
    block_keys_ = keys;
    hidden_keys_.reset();
    for (int64_t j = 0; tile_.key_mask != nullptr && j < keys.size(); ++j) {
      const int64_t bit = tile_.first_key + tile_.PositionOf(keys.begin + j);
      hidden_keys_[j] = (tile_.key_mask[bit / 8] >> (bit % 8) & 1) == 0;
    }
    return std::cmp_less(hidden_keys_.count(), keys.size());
  }

  // key - token, which is exact because tiles are small.
  HWY_INLINE Vector Distance(const Panel& panel, int64_t key, int64_t lane) const {
    return hn::Sub(hn::Set(kFloats, static_cast<float>(tile_.PositionOf(key))),
                   hn::Load(kFloats, panel.line(Panel::kToken) + lane));
  }

  void ApplyAlibi(const Panel& panel, Range keys) {
    const Vector shift = hn::Set(kFloats, static_cast<float>(tile_.shift));
    ChangeScores(panel, keys, [&](Vector s, int64_t key, int64_t lane) HWY_ATTR {
      return hn::NegMulAdd(hn::Load(kFloats, panel.line(Panel::kSlope) + lane),
                           hn::Abs(hn::Sub(Distance(panel, key, lane), shift)), s);
    });
  }

  // Fills addends_ as [key][row]. Returns false if the dense mask hides every pair.
  bool LoadAddends(const Panel& panel, Range keys) {
    const Tile::Mask& mask = tile_.mask;
    const Vector hidden = hn::Set(kFloats, kMinusInfinity);
    auto is_seen = hn::MaskFalse(kFloats);
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) HWY_ATTR {
      const RowBias row = mask.BiasOf(token, head);
      const Vector floor = hn::Set(kFloats, row.Floor(mask.dtype == DType::kFloat16)),
                   early = hn::Set(kFloats, row.early());
      float* to = staging_ + lane * room_.block_keys;
      const int64_t count = mask.key_stride != 0 ? keys.size() : 1;
      const std::byte* elements = mask.data + token * mask.token_stride + head * mask.head_stride;
      const bool are_apart = tile_.PositionsOf(keys).size() > keys.size();
      alignas(double) std::byte picked[kMostBlockKeys * sizeof(double)];
      for (int64_t j = 0, size = SizeOf(mask.dtype); are_apart && j < count; ++j)
        std::memcpy(picked + j * size,
                    elements + tile_.PositionOf(keys.begin + j) * mask.key_stride, size);
      ReadBiases(mask.dtype,
                 are_apart ? picked : elements + tile_.PositionOf(keys.begin) * mask.key_stride,
                 count, [&](int64_t j, Vector bias) HWY_ATTR {
                   const auto stays =
                       hn::AndNot(hn::Le(bias, floor), hn::FirstN(kFloats, count - j));
                   is_seen = hn::Or(is_seen, stays);
                   hn::Store(hn::IfThenElse(stays, hn::Sub(bias, early), hidden), kFloats, to + j);
                 });
      std::fill(to + count, to + keys.size(), to[0]);
    });
    if (hn::AllFalse(kFloats, is_seen)) return false;
    std::fill(staging_ + panel.rows.size() * room_.block_keys,
              staging_ + panel.width * room_.block_keys, kMinusInfinity);
    Transpose(staging_, room_.block_keys, panel.width, RoundUp(keys.size(), 4), addends_,
              panel.width);
    return true;
  }

  void ApplyAddends(const Panel& panel, Range keys) {
    ChangeScores(panel, keys, [&](Vector s, int64_t key, int64_t lane) HWY_ATTR {
      const Vector addend = hn::Load(kFloats, addends_ + (key - keys.begin) * panel.width + lane);
      return hn::IfThenElse(
          hn::Eq(addend, hn::Set(kFloats, kMinusInfinity)), addend,
          hn::Sub(hn::Add(s, addend), hn::Load(kFloats, panel.line(Panel::kLateOffset) + lane)));
    });
  }

  void ApplyBand(const Panel& panel, Range keys) {
    const Vector lowest = hn::Set(kFloats, static_cast<float>(tile_.band.lowest));
    const Vector highest = hn::Set(kFloats, static_cast<float>(tile_.band.highest));
    ChangeScores(panel, keys, [&](Vector s, int64_t key, int64_t lane) HWY_ATTR {
      const Vector distance = Distance(panel, key, lane);
      return hn::IfThenElse(hn::And(hn::Ge(distance, lowest), hn::Le(distance, highest)), s,
                            hn::Set(kFloats, kMinusInfinity));
    });
  }

  // Returns whether any of the keys has one.
  bool ApplyPatterns(const Panel& panel, Range keys) {
    bool has_any = false;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      const uint8_t* pattern = tile_.picks[key].pattern;
      if (pattern == nullptr) continue;
      has_any = true;
      float* scores = scores_ + (key - keys.begin) * panel.width;
      ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t) {
        scores[lane] = pattern[token] != 0 ? scores[lane] : kMinusInfinity;
      });
    }
    return has_any;
  }

  void ApplyKeyMask(const Panel& panel, Range keys) {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      if (!IsHidden(key)) continue;
      std::fill_n(scores_ + (key - keys.begin) * panel.width, panel.width, kMinusInfinity);
    }
  }

  const int64_t panel_floats_;
  const int64_t key_bytes_ = tile_.head_dim * element_bytes_;
  const int64_t key_value_bytes_ = (tile_.head_dim + tile_.value_dim) * element_bytes_;
  float* addends_ = nullptr;  // [key][row], from the dense mask.
  float* panel_memory_ = nullptr;
  std::bitset<kMostBlockKeys> hidden_keys_;  // Those of the block that the key mask hides.
  // What this panel has yet to prefetch of the next block, and how much with each product.
  struct {
    Range keys;
    int64_t offset = 0;  // In the first key.
  } ahead_;
  int64_t lines_ahead_ = 0;
};

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // RINGFOLD_KERNELS_CPU_PANELS_INL_H_

// What the forward and backward kernels share. Highway includes this once for each instruction set.
//
// Shapes and memory traffic
//
// Vector lanes hold query rows, a row being one token and head. A *panel* is three vectors of
// rows. With Q and the output transposed, both products have one form, a panel times broadcast
// scalars:
//
//     scores[key][row] = sum over d   of queries[d][row]  * K[key][d]
//     out[d][row]     += sum over key of weights[key][row] * V[key][d]
//
// So one micro-kernel serves both, the softmax needs no step across lanes, any head size works
// without padding, and heads that share a KV head are simply more rows. The micro-kernel keeps 3
// by 4 vectors in registers (3 by 8 where there are 32), and does 12 multiply-adds for 7 loads.
//
// Keys come in blocks of 128 or 256. A block is converted to float32 once, and then used by all the
// tile's panels, so loading it costs a few hundredths of the arithmetic. Its values are cut into
// *strips* as wide as the micro-kernel, which then reads one stretch of memory. A panel's scores
// stay in or near L1, and the block and the panels in L2. Each panel visits only the keys that the
// band lets it see. The next block is prefetched a few cache lines for each micro-kernel, since a
// burst is dropped by some processors and stalls others.
//
// Where the processor can multiply pairs of bfloat16 (AVX-512 BF16), a pair takes a float's place
// in the products of two inputs, at twice the rate and with exact products. Weights stay in
// float32.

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
#include "kernels/cpu/tile.h"
#include "kernels/cpu/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

// Zen 4 reads scores from L2 at no loss, so it gains a hundredth from visiting panels less often.
inline constexpr int64_t kMostBlockKeys = HWY_TARGET == HWY_AVX3_ZEN4 ? 256 : 128;
// How many of a block's last panels prefetch the next. On Zen 4, lines that come earlier have left
// L2 again by the time they are wanted.
inline constexpr int64_t kPrefetchingPanels = HWY_TARGET == HWY_AVX3_ZEN4 ? 2 : INT32_MAX;
inline constexpr int kPanelVectors = 3;
inline constexpr int64_t kPanelRows = kPanelVectors * kLanes;
// The fallback takes the wide shape, so that every x86 machine tests both.
inline constexpr int kColumns = HWY_REGISTERS >= 32 || HWY_TARGET == HWY_SSE2 ? 8 : 4;
inline constexpr int64_t kLineFloats = 16, kLineBytes = 64;

// A head's rows lie a token apart, which is too far for the processor to foresee. So a loop that
// reads one asks for that of a later token.
HWY_INLINE void PrefetchLaterRow(const void* row, int64_t bytes, int64_t token_bytes) {
  constexpr int64_t kTokensAhead = 4;
  const std::byte* later = static_cast<const std::byte*>(row) + kTokensAhead * token_bytes;
  for (int64_t at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(later + at);
}

enum class Product : uint8_t {
  kPlain,
  kSkipZeros,  // A zero in the panel hides its scalar, even if that is NaN or infinite.
  kPairs,      // Each float is two bfloat16.
};

// Where a micro-kernel finds its operands: panel[i * panel_step] and scalars[i * step + c *
// column_step].
struct Strides {
  int64_t panel_step, step, column_step;
};

template <Product kProduct>
HWY_INLINE Vector MultiplyAdd(Vector row, Vector scalar, Vector sum) {
  if constexpr (kProduct == Product::kPairs) {
    return MulAddPairs(row, scalar, sum);
  } else if constexpr (kProduct == Product::kSkipZeros) {
    return hn::MulAdd(row, hn::IfThenZeroElse(hn::Eq(row, hn::Zero(kFloats)), scalar), sum);
  } else {
    return hn::MulAdd(row, scalar, sum);
  }
}

// The micro-kernel. Calls put(c, v, the sum over i < depth of panel[i][v] * scalars[i][c]).
template <int kVectors, Product kProduct, typename Put>
HWY_INLINE void Multiply(const float* HWY_RESTRICT panel, const float* HWY_RESTRICT scalars,
                         int64_t depth, Strides strides, Put put) {
  Vector sums[kColumns][kVectors];
  HWY_UNROLL(8)
  for (int c = 0; c < kColumns; ++c) {
    HWY_UNROLL(3)
    for (int v = 0; v < kVectors; ++v) sums[c][v] = hn::Zero(kFloats);
  }
  HWY_UNROLL(2)
  for (int64_t i = 0; i < depth; ++i, panel += strides.panel_step, scalars += strides.step) {
    Vector rows[kVectors];
    HWY_UNROLL(3)
    for (int v = 0; v < kVectors; ++v) rows[v] = hn::Load(kFloats, panel + v * kLanes);
    HWY_UNROLL(8)
    for (int c = 0; c < kColumns; ++c) {
      const Vector scalar = hn::Set(kFloats, scalars[c * strides.column_step]);
      HWY_UNROLL(3)
      for (int v = 0; v < kVectors; ++v)
        sums[c][v] = MultiplyAdd<kProduct>(rows[v], scalar, sums[c][v]);
    }
  }
  HWY_UNROLL(8)
  for (int c = 0; c < kColumns; ++c) {
    HWY_UNROLL(3)
    for (int v = 0; v < kVectors; ++v) put(c, v, sums[c][v]);
  }
}

// Calls `visit` with the number of vectors that `floats` take, up to 3, as a constant.
template <typename Visitor>
HWY_INLINE void WithVectors(int64_t floats, Visitor visit) {
  if (floats > 2 * kLanes) return visit(std::integral_constant<int, 3>());
  if (floats > kLanes) return visit(std::integral_constant<int, 2>());
  return visit(std::integral_constant<int, 1>());
}

// Turns `count` elements of a dense mask into addends, with -inf for hidden keys.
template <typename T>
void DecodeMask(const std::byte* from, int64_t stride, int64_t count, float* to) {
  for (int64_t j = 0; j < count; ++j) {
    T element;
    std::memcpy(&element, from + j * stride, sizeof(T));
    if constexpr (std::is_same_v<T, uint8_t>) {
      to[j] = element != 0 ? 0 : kMinusInfinity;
    } else {
      const double hidden = std::max(-1e9, hwy::ConvertScalarTo<double>(hwy::LowestValue<T>()));
      const auto value = hwy::ConvertScalarTo<double>(element);
      to[j] = value > hidden ? static_cast<float>(value) : kMinusInfinity;
    }
  }
}

inline auto MaskDecoder(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return DecodeMask<float>;
    case DType::kFloat16:
      return DecodeMask<hwy::float16_t>;
    case DType::kBFloat16:
      return DecodeMask<hwy::bfloat16_t>;
    case DType::kFloat64:
      return DecodeMask<double>;
    default:
      return DecodeMask<uint8_t>;
  }
}

// Up to kPanelRows rows. Each array's last axis has `width` lanes.
struct Panel {
  Range rows;
  Range tokens;
  int64_t width;
  float* memory;

  enum Line : uint8_t { kToken, kSlope, kDrawLow, kDrawHigh, kOwnLines };
  float* line(int64_t index) const { return memory + index * width; }
};

// Walks a tile's blocks and panels, and turns them into masked scores.
class PanelKernel {
 protected:
  // A kernel's own needs: keys to a block, floats for each of those in its row and in the strips,
  // lines for each panel, and arrays of the size of the scores.
  struct Room {
    int64_t block_keys, key_floats, strip_floats, panel_lines, score_arrays;
  };

  static int64_t Pitch(int64_t size) { return RoundUp(size, kLineFloats); }

  PanelKernel(const Tile& tile, Room room)
      : tile_(tile),
        has_pairs_(kCanMultiplyPairs && tile.dtype == DType::kBFloat16),
        rows_(tile.tokens * tile.heads),
        panels_(CeilDiv(rows_, kPanelRows)),
        head_pitch_(Pitch(tile.head_dim)),
        value_pitch_(Pitch(tile.value_dim)),
        // An odd number of cache lines, so that a column of the block spreads over all cache sets.
        block_pitch_(room.key_floats | kLineFloats),
        staging_pitch_(std::max({head_pitch_, value_pitch_, room.block_keys})),
        // The micro-kernel overruns the last key and the last value by less than kColumns.
        score_floats_((room.block_keys + kColumns) * kPanelRows),
        block_size_(room.block_keys),
        // Likewise an odd number of lines for a strip.
        strip_keys_(room.block_keys + kLineFloats / kColumns),
        panel_floats_((Panel::kOwnLines + room.panel_lines) * kPanelRows) {
    const int64_t block = (block_size_ + kColumns) * block_pitch_,
                  scores = (1 + room.score_arrays) * score_floats_;
    const int64_t strips = strip_keys_ * room.strip_floats, staging = kPanelRows * staging_pitch_;
    block_ = Scratch(block + strips + scores + staging + panels_ * panel_floats_);
    strips_ = block_ + block;
    addends_ = strips_ + strips;
    scores_ = addends_ + score_floats_;
    staging_ = addends_ + scores;
    panel_memory_ = staging_ + staging;
  }

  Panel PanelAt(int64_t index) const {
    const Range rows{index * kPanelRows, std::min(rows_, (index + 1) * kPanelRows)};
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

  const std::byte* QueryRowAt(int64_t token, int64_t head) const {
    return tile_.queries + token * tile_.query_stride + head * tile_.query_row.bytes;
  }

  // Fills the lines that masks and dropout read.
  void MarkRows(const Panel& panel) const {
    std::fill(panel.line(0), panel.line(Panel::kOwnLines), 0.0f);
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) {
      panel.line(Panel::kToken)[lane] = static_cast<float>(token);
      if (tile_.slopes != nullptr) panel.line(Panel::kSlope)[lane] = tile_.slopes[head];
      if (!tile_.dropout.is_on()) return;
      const uint64_t key =
          tile_.dropout.RowKey(tile_.sequence, tile_.first_head + head, tile_.first_query + token);
      panel.line(Panel::kDrawLow)[lane] = std::bit_cast<float>(static_cast<uint32_t>(key));
      panel.line(Panel::kDrawHigh)[lane] = std::bit_cast<float>(static_cast<uint32_t>(key >> 32));
    });
  }

  const std::byte* KeyAt(int64_t key) const { return tile_.key_values + key * tile_.key_stride; }
  const std::byte* ValueAt(int64_t key) const {
    return KeyAt(key) + tile_.head_dim * element_bytes_;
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
  // Two kinds of `put`: into a row, and into the strips as the vector of `key`.
  static HWY_INLINE auto IntoRow(float* row) {
    return [row](int64_t d, Vector x) HWY_ATTR { hn::Store(x, kFloats, row + d); };
  }
  HWY_INLINE auto IntoStrips(int64_t key) const {
    return [first = StripsAt(key), keys = strip_keys_](int64_t d, auto x) HWY_ATTR {
      if constexpr (kLanes > kColumns) {
        const hn::Half<hn::DFromV<decltype(x)>> half;
        static_assert(hn::MaxLanes(half) == kColumns);
        hn::Store(hn::LowerHalf(half, x), half, first + d * keys);
        hn::Store(hn::UpperHalf(half, x), half, first + (d + kColumns) * keys);
      } else {
        hn::Store(x, kFloats, first + (d - d % kColumns) * keys + d % kColumns);
      }
    };
  }

  // An *operand* is for Score: whole vectors of floats, or of pairs.
  HWY_INLINE void LoadOperand(const std::byte* from, int64_t size, float* to) const {
    if (!has_pairs_) return Widen(from, size, IntoRow(to));
    ForEachVector<2>(size, [&](int64_t d, int64_t count) HWY_ATTR {
      hn::Store(LoadPairs(from + 2 * d, count), kFloats, to + d / 2);
    });
  }
  int64_t DepthOf(int64_t size) const { return has_pairs_ ? CeilDiv(size, 2) : size; }

  // Transposes the vector at `offset` in each of the panel's rows into `to`, as an operand.
  void LoadPanel(const Panel& panel, int64_t offset, int64_t size, float* to) const {
    std::fill(staging_ + panel.rows.size() * staging_pitch_,
              staging_ + panel.width * staging_pitch_, 0.0f);
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) HWY_ATTR {
      const std::byte* row = QueryRowAt(token, head) + offset;
      PrefetchLaterRow(row, size * element_bytes_, tile_.query_stride);
      LoadOperand(row, size, staging_ + lane * staging_pitch_);
    });
    Transpose(staging_, staging_pitch_, panel.width, RoundUp(DepthOf(size), 4), to, panel.width);
  }

  // For each block that is not wholly hidden: calls load(key) for each of its keys, then
  // visit(panel, keys) for each panel and the keys that it may see, and then end().
  template <typename Load, typename Visit, typename End>
  HWY_INLINE void ForEachBlock(Load load, Visit visit, End end) {
    for (int64_t first = 0; first < tile_.keys; first += block_size_) {
      if (!BeginBlock(BlockAt(first))) continue;
      for (int64_t key = first; key < block_keys_.end; ++key) {
        PrefetchLaterRow(KeyAt(key), key_value_bytes_, tile_.key_stride);
        load(key);
      }
      const Range next = BlockAt(first + block_size_);
      const Range seeing = tile_.band.QueriesSeeing({0, tile_.tokens}, block_keys_);
      const Range active{seeing.begin * tile_.heads / kPanelRows,
                         CeilDiv(seeing.end * tile_.heads, kPanelRows)};
      const Range late = Intersect(active, {active.end - kPrefetchingPanels, active.end});
      const int64_t products = CeilDiv(block_keys_.size() + tile_.value_dim, kColumns);
      lines_ahead_ = CeilDiv(next.size() * CeilDiv(key_value_bytes_, kLineBytes),
                             std::max<int64_t>(1, late.size() * products));
      for (int64_t p = active.begin; p < active.end; ++p) {
        ahead_ = {p < late.begin ? Range{} : next.Part(p - late.begin, late.size())};
        const Panel panel = PanelAt(p);
        const Range keys = tile_.band.KeysSeen(panel.tokens, block_keys_);
        if (!keys.empty() && (tile_.mask.data == nullptr || LoadAddends(panel, keys)))
          visit(panel, keys);
      }
      end();
    }
  }

  float* BlockRow(int64_t key) const { return block_ + (key - block_keys_.begin) * block_pitch_; }

  // to[key][row] = finish(dot(panel's operand, key's operand), the row's vector), for operands of
  // `size` elements. `finish` begins as `start`, may keep a state, and is returned.
  template <int kVectors, typename Finish>
  HWY_NOINLINE Finish Score(const float* rows, const float* keys, int64_t count, int64_t size,
                            float* HWY_RESTRICT to, const Finish& start) {
    Finish finish = start;
    const Strides strides{kVectors * kLanes, 1, block_pitch_};
    const int64_t depth = DepthOf(size);
    for (int64_t j = 0; j < count; j += kColumns, to += kColumns * kVectors * kLanes) {
      PrefetchNextBlock();
      const auto put = [&](int c, int v, Vector sum) HWY_ATTR {
        hn::Store(finish(sum, v), kFloats, to + (c * kVectors + v) * kLanes);
      };
      if (kCanMultiplyPairs && has_pairs_) {
        Multiply<kVectors, Product::kPairs>(rows, keys + j * strides.column_step, depth, strides,
                                            put);
      } else {
        Multiply<kVectors, Product::kPlain>(rows, keys + j * strides.column_step, depth, strides,
                                            put);
      }
    }
    return Finish(finish);  // A copy, since what is returned lives in memory.
  }

  // to[d][row] = to[d][row] * decay[row] + the sum over the keys of weights[key][row] * element d
  // of the key's vector in the strips.
  template <int kVectors, Product kProduct>
  HWY_NOINLINE void Accumulate(const float* weights, Range keys, int64_t size,
                               const float* HWY_RESTRICT decay, float* HWY_RESTRICT to) {
    constexpr Strides kStrides{kVectors * kLanes, kColumns, 1};
    const float* strips = StripsAt(keys.begin);
    for (int64_t d = 0; d < size; d += kColumns, to += kColumns * kVectors * kLanes) {
      PrefetchNextBlock();
      HWY_UNROLL(24)
      for (int i = 0; i < kColumns * kVectors * kLanes; i += kLineFloats)
        __builtin_prefetch(to + i);
      Multiply<kVectors, kProduct>(
          weights, strips + d * strip_keys_, keys.size(), kStrides,
          [&](int c, int v, Vector sum) HWY_ATTR {
            float* at = to + (c * kVectors + v) * kLanes;
            hn::Store(hn::MulAdd(hn::Load(kFloats, at), hn::Load(kFloats, decay + v * kLanes), sum),
                      kFloats, at);
          });
    }
  }

  // Replaces each vector of scores by change(scores, key, first lane).
  template <typename Change>
  HWY_INLINE void ChangeScores(const Panel& panel, Range keys, Change change) {
    float* at = scores_;
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      for (int64_t lane = 0; lane < panel.width; lane += kLanes, at += kLanes) {
        hn::Store(change(hn::Load(kFloats, at), key, lane), kFloats, at);
      }
    }
  }

  void ApplySoftcap(const Panel& panel, Range keys) {
    ChangeScores(panel, keys,
                 [&](Vector s, int64_t, int64_t) HWY_ATTR { return Softcap(s, tile_.softcap); });
  }

  // All that comes after the softcap. Returns whether it may have hidden a key.
  bool ApplyMasks(const Panel& panel, Range keys) {
    const bool on_edge = !tile_.band.Covers(panel.tokens, keys),
               has_mask = tile_.mask.data != nullptr;
    if (tile_.slopes != nullptr) ApplyAlibi(panel, keys);
    if (has_mask) ApplyAddends(panel, keys);
    if (on_edge) ApplyBand(panel, keys);
    if (hidden_keys_.any()) ApplyKeyMask(panel, keys);
    return on_edge || has_mask || hidden_keys_.any();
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
    const auto position = hn::Set(words, static_cast<uint32_t>(tile_.first_key + key));
    const auto draw =
        mix(hn::Add(mix(hn::Xor(position, half(Panel::kDrawLow))), half(Panel::kDrawHigh)));
    return hn::IfThenZeroElse(
        hn::RebindMask(kFloats, hn::Lt(draw, hn::Set(words, tile_.dropout.threshold))),
        hn::Set(kFloats, tile_.dropout.boost));
  }

  const Tile& tile_;
  const bool has_pairs_;
  const int64_t rows_, panels_;
  const int64_t head_pitch_, value_pitch_, block_pitch_, staging_pitch_, score_floats_;
  float* block_ = nullptr;    // [key][block_pitch_]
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

  float* StripsAt(int64_t key) const { return strips_ + (key - block_keys_.begin) * kColumns; }

  Range BlockAt(int64_t first) const {
    return Intersect({0, tile_.keys}, {first, first + block_size_});
  }

  // Returns false if the key mask hides the whole block.
  bool BeginBlock(Range keys) {
    block_keys_ = keys;
    hidden_keys_.reset();
    for (int64_t j = 0; tile_.key_mask != nullptr && j < keys.size(); ++j) {
      const int64_t bit = tile_.first_key + keys.begin + j;
      hidden_keys_[j] = (tile_.key_mask[bit / 8] >> (bit % 8) & 1) == 0;
    }
    return std::cmp_less(hidden_keys_.count(), keys.size());
  }

  HWY_INLINE void PrefetchNextBlock() {
    auto [keys, offset] = ahead_;
    for (int64_t line = 0; line < lines_ahead_ && !keys.empty(); ++line) {
      __builtin_prefetch(KeyAt(keys.begin) + offset, 0, 2);
      offset += kLineBytes;
      if (offset < key_value_bytes_) continue;
      offset = 0;
      ++keys.begin;
    }
    ahead_ = {keys, offset};
  }

  // key - token, which is exact because tiles are small.
  static HWY_INLINE Vector Distance(const Panel& panel, int64_t key, int64_t lane) {
    return hn::Sub(hn::Set(kFloats, static_cast<float>(key)),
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
    const auto decode = MaskDecoder(mask.dtype);
    std::fill_n(staging_, panel.width * block_size_, kMinusInfinity);
    ForEachRow(panel, [&](int64_t lane, int64_t token, int64_t head) {
      decode(mask.data + token * mask.token_stride + head * mask.head_stride +
                 keys.begin * mask.key_stride,
             mask.key_stride, keys.size(), staging_ + lane * block_size_);
    });
    Transpose(staging_, block_size_, panel.width, RoundUp(keys.size(), 4), addends_, panel.width);
    for (int64_t i = 0; i < keys.size() * panel.width; i += kLanes) {
      if (!hn::AllTrue(kFloats,
                       hn::Eq(hn::Load(kFloats, addends_ + i), hn::Set(kFloats, kMinusInfinity))))
        return true;
    }
    return false;
  }

  void ApplyAddends(const Panel& panel, Range keys) {
    ChangeScores(panel, keys, [&](Vector s, int64_t key, int64_t lane) HWY_ATTR {
      const Vector addend = hn::Load(kFloats, addends_ + (key - keys.begin) * panel.width + lane);
      return hn::IfThenElse(hn::Eq(addend, hn::Set(kFloats, kMinusInfinity)), addend,
                            hn::Add(s, addend));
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

  void ApplyKeyMask(const Panel& panel, Range keys) {
    for (int64_t key = keys.begin; key < keys.end; ++key) {
      if (!hidden_keys_[key - block_keys_.begin]) continue;
      std::fill_n(scores_ + (key - keys.begin) * panel.width, panel.width, kMinusInfinity);
    }
  }

  const int64_t block_size_, strip_keys_, panel_floats_;
  const int64_t element_bytes_ = SizeOf(tile_.dtype);
  const int64_t key_value_bytes_ = (tile_.head_dim + tile_.value_dim) * element_bytes_;
  float* strips_ = nullptr;   // [d / kColumns][strip_keys_][d % kColumns]
  float* addends_ = nullptr;  // [key][row], from the dense mask.
  float* panel_memory_ = nullptr;
  std::bitset<kMostBlockKeys> hidden_keys_;  // Those of the block that the key mask hides.
  // What this panel has yet to prefetch of the next block, and how much with each micro-kernel.
  struct {
    Range keys;
    int64_t offset = 0;  // In the first key.
  } ahead_;
  int64_t lines_ahead_ = 0;
};

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // RINGFOLD_KERNELS_CPU_PANELS_INL_H_

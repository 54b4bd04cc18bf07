// A decode step reads each key once and does little with it, so memory sets its speed. The kernel
// takes all the KV heads of a few keys at a time, which are one stretch of memory, and prefetches
// the next stretch into L2 meanwhile. One head's keys lie too far apart for the processor to see a
// pattern, so they are prefetched once more, into L1, a few keys ahead. Lanes run along the head,
// and keys are converted in registers. Up to four query heads of one token share each load. Such
// rows see the same keys, so nothing needs masking.
//
// bfloat16 is loaded two to a lane, and widened into a vector of the even elements and one of the
// odd. That takes half the instructions of widening in order, and none that crosses lanes. Queries
// and outputs are kept in the same order.
//
// Keys and values in 8 bits are multiplied as codes. Their factors go into the scores and weights.

#include "kernels/cpu/decode.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "engine/base/util.h"
#include "hwy/aligned_allocator.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/decode.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/vector_ops-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockKeys = 32;
// Intel's servers fetch ahead within each page, so they read several places at once much faster
// than one. The next block is prefetched as this many streams.
constexpr int kStreams = HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX3_SPR ? 4 : 1;
// Zen 5 reads as if it dropped prefetches while its queue is full, and each line that is missed
// stalls it. So there a line is asked for straight into L1, and again so many bytes later. That
// reads a quarter faster, and needs no prefetch a few keys ahead.
constexpr int64_t kRepeatBytes = HWY_TARGET == HWY_AVX3_ZEN4 ? 4096 : 0;
constexpr int kMostRows = 4;
constexpr int kColumns = HWY_REGISTERS >= 32 ? 4 : 2;  // Keys, or vectors of a value, at a time.
constexpr int64_t kKeysAhead = kColumns;

// Some heads of one token, and their online softmax.
struct Rows {
  const Tile* tile;
  int64_t token, first_head, count;
  Range keys;
  float* queries;  // As operands, with the rows taking turns.
  float* out;      // [count][value_pitch], to be divided by the total of the row's `sums`.
  float top[kMostRows], sums[kMostRows][kLanes];
};

// Lane i of the result is the sum of the lanes of vectors[i].
template <int kCount = kLanes>
HWY_INLINE Vector SumEach(const Vector* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const Vector low = SumEach<kCount / 2>(vectors),
                 high = SumEach<kCount / 2>(vectors + kCount / 2);
    // AVX2 is slow to move lanes between a vector's halves, so it does that only in the last step.
    if constexpr (kLanes != 8) {
      return hn::Add(hn::ConcatEven(kFloats, high, low), hn::ConcatOdd(kFloats, high, low));
    } else if constexpr (kCount < kLanes) {
      return hn::PairwiseAdd128(kFloats, low, high);
    } else {
      return hn::Add(hn::ConcatLowerLower(kFloats, high, low),
                     hn::ConcatUpperUpper(kFloats, high, low));
    }
  }
}

// With kGathers, a block's values are copied side by side while their keys are multiplied.
template <typename T, bool kGathers>
class Decoder {
 public:
  explicit Decoder(std::span<const Tile> tiles)
      : shape_(tiles.front()),
        kv_heads_(std::ssize(tiles)),
        key_stride_(shape_.key_rows.token_stride / int64_t{sizeof(T)}),
        value_stride_(shape_.value_rows.token_stride / int64_t{sizeof(T)}),
        head_pitch_(RoundUp(shape_.head_dim, kPacked)),
        value_pitch_(RoundUp(shape_.value_dim, kPacked)) {
    int64_t count = 0;
    for (const Tile& tile : tiles) count += tile.tokens * tile.heads;
    thread_local hwy::AlignedVector<float> scratch;
    const int64_t gathered = kGathers ? kBlockKeys * value_pitch_ / kPacking : 0;
    scratch.assign(gathered + count * (head_pitch_ + value_pitch_), 0);
    gathered_ = scratch.data();
    float* memory = gathered_ + gathered;
    for (const Tile& tile : tiles) {
      for (int64_t token = 0; token < tile.tokens; ++token) {
        for (int64_t head = 0; head < tile.heads; head += kMostRows) {
          count = std::min<int64_t>(kMostRows, tile.heads - head);
          Load(all_.emplace_back(Rows{&tile, token, head, count,
                                      tile.band.KeysSeen({token, token + 1}, {0, tile.keys}),
                                      memory, memory + count * head_pitch_}));
          memory += count * (head_pitch_ + value_pitch_);
        }
      }
    }
  }

  void Run(const std::byte* later_keys) {
    const bool is_latent =
        shape_.value_rows.data == shape_.key_rows.data && shape_.value_dim <= shape_.head_dim;
    const int64_t key_bytes =
        kHasScales ? shape_.key_rows.token_stride
                   : kv_heads_ * (shape_.head_dim + (is_latent ? 0 : shape_.value_dim)) *
                         int64_t{sizeof(T)};
    const bool is_dense =
        key_bytes == shape_.key_rows.token_stride &&
        (is_latent || shape_.value_rows.data == shape_.key_rows.data + shape_.head_dim * sizeof(T));
    for (int64_t first = 0; first < shape_.keys; first += kBlockKeys) {
      const int64_t left = shape_.keys - first - kBlockKeys;
      const std::byte* next = left > 0 ? shape_.key_rows.At(first + kBlockKeys) : later_keys;
      const int64_t next_keys = left > 0 ? std::min(left, kBlockKeys) : kBlockKeys;
      is_prefetched_ = is_dense && first > 0;
      stream_bytes_ = is_dense && next != nullptr ? next_keys * key_bytes / kStreams : 0;
      for (int64_t i = 0; i < std::ssize(all_); ++i) {
        Rows& rows = all_[i];
        const Range keys = Intersect(rows.keys, {first, first + kBlockKeys});
        if (keys.empty()) continue;
        const Range ahead = Range{0, stream_bytes_}.Part(i, std::ssize(all_));
        ahead_ = next + ahead.begin;
        ahead_end_ = next + ahead.end;
        if (rows.count == 4) Attend<4>(rows, keys);
        if (rows.count == 3) Attend<3>(rows, keys);
        if (rows.count == 2) Attend<2>(rows, keys);
        if (rows.count == 1) Attend<1>(rows, keys);
      }
    }
    for (const Rows& rows : all_) {
      for (int64_t r = 0; r < rows.count; ++r) {
        const int64_t row = rows.token * shape_.state_heads + rows.first_head + r;
        PutInOrder(rows.out + r * value_pitch_);
        FoldRow(rows.top[r], hn::ReduceSum(kFloats, hn::LoadU(kFloats, rows.sums[r])),
                rows.out + r * value_pitch_, shape_.value_dim, rows.tile->lse[row],
                rows.tile->out + row * shape_.value_dim);
      }
    }
  }

 private:
  static constexpr bool kHasScales = std::is_same_v<T, Code>;
  // A *packed* vector has kPacking elements in each lane, and widens into as many vectors.
  static constexpr int kPacking = std::is_same_v<T, hwy::bfloat16_t> ? 2 : 1;
  static constexpr int64_t kPacked = kPacking * kLanes;
  // It gives a score that many operands, or is itself the only one.
  static constexpr bool kHasPairs = kCanMultiplyPairs && kPacking == 2;
  static constexpr int kOperands = kHasPairs ? 1 : kPacking;
  // A core has few requests to memory in flight, and never makes up for a time with none. So the
  // products of keys ask for less than they use, and a row's sums and its softmax for the rest.
  static constexpr int64_t kPrefetchOfProducts = kColumns * kPacked * 3 / 4;
  static constexpr int64_t kPrefetchOfRow = kLanes * 6;

  template <typename Element>
  static HWY_INLINE Vector LoadPacked(const Element* from, int64_t count) {
    return kPacking == 2 ? LoadPairs(from, count) : LoadFloats(from, count);
  }

  static HWY_INLINE Vector Widen(Vector packed, int part) {
    if constexpr (kPacking == 1) return packed;
    const auto pairs = hn::BitCast(hn::Repartition<hwy::bfloat16_t, Floats>(), packed);
    return part == 0 ? hn::PromoteEvenTo(kFloats, pairs) : hn::PromoteOddTo(kFloats, pairs);
  }

  static HWY_INLINE Vector Operand(Vector packed, int part) {
    return kHasPairs ? packed : Widen(packed, part);
  }

  void PutInOrder(float* out) const {
    if constexpr (kPacking == 1) return;
    for (float* at = out; at < out + value_pitch_; at += kPacked)
      hn::StoreInterleaved2(hn::Load(kFloats, at), hn::Load(kFloats, at + kLanes), kFloats, at);
  }

  // The packed vector from element `d` on, of the value of the block's key `j`.
  static HWY_INLINE float* GatheredAt(float* gathered, int64_t j, int64_t d) {
    return gathered + d * (kBlockKeys / kPacking) + j * kLanes;
  }

  // Among the queries of `count` rows.
  static HWY_INLINE float* QueryAt(float* queries, int64_t count, int64_t r, int64_t d) {
    return queries + d * count + r * kPacked;
  }

  void Load(Rows& rows) const {
    if constexpr (kHasScales) {
      WithElement(shape_.dtype, [&]<typename Query>(Query*) HWY_ATTR { LoadQueries<Query>(rows); });
    } else {
      LoadQueries<T>(rows);
    }
  }

  template <typename Query>
  void LoadQueries(Rows& rows) const {
    for (int64_t r = 0; r < rows.count; ++r) {
      rows.top[r] = kMinusInfinity;
      const auto* query =
          reinterpret_cast<const Query*>(rows.tile->queries.At(rows.token, rows.first_head + r));
      ForEachVector<kPacking>(shape_.head_dim, [&](int64_t d, int64_t count) HWY_ATTR {
        for (int part = 0; part < kOperands; ++part)
          hn::Store(Operand(LoadPacked(query + d, count), part), kFloats,
                    QueryAt(rows.queries, rows.count, r, d) + part * kLanes);
      });
    }
  }

  const T* KeyAt(const Rows& rows, int64_t key) const {
    return reinterpret_cast<const T*>(rows.tile->key_rows.At(key));
  }
  const T* ValueAt(const Rows& rows, int64_t key) const {
    return reinterpret_cast<const T*>(rows.tile->value_rows.At(key));
  }

  static HWY_INLINE void LoadFactors(const Strided& scales, Range keys, float* factors) {
    for (int64_t j = 0; j < kBlockKeys; ++j)
      factors[j] = j < keys.size() ? FactorAt(scales.At(keys.begin + j)) : 0;
  }

  HWY_INLINE bool PrefetchesNear() const { return kRepeatBytes == 0 || !is_prefetched_; }

  // Asks for the next block's next elements.
  HWY_INLINE void Prefetch(const std::byte*& ahead, int64_t elements) const {
    if (ahead >= ahead_end_) return;
    const int64_t bytes = elements * int64_t{sizeof(T)} / kStreams;
    const bool has_new_line = kStreams == 1 || (reinterpret_cast<intptr_t>(ahead) & 63) < bytes;
    HWY_UNROLL(4)
    for (int64_t at = 0; has_new_line && at < bytes; at += 64) {
      HWY_UNROLL(8)
      for (int i = 0; i < kStreams; ++i)
        __builtin_prefetch(ahead + at + i * stream_bytes_, 0, kRepeatBytes > 0 ? 3 : 2);
      if constexpr (kRepeatBytes > 0) __builtin_prefetch(ahead + at - kRepeatBytes);
    }
    ahead += bytes;
  }

  template <int kRows>
  HWY_NOINLINE void Attend(Rows& rows, Range keys) {
    HWY_ALIGN float weights[kRows][kBlockKeys];
    HWY_ALIGN float factors[kBlockKeys];
    if constexpr (kHasScales) LoadFactors(rows.tile->key_scales, keys, factors);
    const std::byte* ahead = ahead_;
    for (int64_t j = 0; j < keys.size(); j += kLanes) {
      Vector products[kRows][kLanes];
      for (int64_t c = 0; c < kLanes; c += kColumns)
        Multiply<kRows>(rows, keys, j + c, products, ahead);
      for (int r = 0; r < kRows; ++r) {
        Prefetch(ahead, kPrefetchOfRow);
        Vector dots = SumEach(products[r]);
        if constexpr (kHasScales) dots = hn::Mul(dots, hn::Load(kFloats, factors + j));
        hn::Store(Adjust(rows, r, keys.begin + j, keys.end, dots), kFloats, weights[r] + j);
      }
    }
    if constexpr (kHasScales) LoadFactors(rows.tile->value_scales, keys, factors);
    float decay[kRows];
    for (int r = 0; r < kRows; ++r) {
      Prefetch(ahead, kPrefetchOfRow);
      decay[r] = Softmax(weights[r], keys.size(), rows.top[r], rows.sums[r]);
      for (int64_t j = 0; kHasScales && j < keys.size(); j += kLanes) {
        hn::Store(hn::Mul(hn::Load(kFloats, weights[r] + j), hn::Load(kFloats, factors + j)),
                  kFloats, weights[r] + j);
      }
    }

    int64_t d = 0;
    for (; d + kColumns * kLanes <= shape_.value_dim; d += kColumns * kLanes)
      Accumulate<kRows, kColumns>(rows, keys, weights, decay, d, kPacked, ahead);
    for (; d < shape_.value_dim; d += kPacked)
      Accumulate<kRows, kPacking>(rows, keys, weights, decay, d,
                                  std::min(kPacked, shape_.value_dim - d), ahead);
  }

  // products[r][(j + c) % kLanes] sums to the score of row r and key j + c of `block`. Past its
  // end, the last key stands in.
  template <int kRows>
  HWY_INLINE HWY_FLATTEN void Multiply(const Rows& rows, Range block, int64_t j,
                                       Vector (&products)[kRows][kLanes],
                                       const std::byte*& ahead) const {
    const int64_t head_dim = shape_.head_dim, value_dim = shape_.value_dim, stride = key_stride_;
    float *queries = rows.queries, *gathered = gathered_;
    const bool prefetches = PrefetchesNear();
    const T* keys[kColumns];
    Vector sums[kRows][kColumns];
    Unrolled<kColumns>([&](int c) HWY_ATTR {
      keys[c] = KeyAt(rows, std::min(block.begin + j + c, block.end - 1));
      Unrolled<kRows>([&](int r) HWY_ATTR { sums[r][c] = hn::Zero(kFloats); });
    });
    // Where it gathers, keys and values have one stride.
    const ptrdiff_t to_value = ValueAt(rows, 0) - KeyAt(rows, 0);
    const auto gather = [&](int64_t d, int64_t count) HWY_ATTR {
      Unrolled<kColumns>([&](int c) HWY_ATTR {
        hn::Store(LoadPacked(keys[c] + to_value + d, count), kFloats,
                  GatheredAt(gathered, j + c, d));
      });
    };
    ForEachVector<kPacking>(head_dim, [&](int64_t d, int64_t count) HWY_ATTR {
      Prefetch(ahead, kPrefetchOfProducts);
      Vector packed[kColumns];
      Unrolled<kColumns>([&](int c) HWY_ATTR {
        packed[c] = LoadPacked(keys[c] + d, count);
        // When gathering, twice the pace covers the value too.
        if (prefetches) __builtin_prefetch(keys[c] + kKeysAhead * stride + (kGathers ? 2 * d : d));
      });
      Unrolled<kOperands * kRows>([&](int i) HWY_ATTR {
        const int part = i / kRows, r = i % kRows;
        const Vector query = hn::Load(kFloats, QueryAt(queries, kRows, r, d) + part * kLanes);
        Unrolled<kColumns>([&](int c) HWY_ATTR {
          const Vector key = Operand(packed[c], part);
          sums[r][c] =
              kHasPairs ? MulAddPairs(query, key, sums[r][c]) : hn::MulAdd(query, key, sums[r][c]);
        });
      });
      if (kGathers && count == kPacked && d + kPacked <= value_dim) gather(d, kPacked);
    });
    for (int64_t d = std::min(head_dim, value_dim) & -kPacked; kGathers && d < value_dim;
         d += kPacked)
      gather(d, std::min(kPacked, value_dim - d));
    Unrolled<kRows * kColumns>([&](int i) HWY_ATTR {
      products[i / kColumns][(j & (kLanes - 1)) + i % kColumns] = sums[i / kColumns][i % kColumns];
    });
  }

  // The scale, softcap and ALiBi, for the keys from `first` on. Those from `end` on are hidden.
  HWY_INLINE Vector Adjust(const Rows& rows, int r, int64_t first, int64_t end,
                           Vector scores) const {
    scores = hn::Mul(scores, hn::Set(kFloats, shape_.scale));
    if (shape_.softcap > 0) scores = Softcap(scores, shape_.softcap);
    if (const float* slopes = rows.tile->slopes) {
      const Vector ahead = hn::Iota(kFloats, static_cast<float>(first - rows.token - shape_.shift));
      scores = hn::NegMulAdd(hn::Set(kFloats, slopes[rows.first_head + r]), hn::Abs(ahead), scores);
    }
    return hn::IfThenElse(hn::FirstN(kFloats, end - first), scores,
                          hn::Set(kFloats, kMinusInfinity));
  }

  // Turns one row's scores into weights, and gives the factor by which earlier weights shrink.
  static HWY_INLINE float Softmax(float* scores, int64_t count, float& top, float* sums) {
    Vector tops = hn::Set(kFloats, top);
    for (int64_t j = 0; j < count; j += kLanes) tops = hn::Max(tops, hn::Load(kFloats, scores + j));
    float decay = 1;
    // Few blocks of a long context raise the top, and the others need no step across lanes.
    if (!hn::AllTrue(kFloats, hn::Eq(tops, hn::Set(kFloats, top)))) {
      const float old_top = std::exchange(top, hn::ReduceMax(kFloats, tops));
      decay = hn::GetLane(QuickExp(hn::Set(kFloats, old_top - top)));
    }
    // A row that has seen no key must not compute -inf - -inf.
    tops = hn::Set(kFloats, top == kMinusInfinity ? 0 : top);
    Vector sum = hn::Mul(hn::LoadU(kFloats, sums), hn::Set(kFloats, decay));
    for (int64_t j = 0; j < count; j += kLanes) {
      const Vector weight = QuickExp(hn::Sub(hn::Load(kFloats, scores + j), tops));
      hn::Store(weight, kFloats, scores + j);
      sum = hn::Add(sum, weight);
    }
    hn::StoreU(sum, kFloats, sums);
    return decay;
  }

  // For kVectors vectors of the values from `d` on, with `count` elements to a packed one.
  template <int kRows, int kVectors>
  HWY_INLINE void Accumulate(const Rows& rows, Range keys,
                             const float (&weights)[kRows][kBlockKeys], const float* decay,
                             int64_t d, int64_t count, const std::byte*& ahead) const {
    Vector sums[kRows][kVectors];
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v)
        sums[r][v] = hn::Mul(hn::Load(kFloats, rows.out + r * value_pitch_ + d + v * kLanes),
                             hn::Set(kFloats, decay[r]));
    }
    const int64_t stride = value_stride_;
    const bool prefetches = !kGathers && PrefetchesNear();
    const T* values = ValueAt(rows, keys.begin) + d;
    for (int64_t j = 0; j < keys.size(); ++j, values += stride) {
      Prefetch(ahead, kVectors * kLanes);
      for (int i = 0; prefetches && i < kVectors * kLanes; i += 64 / sizeof(T))
        __builtin_prefetch(values + kKeysAhead * stride + i);
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        const int64_t offset = v / kPacking * kPacked;
        const Vector value =
            Widen(kGathers ? hn::Load(kFloats, GatheredAt(gathered_, j, d + offset))
                           : LoadPacked(values + offset, count),
                  v % kPacking);
        HWY_UNROLL(4)
        for (int r = 0; r < kRows; ++r)
          sums[r][v] = hn::MulAdd(hn::Set(kFloats, weights[r][j]), value, sums[r][v]);
      }
    }
    HWY_UNROLL(4)
    for (int r = 0; r < kRows; ++r) {
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v)
        hn::Store(sums[r][v], kFloats, rows.out + r * value_pitch_ + d + v * kLanes);
    }
  }

  const Tile& shape_;  // What the tiles have in common.
  const int64_t kv_heads_, key_stride_, value_stride_, head_pitch_, value_pitch_;
  std::vector<Rows> all_;
  float* gathered_;
  // What to prefetch during an Attend, in the first stream, and how far on the next one is.
  const std::byte *ahead_ = nullptr, *ahead_end_ = nullptr;
  int64_t stream_bytes_ = 0;
  bool is_prefetched_ = false;  // Whether the present block was.
};

}  // namespace

void DecodeTiles(std::span<const Tile> tiles, const std::byte* later_keys) {
  if (tiles.front().key_scales.data != nullptr) return Decoder<Code, false>(tiles).Run(later_keys);
  WithElement(tiles.front().dtype, [&]<typename T>(T*) HWY_ATTR {
    // Here a pass over a block's values reads half a cache line of each. Lines that are a multiple
    // of 4 KiB apart share a set of L1, which cannot keep them all for the next pass.
    if constexpr (HWY_TARGET == HWY_AVX2 && std::is_same_v<T, hwy::bfloat16_t>) {
      const int64_t stride = tiles.front().key_rows.token_stride;
      if (stride % 4096 == 0 && stride == tiles.front().value_rows.token_stride)
        return Decoder<T, true>(tiles).Run(later_keys);
    }
    Decoder<T, false>(tiles).Run(later_keys);
  });
}

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfold::cpu {

HWY_EXPORT(DecodeTiles);

void DecodeTiles(std::span<const Tile> tiles, const std::byte* later_keys) {
  HWY_DYNAMIC_DISPATCH(DecodeTiles)(tiles, later_keys);
}

}  // namespace ringfold::cpu
#endif

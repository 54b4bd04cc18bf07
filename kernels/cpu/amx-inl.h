// Matrix products on Intel's AMX. Highway has no operations for it, so these are intrinsics, within
// its target for Sapphire Rapids. The other targets see nothing of this file.
//
// AMX multiplies bfloat16 exactly and adds in float32, at 16 times the rate of the vector units. A
// wider number is cut into *pieces* of bfloat16 that add up to it: float16 into two, and float32
// into three. Pieces i and j, counted from 0, are multiplied where i + j < 3. What that leaves out
// is under 2^-21 of the product. An infinity that is cut becomes NaN, and AMX takes a piece or a
// sum below 2^-126 as zero.

#include "hwy/highway.h"

#if HWY_TARGET == HWY_AVX3_SPR && !defined(RINGFOLD_KERNELS_CPU_AMX_INL_H_)
#define RINGFOLD_KERNELS_CPU_AMX_INL_H_

#include <algorithm>
#include <array>
#include <atomic>

#include "engine/base/util.h"
#include "kernels/cpu/vector_ops-inl.h"

// A call would spill the vectors that the lambda captures.
#define RINGFOLD_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE::amx {

// A register holds a *square*: 16 lines of 16 floats, or of 16 pairs of bfloat16. A product goes
// in steps of 32 along every axis, with two squares of each operand and four of sums.
inline constexpr int64_t kStep = 2 * kLanes, kSquare = kLanes * kLanes, kSquarePitch = 4 * kLanes;

// Sets up this thread's registers. Releasing them spares each context switch their 8 KiB.
class Registers {
 public:
  Registers() {
    alignas(64) static constexpr std::array<uint8_t, 64> kConfig = [] {
      std::array<uint8_t, 64> config = {1};  // The palette.
      for (int i = 0; i < 8; ++i) {
        config[16 + 2 * i] = kSquarePitch;
        config[48 + i] = kLanes;
      }
      return config;
    }();
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
  }
  ~Registers() { asm volatile("tilerelease"); }
  Registers(const Registers&) = delete;
  Registers& operator=(const Registers&) = delete;
};

// An operand of `width` by `depth` elements, where the product sums over the depth. The elements k
// and k + 16 of a step are a pair. On the left of a product, a square's lanes run along the depth,
// and on the right across it. If kRounds, the pieces cannot hold all of a number's bits. Two then
// leave an error of 2^-17, and a NaN with a full payload may become zero.
template <int kPieces, bool kRounds = false>
class Matrix {
 public:
  static int64_t Floats(int64_t width, int64_t depth) {
    return RoundUp(width, kStep) * RoundUp(depth, kStep) * kPieces / 2;
  }

  Matrix(float* data, int64_t depth) : data_(data), depth_(RoundUp(depth, kStep)) {}

  // `i` and `k` are multiples of 16 and 32. Squares lie in the order in which a product reads them.
  HWY_INLINE float* SquareAt(int64_t i, int64_t k, int piece = 0) const {
    const int64_t step = (i & -kStep) * depth_ + k * kStep;
    return data_ + step * kPieces / 2 + 2 * kSquare * piece + (i & kLanes) * kLanes;
  }
  // The part from element [i][k] on, for multiples of 32.
  HWY_INLINE Matrix From(int64_t i, int64_t k) const { return {SquareAt(i, k), depth_}; }

  // For the left, from get(i, k), the vector of elements [i][k...].
  template <typename Get>
  HWY_INLINE void FillAlong(int64_t width, int64_t depth, Get get) const {
    const Matrix to = *this;  // A copy stays in registers.
    for (int64_t i = 0; i < width; ++i) {
      for (int64_t k = 0; k < depth; k += kStep) {
        const Vector low = get(i, k);
        PutLine(low, get(i, k + kLanes), to.SquareAt(i & -kLanes, k) + i % kLanes * kLanes);
      }
    }
  }

  // For the right, from get(k, i), the vector of elements [i...][k].
  template <typename Get>
  HWY_INLINE void FillAcross(int64_t width, int64_t depth, Get get) const {
    const Matrix to = *this;
    for (int64_t k = 0; k < depth; k += kStep) {
      for (int64_t line = 0; line < kLanes; ++line) to.FillLineAcross(width, k, line, get);
    }
  }
  // A sixteenth of the step at `k`.
  template <typename Get>
  HWY_INLINE void FillLineAcross(int64_t width, int64_t k, int64_t line, Get get) const {
    HWY_UNROLL(2)
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vector low = get(k + line, i);
      PutLine(low, get(k + line + kLanes, i), SquareAt(i, k) + line * kLanes);
    }
  }

  // Makes an operand for one side into one for the other.
  void ChangeSides(int64_t width, int64_t depth) const {
    HWY_ALIGN float copy[kSquare];
    for (int64_t i = 0; i < width; i += kLanes) {
      for (int64_t k = 0; k < depth; k += kStep) {
        for (int piece = 0; piece < kPieces; ++piece) {
          std::copy_n(SquareAt(i, k, piece), kSquare, copy);
          Transpose(copy, kLanes, kLanes, kLanes, SquareAt(i, k, piece), kLanes);
        }
      }
    }
  }

 private:
  static constexpr hn::ScalableTag<uint32_t> kWords{};

  // Takes a piece off `rest`, and returns it in the upper half of each lane.
  static HWY_INLINE auto Cut(Vector& rest) {
    const auto bits = hn::Add(hn::BitCast(kWords, rest), hn::Set(kWords, kRounds ? 0x8000 : 0));
    rest = hn::Sub(rest, hn::BitCast(kFloats, hn::And(bits, hn::Set(kWords, 0xffff0000))));
    return bits;
  }

  static HWY_INLINE void PutLine(Vector low, Vector high, float* line) {
    const __m512i down = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
    HWY_UNROLL(3)
    for (int piece = 0; piece < kPieces; ++piece) {
      const __m512i pairs =
          _mm512_mask_shuffle_epi8(Cut(high).raw, 0x3333333333333333, Cut(low).raw, down);
      hn::Store(Vector{_mm512_castsi512_ps(pairs)}, kFloats, line + 2 * kSquare * piece);
    }
  }

  float* data_;
  int64_t depth_;
};

enum class Sums : uint8_t { kReplace, kAdd };

struct Nothing {
  void operator()(int64_t) const {}
};

// to[m][n] gets the sum over k < depth of left[m][k] * right[n][k], for 32 m and kVectors * 16 n.
// It also calls meanwhile(0) to meanwhile(15), evenly spaced. The processor looks too few
// instructions ahead to keep the vector units busy otherwise.
template <int kVectors, Sums kSums, int kLeft, bool kLeftRounds, int kRight, bool kRightRounds,
          typename Meanwhile = Nothing>
HWY_INLINE void Multiply(Matrix<kLeft, kLeftRounds> left, Matrix<kRight, kRightRounds> right,
                         int64_t depth, float* to, int64_t pitch, Meanwhile meanwhile = {}) {
  constexpr bool kIsWide = kVectors == 2;
  constexpr int kTerms = std::min(kLeft * kRight, 6);
  const int64_t pauses = CeilDiv(depth, kStep) * kTerms * 2 * kVectors;
  int64_t calls = 0, owed = 0;
  const auto pause = [&]() RINGFOLD_INLINE_LAMBDA {
    if constexpr (!std::is_same_v<Meanwhile, Nothing>) {
      for (owed += kLanes; owed >= pauses; owed -= pauses) meanwhile(calls++);
    }
  };

  float* lower = to + kLanes * pitch;
  const int64_t stride = pitch * int64_t{sizeof(float)};
  // GCC does not know that loading a register reads memory.
  std::atomic_signal_fence(std::memory_order_seq_cst);
  if constexpr (kSums == Sums::kAdd) {
    _tile_loadd(0, to, stride);
    if (kIsWide) _tile_loadd(1, to + kLanes, stride);
    _tile_loadd(2, lower, stride);
    if (kIsWide) _tile_loadd(3, lower + kLanes, stride);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t k = 0; k < depth; k += kStep) {
    HWY_UNROLL(3)
    for (int i = 0; i < kLeft; ++i) {
      HWY_UNROLL(3)
      for (int j = 0; j < std::min(kRight, 3 - i); ++j) {
        // Callers keep the right and move on through the left, which need not stay in L1.
        if (j == 0) _tile_stream_loadd(4, left.SquareAt(0, k, i), kSquarePitch);
        _tile_loadd(6, right.SquareAt(0, k, j), kSquarePitch);
        _tile_dpbf16ps(0, 4, 6);
        pause();
        if constexpr (kIsWide) {
          _tile_loadd(7, right.SquareAt(kLanes, k, j), kSquarePitch);
          _tile_dpbf16ps(1, 4, 7);
          pause();
        }
        if (j == 0) _tile_stream_loadd(5, left.SquareAt(kLanes, k, i), kSquarePitch);
        _tile_dpbf16ps(2, 5, 6);
        pause();
        if constexpr (kIsWide) {
          _tile_dpbf16ps(3, 5, 7);
          pause();
        }
      }
    }
  }
  _tile_stored(0, to, stride);
  if (kIsWide) _tile_stored(1, to + kLanes, stride);
  _tile_stored(2, lower, stride);
  if (kIsWide) _tile_stored(3, lower + kLanes, stride);
}

}  // namespace ringfold::cpu::HWY_NAMESPACE::amx
HWY_AFTER_NAMESPACE();

#endif  // RINGFOLD_KERNELS_CPU_AMX_INL_H_

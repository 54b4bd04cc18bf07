// Vector building blocks of the kernels. Highway includes this once for each instruction set.

#if defined(RINGFOLD_KERNELS_CPU_VECTOR_OPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RINGFOLD_KERNELS_CPU_VECTOR_OPS_INL_H_
#undef RINGFOLD_KERNELS_CPU_VECTOR_OPS_INL_H_
#else
#define RINGFOLD_KERNELS_CPU_VECTOR_OPS_INL_H_
#endif

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "engine/base/tensor.h"
#include "engine/base/util.h"
#include "engine/problem/kv_format.h"
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr Floats kFloats;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);

// Calls `visit` with a null pointer to the element type of q, k, v or out.
template <typename Visitor>
HWY_INLINE void WithElement(DType dtype, Visitor visit) {
  if (dtype == DType::kFloat16) return visit(static_cast<hwy::float16_t*>(nullptr));
  if (dtype == DType::kBFloat16) return visit(static_cast<hwy::bfloat16_t*>(nullptr));
  return visit(static_cast<float*>(nullptr));
}

// Loads `count` elements, at most a vector's worth, as floats. The other lanes are zero.
template <typename T>
HWY_INLINE Vector LoadFloats(const T* from, int64_t count) {
  const hn::Rebind<T, Floats> stored;
  const auto elements = count == kLanes ? hn::LoadU(stored, from) : hn::LoadN(stored, from, count);
  if constexpr (std::is_same_v<T, float>) {
    return elements;
  } else if constexpr (std::is_same_v<T, hwy::float16_t> &&
                       (HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128)) {
    // Without F16C, Highway turns infinities and NaNs into numbers from 65536 up.
    const Vector x = hn::PromoteTo(kFloats, elements);
    return hn::IfThenElse(hn::Lt(hn::Abs(x), hn::Set(kFloats, 65536)), x,
                          hn::Or(x, hn::Inf(kFloats)));
  } else {
    return hn::PromoteTo(kFloats, elements);
  }
}

// An element in 8 bits. What is loaded of it is yet to be multiplied by its vector's factor.
enum class Code : int8_t {};

HWY_INLINE Vector LoadFloats(const Code* from, int64_t count) {
  const hn::Rebind<int8_t, Floats> bytes;
  const hn::Rebind<int16_t, Floats> halves;
  const auto* codes = reinterpret_cast<const int8_t*>(from);
  const auto wide = hn::PromoteTo(
      halves, count == kLanes ? hn::LoadU(bytes, codes) : hn::LoadN(bytes, codes, count));
  const auto bits = hn::And(hn::ShiftLeft<float8::kHalfShift>(wide),
                            hn::Set(halves, static_cast<int16_t>(float8::kHalfMask)));
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
}

HWY_INLINE float FactorAt(const std::byte* scale) {
  return float8::FactorOf(static_cast<uint8_t>(*scale));
}

// Rounds to nearest, ties to even.
template <typename T>
HWY_INLINE void StoreFloats(Vector floats, T* to, int64_t count) {
  const hn::Rebind<T, Floats> stored;
  hn::Vec<decltype(stored)> elements;
  if constexpr (std::is_same_v<T, float>) {
    elements = floats;
  } else {
    elements = hn::DemoteTo(stored, floats);
  }
  count == kLanes ? hn::StoreU(elements, stored, to) : hn::StoreN(elements, stored, to, count);
}

// AVX-512 BF16 multiplies pairs of bfloat16, each in a float's lane. On AMD's processors that has
// twice the rate of floats, and on Intel's half.
inline constexpr bool kCanMultiplyPairs = HWY_NATIVE_DOT_BF16 && HWY_TARGET == HWY_AVX3_ZEN4;

// Loads `count` bfloat16, at most two vectors' worth, as they are. The rest is zero.
HWY_INLINE Vector LoadPairs(const void* from, int64_t count) {
  const hn::Repartition<uint16_t, Floats> halves;
  const auto* elements = static_cast<const uint16_t*>(from);
  return hn::BitCast(kFloats, count >= 2 * kLanes ? hn::LoadU(halves, elements)
                                                  : hn::LoadN(halves, elements, count));
}

HWY_INLINE Vector MulAddPairs(Vector a, Vector b, Vector sum) {
  const hn::Repartition<hwy::bfloat16_t, Floats> halves;
  Vector odd = hn::Zero(kFloats);
  sum = hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(halves, a), hn::BitCast(halves, b), sum,
                                      odd);
  return hn::RearrangeToOddPlusEven(sum, odd);
}

// Calls visit(index, count) for each vector's worth of `size` elements, kPacking to a lane.
template <int kPacking = 1, typename Visitor>
HWY_INLINE void ForEachVector(int64_t size, Visitor visit) {
  constexpr int64_t kStep = kPacking * kLanes;
  int64_t i = 0;
  for (; i + kStep <= size; i += kStep) visit(i, kStep);
  if (i < size) visit(i, size - i);
}

// Calls visit(i) for each i below kCount, without a loop, so that arrays can stay in registers.
template <int kCount, typename Visitor>
HWY_INLINE HWY_FLATTEN void Unrolled(Visitor visit) {
  HWY_UNROLL(24)
  for (int i = 0; i < kCount; ++i) visit(i);
}

// Replaces each x by `factor` times the polynomial with these coefficients, from the fifth power
// down.
template <int kCount>
HWY_INLINE void Quintic(Vector (&x)[kCount], const float (&terms)[6], float factor = 1) {
  Vector sums[kCount];
  Unrolled<kCount>([&](int i) HWY_ATTR { sums[i] = hn::Set(kFloats, factor * terms[0]); });
  Unrolled<5>([&](int step) HWY_ATTR {
    const Vector term = hn::Set(kFloats, factor * terms[step + 1]);
    Unrolled<kCount>([&](int i) HWY_ATTR { sums[i] = hn::MulAdd(sums[i], x[i], term); });
  });
  Unrolled<kCount>([&](int i) HWY_ATTR { x[i] = sums[i]; });
}

// Replaces each x by exp(unit * x), for x <= 0 < unit, or with AVX-512 for any x, within 3e-7
// relative but for the rounding of the exponent. It is exactly 1 at 0, and exactly 0 from about
// exp(-80) down, which takes care of -inf and keeps slow subnormal numbers out of the sums. NaN
// stays NaN.
template <int kCount>
HWY_INLINE void QuickExp(Vector (&x)[kCount], float unit) {
  const Vector to_base2 = hn::Set(kFloats, unit * std::numbers::log2e_v<float>);
  const Vector least = hn::Set(kFloats, -80.0f / unit);
#if HWY_TARGET <= HWY_AVX3
  // At a head size of 64, each instruction here is nearly a hundredth of the kernel's time.
  Unrolled<kCount>([&](int i) HWY_ATTR {
    const Vector exponent = hn::Mul(x[i], to_base2);
    Vector y[] = {{_mm512_reduce_ps(exponent.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)}};
    // A minimax fit of 2^f on [0, 1].
    Quintic(y, {1.87931862e-3f, 8.99099465e-3f, 5.58186769e-2f, 2.40159273e-1f, 6.93151712e-1f, 1});
    x[i].raw = _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x[i].raw, least.raw, _CMP_NLT_UQ),
                                      y[0].raw, exponent.raw);
  });
#else
  // The chain of steps is long, so the vectors take each step together. Only x86's Max keeps a NaN.
  Unrolled<kCount>([&](int i) HWY_ATTR {
    x[i] = HWY_ARCH_X86 ? hn::Max(least, x[i]) : hn::IfThenElse(hn::Lt(x[i], least), least, x[i]);
  });
  // Adding 1.5 * 2^23 rounds to an integer n and leaves n + 115 in the low bits. As a float's
  // exponent that makes 2^(n - 12), or 0 for the least.
  const Vector magic = hn::Set(kFloats, 12582912.0f + 115);
  Vector shifted[kCount];
  Unrolled<kCount>([&](int i) HWY_ATTR { shifted[i] = hn::MulAdd(x[i], to_base2, magic); });
  Unrolled<kCount>([&](int i)
                       HWY_ATTR { x[i] = hn::MulAdd(x[i], to_base2, hn::Sub(magic, shifted[i])); });
  // A minimax fit of 2^f on [-0.5, 0.5].
  Quintic(x, {1.32647273e-3f, 9.67151299e-3f, 5.55073358e-2f, 2.40222424e-1f, 6.93147004e-1f, 1},
          0x1p12f);
  Unrolled<kCount>([&](int i) HWY_ATTR {
    const auto bits = hn::BitCast(hn::RebindToSigned<Floats>(), shifted[i]);
    x[i] = hn::Mul(x[i], hn::BitCast(kFloats, hn::ShiftLeft<23>(bits)));
  });
#endif
}

HWY_INLINE Vector QuickExp(Vector x, float unit = 1) {
  Vector one[] = {x};
  QuickExp(one, unit);
  return one[0];
}

HWY_INLINE Vector Softcap(Vector score, float softcap) {
  const Vector cap = hn::Set(kFloats, softcap);
  return hn::IfThenElse(hn::IsNaN(score), score,
                        hn::Mul(cap, hn::Tanh(kFloats, hn::Div(score, cap))));
}

// The fused merge: folds weights that sum to exp(top) * sum, and their weighted values, into a row
// of a state. It weighs the two against the larger of their exponents, and never reads the output
// of an empty side. `values` is in whole, aligned vectors.
HWY_INLINE void FoldRow(float top, float sum, const float* values, int64_t size, float& lse,
                        float* out) {
  if (sum == 0) return;
  const bool was_empty = lse == kMinusInfinity, leads = was_empty || top >= lse;
  const float lesser = was_empty ? 0 : std::exp(-std::abs(top - lse));
  const float old_weight = leads ? lesser : 1, new_weight = leads ? 1 : lesser;
  const float total = old_weight + new_weight * sum;
  lse = (leads ? top : lse) + std::log(total);

  const Vector old_factor = hn::Set(kFloats, old_weight / total),
               new_factor = hn::Set(kFloats, new_weight / total);
  ForEachVector(size, [&](int64_t d, int64_t count) HWY_ATTR {
    const Vector added = hn::Mul(hn::Load(kFloats, values + d), new_factor);
    StoreFloats(was_empty ? added : hn::MulAdd(LoadFloats(out + d, count), old_factor, added),
                out + d, count);
  });
}

// to[c][r] = from[r][c]. `rows` and `columns` are multiples of 4, and strides count floats.
HWY_INLINE void Transpose(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                          float* to, int64_t to_stride) {
  const hn::Full128<float> four;
  for (int64_t r = 0; r < rows; r += 4) {
    for (int64_t c = 0; c < columns; c += 4) {
      const float* in = from + r * from_stride + c;
      const auto a = hn::LoadU(four, in), b = hn::LoadU(four, in + from_stride);
      const auto e = hn::LoadU(four, in + 2 * from_stride),
                 f = hn::LoadU(four, in + 3 * from_stride);
      const auto ae_low = hn::InterleaveLower(four, a, e), bf_low = hn::InterleaveLower(four, b, f);
      const auto ae_high = hn::InterleaveUpper(four, a, e),
                 bf_high = hn::InterleaveUpper(four, b, f);
      float* out = to + c * to_stride + r;
      hn::StoreU(hn::InterleaveLower(four, ae_low, bf_low), four, out);
      hn::StoreU(hn::InterleaveUpper(four, ae_low, bf_low), four, out + to_stride);
      hn::StoreU(hn::InterleaveLower(four, ae_high, bf_high), four, out + 2 * to_stride);
      hn::StoreU(hn::InterleaveUpper(four, ae_high, bf_high), four, out + 3 * to_stride);
    }
  }
}

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // RINGFOLD_KERNELS_CPU_VECTOR_OPS_INL_H_

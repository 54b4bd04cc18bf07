// Reads a dense mask. Highway includes this once for each instruction set.

#if defined(RINGFOLD_KERNELS_CPU_MASK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RINGFOLD_KERNELS_CPU_MASK_INL_H_
#undef RINGFOLD_KERNELS_CPU_MASK_INL_H_
#else
#define RINGFOLD_KERNELS_CPU_MASK_INL_H_
#endif

#include "engine/problem/bias.h"
#include "hwy/highway.h"
#include "kernels/cpu/vector_ops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

// Calls put(j, the biases from j on) for `count` adjacent elements. A bool is 0 or -inf.
template <typename Put>
HWY_INLINE void ReadBiases(DType dtype, const std::byte* from, int64_t count, Put put) {
  if (dtype == DType::kBool) {
    const hn::RebindToSigned<Floats> words;
    const hn::Rebind<uint8_t, Floats> bytes;
    return ForEachVector(count, [&](int64_t j, int64_t n) HWY_ATTR {
      const auto* at = reinterpret_cast<const uint8_t*>(from) + j;
      const auto seen =
          hn::PromoteTo(words, n == kLanes ? hn::LoadU(bytes, at) : hn::LoadN(bytes, at, n));
      put(j, hn::IfThenElseZero(hn::RebindMask(kFloats, hn::Eq(seen, hn::Zero(words))),
                                hn::Set(kFloats, kMinusInfinity)));
    });
  }
  if (dtype == DType::kFloat64) {
    return ForEachVector(count, [&](int64_t j, int64_t n) HWY_ATTR {
      HWY_ALIGN float narrow[kLanes] = {};
      for (int64_t i = 0; i < n; ++i)
        narrow[i] = Saturated(reinterpret_cast<const double*>(from)[j + i]);
      put(j, hn::Load(kFloats, narrow));
    });
  }
  WithElement(dtype, [&]<typename T>(T*) HWY_ATTR {
    ForEachVector(count, [&](int64_t j, int64_t n) HWY_ATTR {
      put(j, LoadFloats(reinterpret_cast<const T*>(from) + j, n));
    });
  });
}

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif  // RINGFOLD_KERNELS_CPU_MASK_INL_H_

#include "kernels/cpu/float8.h"

#include <algorithm>

#include "engine/problem/request.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/float8.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/vector_ops-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {

void EncodeRows(const Float8Rows& rows) {
  WithElement(rows.dtype, [&]<typename T>(T*) HWY_ATTR {
    const int64_t size = rows.size;
    HWY_ALIGN float floats[kMaxHeadDim];
    for (int64_t i = 0; i < rows.tokens * rows.heads; ++i) {
      const int64_t token = i / rows.heads, head = i % rows.heads;
      const T* from = reinterpret_cast<const T*>(rows.plain.At(token, head));
      ForEachVector(size, [&](int64_t d, int64_t count) HWY_ATTR {
        hn::Store(LoadFloats(from + d, count), kFloats, floats + d);
      });
      uint32_t largest = 0;
      for (int64_t d = 0; d < size; ++d)
        largest = std::max(largest, float8::MagnitudeOf(floats[d]));
      const uint8_t scale = float8::ScaleOf(largest);
      auto* codes = reinterpret_cast<uint8_t*>(rows.codes.At(token, head));
      for (int64_t d = 0; d < size; ++d)
        codes[d] = float8::Encode(floats[d], scale, std::is_same_v<T, hwy::float16_t>);
      *rows.scales.At(token, head) = std::byte{scale};
    }
  });
}

void DecodeRows(const Float8Rows& rows) {
  WithElement(rows.dtype, [&]<typename T>(T*) HWY_ATTR {
    for (int64_t token = 0; token < rows.tokens; ++token) {
      for (int64_t head = 0; head < rows.heads; ++head) {
        const auto* codes = reinterpret_cast<const Code*>(rows.codes.At(token, head));
        T* to = reinterpret_cast<T*>(rows.plain.At(token, head));
        const Vector factor = hn::Set(kFloats, FactorAt(rows.scales.At(token, head)));
        ForEachVector(rows.size, [&](int64_t d, int64_t count) HWY_ATTR {
          StoreFloats(hn::Mul(LoadFloats(codes + d, count), factor), to + d, count);
        });
      }
    }
  });
}

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfold::cpu {

HWY_EXPORT(EncodeRows);
HWY_EXPORT(DecodeRows);

void EncodeRows(const Float8Rows& rows) { HWY_DYNAMIC_DISPATCH(EncodeRows)(rows); }
void DecodeRows(const Float8Rows& rows) { HWY_DYNAMIC_DISPATCH(DecodeRows)(rows); }

}  // namespace ringfold::cpu
#endif

// How a context's keys and values lie in its pages. Every kernel, on every device, reads this.

#ifndef RINGFOLD_ENGINE_PROBLEM_KV_FORMAT_H_
#define RINGFOLD_ENGINE_PROBLEM_KV_FORMAT_H_

#include <cmath>
#include <cstdint>
#include <cstring>

#include "engine/base/everywhere.h"

namespace ringfold {

// A token is each head's key and then its value. In 8 bits, two scales for each head follow.
struct KvFormat {
  int32_t element_bytes = 0;  // Before any rounding to 8 bits.
  int32_t heads = 0, head_dim = 0, value_dim = 0;
  bool is_latent = false;  // Then a value is the beginning of its key, and has the key's scale.
  bool is_float8 = false;

  // All of these are in bytes.
  RINGFOLD_EVERYWHERE int32_t value_column() const { return is_latent ? 0 : Stored(head_dim); }
  RINGFOLD_EVERYWHERE int32_t head_bytes() const {
    return Stored(head_dim + (is_latent ? 0 : value_dim));
  }
  RINGFOLD_EVERYWHERE int32_t token_bytes() const {
    return is_float8 ? (heads * (head_bytes() + 2) + 7) / 8 * 8 : heads * head_bytes();
  }
  // From a key or a value to its scale. It is 0 if there is none.
  RINGFOLD_EVERYWHERE int32_t ToScale(int32_t head, bool is_value) const {
    if (!is_float8) return 0;
    const int32_t to_pair = (heads - head) * head_bytes() + 2 * head;
    return is_value && !is_latent ? to_pair + 1 - value_column() : to_pair;
  }

  RINGFOLD_EVERYWHERE int32_t Stored(int32_t elements) const {
    return is_float8 ? elements : elements * element_bytes;
  }
};

// A vector in 8 bits is its *codes*, in E4M3, and a *scale* s. An element is its code times
// 2^(s - 135), and s puts the largest code from 128 to 256. A power of two costs a floating code no
// precision, and leaves every element exact in the type that it came in. So a kernel may widen to
// that type, and lose nothing. A vector with an infinity or a NaN becomes all NaN.
namespace float8 {

RINGFOLD_EVERYWHERE inline uint32_t ToBits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

// Magnitudes are ordered as the numbers' sizes are, with NaN above all.
RINGFOLD_EVERYWHERE inline uint32_t MagnitudeOf(float value) { return ToBits(value) & 0x7fffffff; }

RINGFOLD_EVERYWHERE inline uint8_t ScaleOf(uint32_t largest_magnitude) {
  const uint32_t exponent = largest_magnitude >> 23;
  return static_cast<uint8_t>(exponent < 254 ? exponent + 1 : exponent);
}

// A code decodes as a float16 with these bits, which is 2^-8 of it, times the scale's factor.
inline constexpr int kHalfShift = 7, kHalfMask = 0xbf80;
RINGFOLD_EVERYWHERE inline uint16_t HalfOf(uint8_t code) {
  return static_cast<uint16_t>(static_cast<int8_t>(code) * (1 << kHalfShift) & kHalfMask);
}
RINGFOLD_EVERYWHERE inline float FactorOf(uint8_t scale) {
  const uint32_t bits = uint32_t{scale} << 23;
  float factor = 0;
  memcpy(&factor, &bits, sizeof(factor));
  return factor;
}

// Rounds to nearest, ties to even, but never up to what its type has no room for.
RINGFOLD_EVERYWHERE inline uint8_t Encode(float value, uint8_t scale, bool is_float16) {
  if (scale == 255) return 0;  // Its factor is infinite.
  const float most = is_float16 ? 0x1.ep15f : 0x1.cp127f, size = fabsf(value);
  const float half = (size < most ? size : most) / FactorOf(scale);
  const uint32_t bits = ToBits(half);
  // Below 2^-14 the codes are evenly spaced, as the floats from 64 to 128 are.
  const uint32_t code = half < 0x1p-14f ? ToBits(half + 64) - ToBits(64)
                                        : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (112 << 3);
  return static_cast<uint8_t>(code | (ToBits(value) >> 24 & 0x80));
}

}  // namespace float8
}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_KV_FORMAT_H_

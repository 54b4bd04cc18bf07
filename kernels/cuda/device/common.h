// What the kernels share: element types, records and the merge.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_COMMON_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_COMMON_H_

#include <cmath>

#ifndef RINGFOLD_DEVICE  // An emulator has defined the instructions by now.
#include "kernels/cuda/device/instructions.h"
#endif

namespace ringfold::cuda {

inline constexpr float kLog2E = 1.44269504f;
inline constexpr float kNegativeInfinity = -INFINITY;

// Aligned to its size, so that it moves in one instruction.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Bundle {
  T at[kCount];
};

template <typename T>
RINGFOLD_DEVICE T Min(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
RINGFOLD_DEVICE T Max(T a, T b) {
  return a < b ? b : a;
}

RINGFOLD_DEVICE int Lane() { return ThreadIndex() % kWarpSize; }
RINGFOLD_DEVICE int Warp() { return ThreadIndex() / kWarpSize; }
// In the kernels that give each warp a row.
RINGFOLD_DEVICE int64_t RowOfWarp() { return int64_t{BlockIndex()} * kRowsPerBlock + Warp(); }

// Over the warp. Every lane gets the same bits.
RINGFOLD_DEVICE float WarpMax(float value) {
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) value = fmaxf(value, ShuffleXor(value, lanes));
  return value;
}
RINGFOLD_DEVICE float WarpSum(float value) {
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) value += ShuffleXor(value, lanes);
  return value;
}

RINGFOLD_DEVICE bool IsInfinite(float value) { return fabsf(value) == INFINITY; }

// The bits of a 16-bit type's infinity.
template <Element kType>
inline constexpr uint32_t kInfinity = kType == Element::kFloat16 ? 0x7c00 : 0x7f80;

// For each 16-bit number of a pair, 1 in its lowest bit if its size is at least that of the number
// with the bits `least`. A NaN is the largest.
RINGFOLD_DEVICE uint32_t AtLeast(uint32_t pair, uint32_t least) {
  return ((pair & 0x7fff7fff) + (0x8000 - least) * 0x10001) >> 15 & 0x10001;
}

// The pair, with zeros for its infinities and NaNs.
template <Element kType>
RINGFOLD_DEVICE uint32_t FiniteOf(uint32_t pair) {
  return pair & ~(AtLeast(pair, kInfinity<kType>) * 0xffff);
}
// A positive number for each NaN and each infinity of one sign, and otherwise 0.
template <Element kType>
RINGFOLD_DEVICE uint32_t MarksOf(uint32_t pair, bool negative) {
  const uint32_t has_sign = (negative ? pair : ~pair) >> 15;
  return (AtLeast(pair, kInfinity<kType> + 1) | (AtLeast(pair, kInfinity<kType>) & has_sign)) << 14;
}

RINGFOLD_DEVICE int BytesOf(Element type) { return type == Element::kFloat32 ? 4 : 2; }

template <int kCount>
RINGFOLD_DEVICE Bundle<float, kCount> LoadFloats(Element type, Address address) {
  if (type == Element::kFloat32) return Load<Bundle<float, kCount>>(address);
  const auto bits = Load<Bundle<uint16_t, kCount>>(address);
  Bundle<float, kCount> floats;
  RINGFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    floats.at[i] = type == Element::kFloat16 ? Widen<Element::kFloat16>(bits.at[i])
                                             : Widen<Element::kBFloat16>(bits.at[i]);
  }
  return floats;
}

RINGFOLD_DEVICE float LoadElement(Element type, Address row, int index) {
  return LoadFloats<1>(type, row + int64_t{index} * BytesOf(type)).at[0];
}

RINGFOLD_DEVICE float DecodeFloat8(uint8_t code, uint8_t scale) {
  return Widen<Element::kFloat16>(float8::HalfOf(code)) * float8::FactorOf(scale);
}

// How a key or a value is stored: as `type` or, if it has a scale, in 8 bits.
struct Stored {
  Element type;
  int to_scale = 0;
};
RINGFOLD_DEVICE float LoadElement(Stored stored, Address row, int index) {
  if (stored.to_scale == 0) return LoadElement(stored.type, row, index);
  return DecodeFloat8(Load<uint8_t>(row + index), Load<uint8_t>(row + stored.to_scale));
}

// The `Memory` of engine/problem/cache_step.h.
struct DeviceReader {
  template <typename T>
  static RINGFOLD_DEVICE T Read(Address address) {
    return Load<T>(address);
  }
};

template <int kCount>
RINGFOLD_DEVICE void StoreFloats(Element type, Address address,
                                 const Bundle<float, kCount>& floats) {
  if (type == Element::kFloat32) return Store(address, floats);
  Bundle<uint16_t, kCount> bits;
  RINGFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {
    bits.at[i] = static_cast<uint16_t>(type == Element::kFloat16
                                           ? Pack<Element::kFloat16>(floats.at[i], 0)
                                           : Pack<Element::kBFloat16>(floats.at[i], 0));
  }
  Store(address, bits);
}

// The address of the last of `count` records whose first field, an int64, is at most `index`.
template <typename Record>
RINGFOLD_DEVICE Address FindRecord(Address records, int count, int64_t index) {
  int low = 0;
  while (count > 1) {
    const int half = count / 2;
    if (Load<int64_t>(records + (low + half) * sizeof(Record)) <= index) low += half;
    count -= half;
  }
  return records + low * sizeof(Record);
}

// The fused merge, for one row: out = old_factor * out + new_factor * (the block's weighted sum).
struct Fold {
  // `sum` is of exp(score - top) over the block, and is not 0. `boost` is dropout's.
  RINGFOLD_DEVICE Fold(float old_lse, float top, float sum, float boost = 1)
      : was_empty(old_lse == kNegativeInfinity) {
    const bool block_leads = was_empty || top >= old_lse;
    const float lesser = was_empty ? 0 : expf(-fabsf(top - old_lse));
    const float old_weight = block_leads ? lesser : 1, new_weight = block_leads ? 1 : lesser;
    const float total = old_weight + new_weight * sum;
    lse = (block_leads ? top : old_lse) + logf(total);
    old_factor = old_weight / total;
    new_factor = boost * new_weight / total;
  }

  template <int kCount>
  RINGFOLD_DEVICE void Apply(Address out, Bundle<float, kCount> sums) const {
    Bundle<float, kCount> old = {};
    if (!was_empty) old = Load<Bundle<float, kCount>>(out);
    RINGFOLD_UNROLL
    for (int i = 0; i < kCount; ++i) sums.at[i] = old_factor * old.at[i] + new_factor * sums.at[i];
    Store(out, sums);
  }

  bool was_empty;
  float lse, old_factor, new_factor;
};

template <int kCount>
RINGFOLD_DEVICE void AddTo(Address to, Bundle<float, kCount> terms) {
  const auto old = Load<Bundle<float, kCount>>(to);
  RINGFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) terms.at[i] += old.at[i];
  Store(to, terms);
}

// A row that has seen no key must not compute -inf - -inf.
RINGFOLD_DEVICE float SafeTop(float top) { return top == kNegativeInfinity ? 0 : top; }

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_COMMON_H_

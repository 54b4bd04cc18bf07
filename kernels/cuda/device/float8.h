// Rounds vectors to 8 bits and widens them again, as engine/problem/kv_format.h describes.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_FLOAT8_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_FLOAT8_H_

#include "kernels/cuda/device/common.h"

namespace ringfold::cuda {

// By one whole warp.
RINGFOLD_DEVICE void EncodeVector(Element type, Address plain, int size, Address codes,
                                  Address scale_address) {
  uint32_t largest = 0;
  for (int d = Lane(); d < size; d += kWarpSize)
    largest = Max(largest, float8::MagnitudeOf(LoadElement(type, plain, d)));
  const auto scale = static_cast<uint8_t>(WarpMax(float8::ScaleOf(largest)));
  for (int d = Lane(); d < size; d += kWarpSize)
    Store(codes + d, float8::Encode(LoadElement(type, plain, d), scale, type == Element::kFloat16));
  if (Lane() == 0) Store(scale_address, scale);
}

RINGFOLD_DEVICE void ConvertRows(const ConversionParams& params) {
  if (RowOfWarp() >= params.rows) return;
  const auto c = Load<RowConversion>(
      FindRecord<RowConversion>(params.conversions, params.conversion_count, RowOfWarp()));
  const int64_t row = RowOfWarp() - c.first_row;
  const auto find = [&](Address first, Strides strides) {
    return first + row / c.heads * strides.token + row % c.heads * strides.head;
  };
  const Address plain = find(c.plain, c.plain_strides), codes = find(c.codes, c.code_strides),
                scale = find(c.scales, c.scale_strides);
  if (c.encodes) return EncodeVector(params.dtype, plain, c.size, codes, scale);
  for (int64_t d = Lane(); d < c.size; d += kWarpSize) {
    StoreFloats<1>(params.dtype, plain + d * BytesOf(params.dtype),
                   {{DecodeFloat8(Load<uint8_t>(codes + d), Load<uint8_t>(scale))}});
  }
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_FLOAT8_H_

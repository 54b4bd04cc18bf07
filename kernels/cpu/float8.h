// Rounds vectors to 8 bits and widens them again, as engine/problem/kv_format.h describes.

#ifndef RINGFOLD_KERNELS_CPU_FLOAT8_H_
#define RINGFOLD_KERNELS_CPU_FLOAT8_H_

#include <cstdint>

#include "engine/base/tensor.h"
#include "engine/schedule/addresses.h"

namespace ringfold::cpu {

// Vectors of `size` elements, both in a plain type and in 8 bits.
struct Float8Rows {
  DType dtype = DType::kFloat32;
  Strided plain, codes, scales;
  int64_t tokens = 0, heads = 0, size = 0;
};

void EncodeRows(const Float8Rows& rows);
void DecodeRows(const Float8Rows& rows);

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_FLOAT8_H_

#ifndef RINGFOLD_KERNELS_CPU_COPY_H_
#define RINGFOLD_KERNELS_CPU_COPY_H_

#include <cstddef>
#include <cstdint>

namespace ringfold::cpu {

// Bypassing the caches saves reading the destination first, and is several times as fast where that
// would come from memory. It suits what will have left the caches by the time that it is read.
enum class Caches : uint8_t { kFill, kBypass };

// Strides are in bytes.
void CopyRows(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
              int64_t rows, int64_t row_bytes, Caches caches = Caches::kFill);

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_COPY_H_

#include "kernels/cpu/copy.h"

#include <cstring>
#include <utility>

#include "hwy/cache_control.h"
#include "hwy/highway.h"

namespace ringfold::cpu {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kLine = 64;

// Only whole cache lines can bypass. `bytes` is at least the size of one.
void StreamRow(std::byte* to, const std::byte* from, int64_t bytes) {
  const hn::Full128<uint8_t> vector;
  const int64_t begin = -reinterpret_cast<intptr_t>(to) & (kLine - 1),
                end = begin + (bytes - begin) / kLine * kLine;
  if (begin > 0) std::memcpy(to, from, begin);
  for (int64_t at = begin; at < end; at += 16) {
    hn::Stream(hn::LoadU(vector, reinterpret_cast<const uint8_t*>(from + at)), vector,
               reinterpret_cast<uint8_t*>(to + at));
  }
  if (end < bytes) std::memcpy(to + end, from + end, bytes - end);
}

}  // namespace

void CopyRows(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
              int64_t rows, int64_t row_bytes, Caches caches) {
  if (to_stride == row_bytes && from_stride == row_bytes) row_bytes *= std::exchange(rows, 1);
  if (caches == Caches::kFill || row_bytes < 2 * kLine) {
    for (int64_t row = 0; row < rows; ++row)
      std::memcpy(to + row * to_stride, from + row * from_stride, row_bytes);
    return;
  }
  for (int64_t row = 0; row < rows; ++row)
    StreamRow(to + row * to_stride, from + row * from_stride, row_bytes);
  hwy::FlushStream();
}

}  // namespace ringfold::cpu

#ifndef RINGFOLD_KERNELS_CUDA_MEMORY_H_
#define RINGFOLD_KERNELS_CUDA_MEMORY_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "absl/synchronization/mutex.h"
#include "engine/schedule/wire_cursor.h"
#include "kernels/cuda/device/params.h"
#include "kernels/cuda/driver/cuda_stream.h"

namespace ringfold::cuda {

// A GPU's memory, and the way in and out of it. Allocations and copies go on a stream of their own,
// through a pool and a pinned buffer, so they never wait for a kernel. Thread-safe.
class Memory {
 public:
  // Whoever frees it must know that no queued work uses it. It must not outlive the Memory.
  using Allocation = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;
  static Address AddressOf(const Allocation& allocation) {
    return reinterpret_cast<Address>(allocation.get());
  }

  // Takes `reserved_bytes` from the GPU now, and keeps them.
  static absl::StatusOr<std::unique_ptr<Memory>> Create(const Gpu& gpu,
                                                        std::unique_ptr<CudaStream> stream,
                                                        int64_t reserved_bytes);
  ~Memory();

  absl::StatusOr<Allocation> Allocate(int64_t bytes);

  // Within the device. It blocks.
  absl::Status Copy(std::span<const std::byte> from, Address to);

  // As in Workspace. The pieces' offsets are from `device`.
  absl::Status Upload(std::span<const Piece> pieces, const std::byte* host, Address device);
  absl::Status Download(std::span<const Piece> pieces, Address device, std::byte* host);

 private:
  Memory(Gpu gpu, std::unique_ptr<CudaStream> stream)
      : gpu_(std::move(gpu)), stream_(std::move(stream)) {}

  // Exactly one of `from` and `to` is given.
  absl::Status Transfer(std::span<const Piece> pieces, Address device, const std::byte* from,
                        std::byte* to);

  const Gpu gpu_;
  std::unique_ptr<CudaStream> stream_;
  CUmemoryPool pool_ = nullptr;
  absl::Mutex staging_mutex_;
  void* staging_ = nullptr;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_MEMORY_H_

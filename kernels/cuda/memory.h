#ifndef RINGFOLD_KERNELS_CUDA_MEMORY_H_
#define RINGFOLD_KERNELS_CUDA_MEMORY_H_

#include <array>
#include <cstddef>
#include <functional>
#include <future>
#include <memory>
#include <span>

#include "absl/synchronization/mutex.h"
#include "engine/schedule/wire_cursor.h"
#include "kernels/cuda/device/params.h"
#include "kernels/cuda/driver/cuda_stream.h"

namespace ringfold::cuda {

// A GPU's memory, and the way in and out of it. Allocations and copies go on a stream of their own,
// through a pool and rings of pinned buffers, so they never wait for a kernel. Thread-safe.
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
  // Gives the GPU back what the pool has beyond `bytes`, as far as that is free.
  void ShrinkTo(int64_t bytes) const;

  // Within the device. It blocks.
  absl::Status Copy(std::span<const std::byte> from, Address to);

  // As in Backend. An upload has landed once stream() gets past it.
  absl::Status Upload(std::span<const Piece> pieces, const std::byte* host, Address device);
  absl::Status Download(std::span<const Piece> pieces, Address device, std::byte* host);
  Stream& stream() { return *stream_; }

 private:
  // Pinned buffers that are used in turn, so that the host fills or drains one while the copy
  // engine works on others.
  struct Ring {
    static constexpr int64_t kBuffers = 8, kBufferBytes = 1 << 20;

    absl::Mutex mutex;
    void* memory = nullptr;
    int64_t next = 0;
    std::array<std::future<absl::Status>, kBuffers> copies;

    std::byte* at(int64_t turn) const {
      return static_cast<std::byte*>(memory) + turn % kBuffers * kBufferBytes;
    }
    // Waits for the copy of that turn's buffer, if one is under way.
    absl::Status Await(int64_t turn);
  };

  Memory(Gpu gpu, std::unique_ptr<CudaStream> stream)
      : gpu_(std::move(gpu)), stream_(std::move(stream)) {}

  // Queues the copies between the ring's next buffer, where the pieces lie end to end, and the
  // device.
  void Send(Ring& ring, std::span<const Piece> pieces, Address device);

  const Gpu gpu_;
  std::unique_ptr<CudaStream> stream_;
  CUmemoryPool pool_ = nullptr;
  Ring uploads_, downloads_;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_MEMORY_H_

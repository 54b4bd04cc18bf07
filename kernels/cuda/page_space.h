#ifndef RINGFOLD_KERNELS_CUDA_PAGE_SPACE_H_
#define RINGFOLD_KERNELS_CUDA_PAGE_SPACE_H_

#include <functional>
#include <map>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/util.h"
#include "engine/runtime/slab.h"
#include "kernels/cuda/driver/gpu.h"

namespace ringfold::cuda {

// The addresses of a GPU's slab, backed on demand by *chunks* of memory. The driver exports a chunk
// as a file, and it lasts for as long as any process has that open. So it can outlive this one.
//
// A page's address is read-only, so no stray store through it can do harm. Whoever appends adds
// to_writable(), which leads to a second mapping. Thread-safe.
class PageSpace {
 public:
  static constexpr int64_t kChunkBytes = int64_t{32} << 20;

  // Has another process keep a chunk's file open or, given -1, close it. Calls do not overlap.
  using Holder = std::function<absl::Status(int64_t chunk, int file)>;

  static absl::StatusOr<std::shared_ptr<PageSpace>> Create(const Gpu& gpu, int64_t bytes,
                                                           Holder holder = nullptr);
  ~PageSpace();

  // Takes over a chunk of an earlier process.
  absl::Status Import(int64_t chunk, int file);

  int64_t to_writable() const { return RoundUp(bytes_, kChunkBytes); }
  int64_t backed_bytes() const;

  // As in Slab. New calls `make_room` before it takes more memory, with what it will then have.
  absl::StatusOr<Slab::Memory> New(Range page, absl::FunctionRef<void(int64_t bytes)> make_room);
  void Keep(Range page);
  absl::StatusOr<Slab::Memory> Find(Range page);
  void Free(Range unused);

 private:
  // It lasts while it is kept, or some Slab::Memory lies in it.
  struct Chunk {
    bool is_kept = false;
    int64_t users = 0;
  };

  PageSpace(Gpu gpu, int64_t bytes, Holder holder)
      : gpu_(std::move(gpu)), bytes_(bytes), holder_(std::move(holder)) {}

  static Range ChunksOf(Range page) {
    return {page.begin / kChunkBytes, CeilDiv(page.end, kChunkBytes)};
  }
  absl::Status Make(int64_t chunk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Map(int64_t chunk, CUmemGenericAllocationHandle memory)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unmap(int64_t chunk) const;
  absl::StatusOr<Slab::Memory> Use(Range page) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Visits those of the chunks that exist, and ends any that are then of no use.
  void Update(Range chunks, absl::FunctionRef<void(Chunk&)> visit)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Gpu gpu_;
  const int64_t bytes_;
  const Holder holder_;
  CUdeviceptr start_ = 0;
  mutable absl::Mutex mutex_;
  std::map<int64_t, Chunk> chunks_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_PAGE_SPACE_H_

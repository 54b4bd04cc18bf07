#ifndef RINGFOLD_KERNELS_CUDA_GPU_SLAB_H_
#define RINGFOLD_KERNELS_CUDA_GPU_SLAB_H_

#include <algorithm>

#include "engine/base/status.h"
#include "kernels/cuda/memory.h"
#include "kernels/cuda/page_space.h"

namespace ringfold::cuda {

// One backend's use of a PageSpace. Pages take their memory out of what the pool has reserved.
class GpuSlab final : public Slab {
 public:
  // The references must outlive it.
  GpuSlab(PageSpace& space, cuda::Memory& pool, int64_t reserved_bytes)
      : space_(space), pool_(pool), reserved_bytes_(reserved_bytes) {}

  absl::StatusOr<Memory> New(Range page) override {
    return space_.New(page, [this](int64_t backed_bytes) {
      pool_.ShrinkTo(std::max<int64_t>(0, reserved_bytes_ - backed_bytes));
    });
  }
  void Keep(Range page) override { space_.Keep(page); }
  absl::StatusOr<Memory> Find(Range page) override { return space_.Find(page); }
  void Free(Range unused) override { space_.Free(unused); }

  absl::Status Copy(std::span<const std::byte> from, std::byte* to) override {
    return pool_.Copy(from, Writable(to));
  }
  absl::Status Write(std::span<const std::byte> from, std::byte* to) override {
    const Piece whole{.rows = std::ssize(from), .row_bytes = 1, .stride = 1};
    RETURN_IF_ERROR(pool_.Upload({&whole, 1}, from.data(), Writable(to)));
    return pool_.stream().Finish();  // What is acknowledged must survive this process.
  }

 private:
  Address Writable(std::byte* page) const {
    return reinterpret_cast<Address>(page) + space_.to_writable();
  }

  PageSpace& space_;
  cuda::Memory& pool_;
  const int64_t reserved_bytes_;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_GPU_SLAB_H_

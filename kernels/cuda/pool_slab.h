#ifndef RINGFOLD_KERNELS_CUDA_POOL_SLAB_H_
#define RINGFOLD_KERNELS_CUDA_POOL_SLAB_H_

#include <map>
#include <utility>
#include <vector>

#include "engine/base/status.h"
#include "engine/runtime/slab.h"
#include "kernels/cuda/memory.h"

namespace ringfold::cuda {

// A slab whose pages come from the pool that the workspaces share, and so end with the backend.
class PoolSlab final : public Slab {
 public:
  // `pool` must outlive it.
  explicit PoolSlab(cuda::Memory& pool) : pool_(pool) {}

  absl::StatusOr<Memory> New(Range page) override {
    ASSIGN_OR_RETURN(cuda::Memory::Allocation allocation, pool_.Allocate(page.size()));
    return Memory(std::move(allocation));
  }

  void Keep(int64_t offset, Memory memory) override {
    const absl::MutexLock lock(mutex_);
    pages_[offset] = std::move(memory);
  }

  absl::StatusOr<Memory> Find(Range page) override {
    const absl::MutexLock lock(mutex_);
    const auto found = pages_.find(page.begin);
    if (found != pages_.end()) return found->second;
    return absl::InternalError(absl::StrCat("the page ", page, " is not here"));
  }

  absl::Status Copy(std::span<const std::byte> from, std::byte* to) override {
    return pool_.Copy(from, reinterpret_cast<Address>(to));
  }

  absl::Status Write(std::span<const std::byte> from, std::byte* to) override {
    const Piece whole{.rows = std::ssize(from), .row_bytes = 1, .stride = 1};
    return pool_.Upload({&whole, 1}, from.data(), reinterpret_cast<Address>(to));
  }

  void Free(Range unused) override {
    std::vector<Memory> freed;  // Once the lock is let go.
    const absl::MutexLock lock(mutex_);
    for (auto page = pages_.lower_bound(unused.begin);
         page != pages_.end() && page->first < unused.end; page = pages_.erase(page))
      freed.push_back(std::move(page->second));
  }

 private:
  cuda::Memory& pool_;
  absl::Mutex mutex_;
  std::map<int64_t, Memory> pages_ ABSL_GUARDED_BY(mutex_);  // By offset.
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_POOL_SLAB_H_

#ifndef RINGFOLD_KERNELS_CPU_HOST_SLAB_H_
#define RINGFOLD_KERNELS_CPU_HOST_SLAB_H_

#include <atomic>

#include "absl/synchronization/mutex.h"
#include "engine/runtime/slab.h"

namespace ringfold::cpu {

// A slab that is a file in memory. It lasts for as long as any process has that open, so a worker's
// successor finds its pages as they were. The mapping is read-only and only Write changes the file,
// so no stray store of a dying process can reach a page.
class HostSlab final : public Slab {
 public:
  struct Options {
    int file = -1;  // A memfd that stays the caller's. By default it makes one, on first use.
    int64_t bytes = int64_t{1} << 32;
  };

  explicit HostSlab(Options options) : options_(options), file_(options.file) {}
  ~HostSlab() override;

  absl::StatusOr<Memory> New(Range page) override { return Find(page); }
  void Keep(Range) override {}
  absl::StatusOr<Memory> Find(Range page) override;
  absl::Status Copy(std::span<const std::byte> from, std::byte* to) override {
    return Write(from, to);
  }
  absl::Status Write(std::span<const std::byte> from, std::byte* to) override;
  void Free(Range unused) override;

 private:
  const Options options_;
  absl::Mutex mutex_;  // For making the next two.
  std::atomic<int> file_;
  std::atomic<std::byte*> start_ = nullptr;
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_HOST_SLAB_H_

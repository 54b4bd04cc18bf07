#ifndef RINGFOLD_KERNELS_CPU_HOST_MEMORY_H_
#define RINGFOLD_KERNELS_CPU_HOST_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace ringfold::cpu {

// Memory for workspaces, with any contents. Small blocks come from the heap. Large ones
// are mapped, so that they come in huge pages and go back to the system. But new pages cost more
// than a copy into them. So the newest mapping is kept for as long as the rest of a model's layer
// may take, and grows or shrinks into the next. Thread-safe.
class HostMemory {
 public:
  // It must not outlive the HostMemory.
  using Block = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

  explicit HostMemory(absl::Duration keep_for = absl::Seconds(10));
  ~HostMemory();

  absl::StatusOr<Block> Allocate(int64_t bytes);

 private:
  void Free(std::span<std::byte> mapping, int64_t serial);
  void ReleaseSpares(absl::Duration keep_for);

  absl::Mutex mutex_;
  std::span<std::byte> spare_ ABSL_GUARDED_BY(mutex_);
  int64_t newest_ ABSL_GUARDED_BY(mutex_) = 0;  // A serial number.
  double spare_since_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread releaser_;
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_HOST_MEMORY_H_

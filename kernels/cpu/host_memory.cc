#include "kernels/cpu/host_memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/util.h"

namespace ringfold::cpu {
namespace {

constexpr int64_t kLine = 64, kHugePage = 2 * kMiB;

std::span<std::byte> Map(size_t size) {
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return {};
  madvise(data, size, MADV_HUGEPAGE);  // Only a wish.
  return {static_cast<std::byte*>(data), size};
}

void Unmap(std::span<std::byte> mapping) {
  if (!mapping.empty()) munmap(mapping.data(), mapping.size());
}

// Keeps as many of the pages as fit. `mapping` may be empty, and so is the result of a failure.
std::span<std::byte> Resize(std::span<std::byte> mapping, size_t size) {
  if (mapping.size() == size) return mapping;
  void* data =
      mapping.empty() ? MAP_FAILED : mremap(mapping.data(), mapping.size(), size, MREMAP_MAYMOVE);
  if (data != MAP_FAILED) return {static_cast<std::byte*>(data), size};
  Unmap(mapping);
  return Map(size);
}

}  // namespace

HostMemory::HostMemory(absl::Duration keep_for)
    : releaser_(&HostMemory::ReleaseSpares, this, keep_for) {}

HostMemory::~HostMemory() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  releaser_.join();
  Unmap(spare_);
}

absl::StatusOr<HostMemory::Block> HostMemory::Allocate(int64_t bytes) {
  Block block;
  if (bytes < kHugePage) {
    block = {static_cast<std::byte*>(std::aligned_alloc(kLine, RoundUp(bytes + 1, kLine))),
             std::free};
  } else {
    const size_t size = RoundUp(bytes, kHugePage);  // Linux aligns only whole huge pages.
    absl::ReleasableMutexLock lock(mutex_);
    const int64_t serial = ++newest_;
    std::span<std::byte> mapping = std::exchange(spare_, {});
    lock.Release();
    mapping = Resize(mapping, size);
    block = {mapping.data(), [this, mapping, serial](std::byte*) { Free(mapping, serial); }};
  }
  if (block) return block;
  return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(bytes)));
}

// A newer block may have been admitted in this one's place, so this one must not linger beside it.
void HostMemory::Free(std::span<std::byte> mapping, int64_t serial) {
  if (const absl::MutexLock lock(mutex_); serial == newest_) {
    spare_ = mapping;
    spare_since_ = Now();
    return;
  }
  Unmap(mapping);
}

void HostMemory::ReleaseSpares(absl::Duration keep_for) {
  while (true) {
    absl::ReleasableMutexLock lock(mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&closing_), keep_for / 2)) return;
    if (absl::Seconds(Now() - spare_since_) < keep_for) continue;
    const std::span<std::byte> mapping = std::exchange(spare_, {});
    lock.Release();
    Unmap(mapping);
  }
}

}  // namespace ringfold::cpu

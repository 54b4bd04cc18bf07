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

}  // namespace

HostMemory::HostMemory(absl::Duration keep_for)
    : releaser_(&HostMemory::ReleaseSpares, this, keep_for) {}

HostMemory::~HostMemory() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  releaser_.join();
  Unmap(ExchangeSpare({}));
}

absl::StatusOr<HostMemory::Block> HostMemory::Allocate(int64_t bytes) {
  Block block;
  if (bytes < kHugePage) {
    block = {static_cast<std::byte*>(std::aligned_alloc(kLine, RoundUp(bytes + 1, kLine))),
             std::free};
  } else {
    const size_t size = RoundUp(bytes, kHugePage);
    std::span<std::byte> mapping = ExchangeSpare({});
    if (mapping.size() != size) {
      Unmap(mapping);
      mapping = Map(size);
    }
    block = {mapping.data(), [this, mapping](std::byte*) { Unmap(ExchangeSpare(mapping)); }};
  }
  if (block) return block;
  return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", FormatBytes(bytes)));
}

std::span<std::byte> HostMemory::ExchangeSpare(std::span<std::byte> mapping) {
  const absl::MutexLock lock(mutex_);
  spare_since_ = Now();
  return std::exchange(spare_, mapping);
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

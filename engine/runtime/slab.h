#ifndef RINGFOLD_ENGINE_RUNTIME_SLAB_H_
#define RINGFOLD_ENGINE_RUNTIME_SLAB_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "engine/base/index_set.h"

namespace ringfold {

// A device's pages of contexts. Each is a range of one sparse space, which its user deals out, so a
// slab itself need remember nothing but their contents. Thread-safe.
class Slab {
 public:
  using Memory = std::shared_ptr<std::byte>;

  static constexpr int64_t kAlignment = 64;
  // The space for pages of so many bytes in all. The rest allows for the gaps between them.
  static constexpr int64_t SpaceFor(int64_t bytes) { return std::min(bytes, int64_t{1} << 42) * 4; }

  virtual ~Slab() = default;

  // Memory for a new page, which changes nothing yet. It lasts beyond its Memory only after Keep.
  virtual absl::StatusOr<Memory> New(Range page) = 0;
  virtual void Keep(Range page) = 0;
  virtual absl::StatusOr<Memory> Find(Range page) = 0;
  // From a page that no queued work writes to, to a new one. It blocks.
  virtual absl::Status Copy(std::span<const std::byte> from, std::byte* to) = 0;
  // From the host's memory. Later copies and steps see it.
  virtual absl::Status Write(std::span<const std::byte> from, std::byte* to) = 0;
  // Gives back the memory of a range that holds no page any more.
  virtual void Free(Range unused) = 0;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_RUNTIME_SLAB_H_

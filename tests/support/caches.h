// Paged caches of the test's own, for Engine::MakeCachePlan.

#ifndef RINGFOLD_TESTS_SUPPORT_CACHES_H_
#define RINGFOLD_TESTS_SUPPORT_CACHES_H_

#include <functional>
#include <memory>
#include <vector>

#include "engine/api.h"
#include "engine/reference/oracle.h"

namespace ringfold::test {

// One rank's cache for a packed case, in memory of the engine's that the host can address. Its
// pages are shuffled, and start as NaN. By the seed they are K's and V's arrays, or in the
// KvFormat.
class PagedCache {
 public:
  PagedCache(Engine& engine, const reference::Case& c, int64_t page_tokens, int world,
             uint32_t seed);

  // A step that takes each sequence from `from_end` keys before its end to `to_end` before it. It
  // has the case's queries if `attends`.
  CachePlan Plan(int64_t from_end, int64_t to_end, bool attends);
  absl::Status Run(const CachePlan& plan, Stream& stream, int64_t portions = 1);
  reference::Outputs Results() const;

  CacheBindings& tensors() { return tensors_; }

 private:
  TensorView Put(const reference::Array& array);
  TensorView Put(const std::vector<int64_t>& values, std::vector<int64_t> shape = {});
  TensorView Blank(DType dtype, std::vector<int64_t> shape);

  Engine& engine_;
  const reference::Case case_;
  const uint32_t seed_;
  CacheOptions options_;
  CacheBindings tensors_;
  std::vector<std::shared_ptr<std::byte>> memory_;
  std::span<std::byte> workspace_;
};

// Fills a cache on each engine, and then appends each sequence's last `appended` keys and attends.
// Every rank must get the same bits.
reference::Outputs RunOnCaches(const std::vector<std::unique_ptr<Engine>>& engines,
                               const reference::Case& c, int64_t appended, int64_t page_tokens,
                               uint32_t seed, const std::function<Stream&(int rank)>& stream_of,
                               int64_t portions = 1);

}  // namespace ringfold::test

#endif  // RINGFOLD_TESTS_SUPPORT_CACHES_H_

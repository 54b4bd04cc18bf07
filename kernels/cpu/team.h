#ifndef RINGFOLD_KERNELS_CPU_TEAM_H_
#define RINGFOLD_KERNELS_CPU_TEAM_H_

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "engine/base/index_set.h"
#include "engine/base/util.h"
#include "hwy/contrib/thread_pool/thread_pool.h"

namespace ringfold::cpu {

// The threads that compute, of which the compute stream's own is one.
class Team {
 public:
  explicit Team(int threads) : pool_(threads - 1) {}

  int64_t size() const { return static_cast<int64_t>(pool_.NumWorkers()); }
  int64_t tasks_done() const { return tasks_done_; }

  // For a task that may take long.
  void NoteProgress() { tasks_done_.fetch_add(1, std::memory_order_relaxed); }

  // Spreads the indices over the threads, in order, one at a time.
  void ForEach(Range indices, absl::FunctionRef<void(int64_t)> visit) {
    std::atomic<int64_t> next = indices.begin;
    pool_.Run(0, std::min(size(), indices.size()), [&](uint64_t, size_t) {
      for (int64_t index = next++; index < indices.end; index = next++) {
        visit(index);
        NoteProgress();
      }
    });
  }

  // Spreads tokens over the threads, in chunks that fit in the L2 cache.
  void ForEachChunk(int64_t tokens, int64_t token_bytes, absl::FunctionRef<void(Range)> visit) {
    if (tokens * token_bytes == 0) return;
    const int64_t chunk = CeilDiv(128 << 10, token_bytes);
    ForEach({0, CeilDiv(tokens, chunk)},
            [&](int64_t i) { visit({i * chunk, std::min(tokens, (i + 1) * chunk)}); });
  }

 private:
  hwy::ThreadPool pool_;
  std::atomic<int64_t> tasks_done_ = 0;
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_TEAM_H_

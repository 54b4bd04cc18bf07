#ifndef RINGFOLD_SERVER_WORKER_PAGE_STORE_H_
#define RINGFOLD_SERVER_WORKER_PAGE_STORE_H_

#include <cstdint>
#include <memory>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "engine/runtime/backend.h"
#include "server/common/messages.h"

namespace ringfold {

// A worker's pages of contexts. Thread-safe.
class PageStore {
 public:
  using Pages = absl::flat_hash_map<int64_t, std::shared_ptr<std::byte>>;  // By id.

  // `backend` must outlive it.
  PageStore(Backend& backend, int rank) : backend_(backend), rank_(rank) {}

  // The memory of a step's pages. Those that it makes are also put in `made`, and last only if they
  // are then given to Keep.
  absl::StatusOr<PageMemory> For(const rpc::StepSpec& step, Pages& made);
  void Keep(Pages pages);
  void Free(std::span<const int64_t> ids);

 private:
  absl::StatusOr<std::shared_ptr<std::byte>> Find(int64_t id);

  Backend& backend_;
  const int rank_;
  absl::Mutex mutex_;
  Pages pages_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_PAGE_STORE_H_

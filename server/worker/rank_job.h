#ifndef RINGFOLD_SERVER_WORKER_RANK_JOB_H_
#define RINGFOLD_SERVER_WORKER_RANK_JOB_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "engine/runtime/execution.h"
#include "server/transfer/shared_region.h"

namespace ringfold {

// One rank's part of a job, and its tensors: in the wire's order by the coordinator's orders, or in
// any order straight from clients. Thread-safe.
class RankJob {
 public:
  // It is not sealed before `ready`, if that is given, is reached. The execution must keep that
  // alive.
  RankJob(std::shared_ptr<Execution> execution, const Request& request, const Event* ready);

  // Does an order's inputs, share, seal and reads. It fails too if a client has made a mistake.
  absl::Status Obey(const rpc::JobOrder& order, rpc::Answer& answer);
  // Tokens are as in the API's Shard. A mistake fails the job too.
  absl::Status Put(std::string_view tensor, int64_t first_token, const absl::Cord& bytes);

  // Runs a slice of a sealed job.
  absl::Status Launch(const Slice& slice,
                      absl::AnyInvocable<void(absl::StatusOr<Usage>, bool is_last) &&> done);

  // Waits until the last slice is over, or the job is abandoned.
  void AwaitEnd();
  // Gives an output in pieces of about a chunk, once the last slice is over.
  absl::Status Get(std::string_view tensor, Range tokens,
                   absl::FunctionRef<absl::Status(int64_t first_token, absl::Cord)> send);

  // Has `cancel` called if the job is abandoned while the result lives. Then a client that has
  // stalled cannot keep the workspace.
  std::shared_ptr<void> OnAbandon(std::function<void()> cancel);
  void Abandon();

 private:
  enum class Phase : uint8_t { kLoading, kSealed, kDone, kAbandoned };

  // This rank's part of a tensor.
  struct Holding {
    const WireTensor* wire;
    const Port* port;
    const Buffer* buffer;
    IndexSet all;  // The tensor's tokens, by which the API's are counted.

    int64_t token_bytes() const { return buffer->heads.size() * wire->row_bytes; }
    IndexSet TokensAt(Range indices) const;
  };
  std::optional<Holding> Find(bool is_output, std::string_view name) const;

  // Where the rank has come to in a tensor on the wire, of which it must have `bytes` left.
  absl::StatusOr<WireCursor*> CursorOf(bool is_output, int tensor, int64_t bytes);
  // On every path a cursor says where bytes belong. These two move those that are in messages.
  absl::Status Load(WireCursor& cursor, absl::Cord bytes);
  absl::StatusOr<absl::Cord> Store(WireCursor& cursor, int64_t size);
  absl::Status Share(const rpc::Share& order);
  bool BecomesReady() const;
  absl::Status Tally(bool seal, rpc::Answer& answer);
  absl::Status PutLocked(std::string_view tensor, int64_t first_token, const absl::Cord& bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Require(Phase phase) const;

  const std::shared_ptr<Execution> execution_;
  const Problem& problem_;
  const Event* const ready_;
  std::atomic<Phase> phase_ = Phase::kLoading;

  // Only Obey uses these, and its calls do not overlap.
  absl::flat_hash_map<std::pair<bool, int>, WireCursor> cursors_;
  absl::flat_hash_map<std::string, std::unique_ptr<SharedRegion>> regions_;

  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, IndexSet> put_
      ABSL_GUARDED_BY(mutex_);  // For each direct input.
  int64_t direct_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status mistake_ ABSL_GUARDED_BY(mutex_);
  std::list<std::function<void()>> cancels_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_RANK_JOB_H_

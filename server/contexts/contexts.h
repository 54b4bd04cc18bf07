#ifndef RINGFOLD_SERVER_CONTEXTS_CONTEXTS_H_
#define RINGFOLD_SERVER_CONTEXTS_CONTEXTS_H_

#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "server/common/await.h"
#include "server/contexts/page_table.h"

namespace ringfold {

// The replica's contexts. `caller` is the credential of a call, and the errors are those that
// context.proto lists. Calls on one context take turns. Thread-safe.
class Contexts {
 public:
  // `metrics` must outlive it.
  Contexts(Metrics& metrics, double ttl_seconds);
  ~Contexts();

  void set_replica_address(std::string address);
  int64_t count();

  // Carries the contexts into a new epoch, before that serves any call. Those are lost that had a
  // page in a slab which has not come back.
  void Adopt(const std::shared_ptr<Scheduler>& scheduler);

  absl::StatusOr<v1::ContextInfo> Create(const std::string& caller, v1::ContextSpec spec);
  absl::StatusOr<v1::ContextInfo> Fork(const std::string& caller,
                                       const v1::ForkContextRequest& request,
                                       KeepWaiting keep_waiting);
  absl::StatusOr<v1::ContextInfo> Truncate(const std::string& caller,
                                           const v1::TruncateContextRequest& request,
                                           KeepWaiting keep_waiting);
  absl::Status Drop(const std::string& caller, const std::string& id, KeepWaiting keep_waiting);
  v1::ListContextsResponse List(const std::string& caller);

  // Completes `spec` from its header, calls `run` with it, and applies the step if that succeeds.
  // `retry_keys` has one for each of its producers, and any of them then names the step.
  absl::Status Step(const std::string& caller, const std::shared_ptr<Scheduler>& scheduler,
                    rpc::StepSpec& spec, std::span<const std::string> retry_keys,
                    KeepWaiting keep_waiting, absl::FunctionRef<absl::Status(Growth&)> run);

 private:
  struct Context {
    std::string id, owner;
    v1::ContextSpec spec;
    PageTable table;
    absl::Status loss;
    double last_used = 0;
    bool is_held =
        false;  // Then only the holder may change it, and it may read it without the lock.
    std::vector<std::string> retry_keys;  // Of the last step, which began at retry_length.
    int64_t retry_length = 0;
    int64_t version = 0;
    int64_t kept_length = 0;  // Of the version before.

    // Whether its last step had this retry key, and began at this length.
    bool LastStepWas(const std::string& retry_key, int64_t length) const;
    // Whether it has the first `length` tokens of the version that a request expects.
    template <typename Request>
    absl::Status CheckPrefix(const Request& request, int64_t length) const;
  };
  class Hold;

  absl::StatusOr<Context*> Find(const std::string& caller, const std::string& id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<v1::ContextInfo> Add(Context context);
  // Leaves the old one in `table`, to be destroyed without the lock, since that writes to workers.
  void Replace(Context& context, PageTable& table) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::unique_ptr<Context> Remove(const std::string& id, prometheus::Counter& ends)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Why it can no longer be used, if so.
  static absl::Status EndOf(const Context& context);
  v1::ContextInfo Describe(const Context& context) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Sweep();

  Metrics& metrics_;
  const double ttl_seconds_;
  const std::string replica_;  // An id is this and a secret.
  Slabs slabs_;

  absl::Mutex mutex_;
  std::string replica_address_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::unique_ptr<Context>> all_ ABSL_GUARDED_BY(mutex_);
  // What became of those that are gone, as far back as there is room.
  absl::flat_hash_map<std::string, absl::Status> ends_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> end_order_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const Epoch> epoch_ ABSL_GUARDED_BY(mutex_);
  int holds_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_adopting_ ABSL_GUARDED_BY(mutex_) = false;  // Then no call may take a hold.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread sweeper_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_CONTEXTS_H_

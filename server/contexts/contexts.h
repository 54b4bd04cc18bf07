#ifndef RINGFOLD_SERVER_CONTEXTS_CONTEXTS_H_
#define RINGFOLD_SERVER_CONTEXTS_CONTEXTS_H_

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "server/common/await.h"
#include "server/contexts/page_table.h"

namespace ringfold {

// The replica's contexts. `caller` is the credential of a call, and the errors are those that
// context.proto lists. Calls on one context take turns. Thread-safe.
class Contexts {
 public:
  // Both must outlive it.
  Contexts(Group& group, Metrics& metrics, double ttl_seconds);
  ~Contexts();

  void set_replica_address(std::string address);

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
    std::shared_ptr<const Epoch> epoch;
    PageTable table;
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
  v1::ContextInfo Describe(const Context& context) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  void Sweep();

  Group& group_;
  Metrics& metrics_;
  const double ttl_seconds_;
  const std::string replica_;  // An id is this, its epoch and a secret.

  absl::Mutex mutex_;
  std::string replica_address_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::unique_ptr<Context>> all_ ABSL_GUARDED_BY(mutex_);
  // What became of those that are gone, as far back as there is room.
  std::map<int64_t, std::string> faults_ ABSL_GUARDED_BY(mutex_);  // By epoch.
  absl::flat_hash_set<std::string> expired_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> expiry_order_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread sweeper_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_CONTEXTS_H_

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
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "server/common/await.h"
#include "server/contexts/journal.h"

namespace ringfold {

// The replica's contexts. `caller` is the credential of a call, and the errors are those that
// context.proto lists. Calls on one context take turns. Thread-safe.
class Contexts {
 public:
  // As in ContextInfo.
  struct Whereabouts {
    std::string replica_address, successor_address;
  };

  struct Options {
    double ttl_seconds = 3600;
    Slabs::Options slabs;
    bool recovers = true;  // Whether it takes over those in the journal of an earlier coordinator.
  };

  // `metrics` must outlive it.
  Contexts(Metrics& metrics, const Options& options);
  ~Contexts();

  void set_whereabouts(Whereabouts whereabouts);
  int64_t count();
  bool survive_restart() const { return journal_.is_kept(); }

  // Carries the contexts into a new epoch, before that serves any call. Pages whose slab has not
  // come back are made anew from their copies, and a context is lost if one has none.
  absl::Status Adopt(const std::shared_ptr<Scheduler>& scheduler);

  absl::StatusOr<v1::ContextInfo> Create(const std::string& caller, v1::ContextSpec spec,
                                         KeepWaiting keep_waiting);
  absl::StatusOr<v1::ContextInfo> Fork(const std::string& caller,
                                       const v1::ForkContextRequest& request,
                                       KeepWaiting keep_waiting);
  absl::StatusOr<v1::ContextInfo> Truncate(const std::string& caller,
                                           const v1::TruncateContextRequest& request,
                                           KeepWaiting keep_waiting);
  absl::Status Drop(const std::string& caller, const std::string& id, KeepWaiting keep_waiting);
  absl::StatusOr<v1::ListContextsResponse> List(const std::string& caller);

  // Completes `spec` from its header, calls `run` with it, and applies the step if that succeeds.
  // `retry_keys` has one for each of its producers, and any of them then names the step.
  absl::Status Step(const std::string& caller, const std::shared_ptr<Scheduler>& scheduler,
                    rpc::StepSpec& spec, std::span<const std::string> retry_keys,
                    KeepWaiting keep_waiting, absl::FunctionRef<absl::Status(Growth&, Escort)> run);

  // For contexts that come from a file or from another replica.
  Slabs& slabs() { return slabs_; }
  double ttl_seconds() const { return ttl_seconds_; }
  // It counts against the rank's memory from now on.
  absl::StatusOr<std::shared_ptr<Slabs::Page>> NewPage(Scheduler& scheduler, int rank,
                                                       int64_t bytes, KeepWaiting keep_waiting);
  // The first gives it an id. The second takes all of them or none, with the ids that they have.
  absl::StatusOr<v1::ContextInfo> Add(ContextState context, KeepWaiting keep_waiting);
  absl::Status Receive(std::vector<ContextState> contexts);

  // For contexts that go there. A snapshot's pages do not change.
  absl::StatusOr<ContextState> Snapshot(const std::string& caller,
                                        const v1::SaveContextRequest& request,
                                        KeepWaiting keep_waiting);
  std::vector<std::string> Ids();
  // Visits it as its last step left it, if it still exists. A step may be under way, so `visit`
  // must be quick and must not copy the table.
  void Inspect(const std::string& id, absl::FunctionRef<void(const ContextState&)> visit);
  std::vector<state::v1::Context> Records();
  // From now on it takes no context but forks, since no other would be sent on.
  void Close();
  // While they are frozen, no call begins or takes effect.
  void Freeze(bool is_frozen);
  bool is_frozen();
  // Ends that for good: they are elsewhere now, and every call fails with `reason`.
  void Depart(absl::Status reason);

 private:
  using Context = ContextState;
  class Hold;

  absl::Status Recover(Epoch& epoch);
  absl::Status MendPages(Scheduler& scheduler);

  // It is a fork if `hold` has a context.
  absl::StatusOr<v1::ContextInfo> Add(Context context, Hold& hold, KeepWaiting keep_waiting);
  std::vector<const Context*> Living() const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Context*> Find(const std::string& caller, const std::string& id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AwaitThaw(KeepWaiting keep_waiting) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckRoom(size_t more) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  Context& Insert(Context context) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Leaves the old one in `table`, to be destroyed once the journal is synced.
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
  Journal journal_;                           // Changes are noted under the lock.
  bool may_recover_, needs_mending_ = false;  // Only Adopt uses these.

  absl::Mutex mutex_;
  absl::flat_hash_set<std::string> replicas_ ABSL_GUARDED_BY(mutex_);  // Whose contexts are here.
  Whereabouts whereabouts_ ABSL_GUARDED_BY(mutex_);
  bool is_frozen_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status closure_ ABSL_GUARDED_BY(mutex_);
  absl::Status departure_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, std::unique_ptr<Context>> all_ ABSL_GUARDED_BY(mutex_);
  // What became of those that are gone, as far back as there is room.
  absl::flat_hash_map<std::string, absl::Status> ends_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> end_order_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const Epoch> epoch_ ABSL_GUARDED_BY(mutex_);  // The last that was adopted.
  int holds_ ABSL_GUARDED_BY(mutex_) = 0;
  bool is_adopting_ ABSL_GUARDED_BY(mutex_) = false;  // Then no call may take a hold.
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread sweeper_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_CONTEXTS_H_

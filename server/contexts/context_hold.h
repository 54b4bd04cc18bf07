#ifndef RINGFOLD_SERVER_CONTEXTS_CONTEXT_HOLD_H_
#define RINGFOLD_SERVER_CONTEXTS_CONTEXT_HOLD_H_

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "engine/base/util.h"
#include "server/contexts/contexts.h"

namespace ringfold {

// Holds some contexts for one call, all at once so that two calls cannot wait for each other. While
// there is a hold, even on none, no epoch is adopted.
class Contexts::Hold {
 public:
  explicit Hold(Contexts& all) : all_(all) {}
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  ~Hold() {
    const absl::MutexLock lock(all_.mutex_);
    for (Context* context : contexts) {
      context->is_held = false;
      context->last_used = Now();
    }
    all_.holds_ -= is_counted_ ? 1 : 0;
  }

  // Holds none, and does not wait. The caller has the lock.
  absl::Status Begin() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    // Before the first epoch, it does not know which contexts a journal has.
    if (all_.is_adopting_ || !all_.epoch_) return absl::UnavailableError("the group is forming");
    if (!std::exchange(is_counted_, true)) ++all_.holds_;
    return absl::OkStatus();
  }

  absl::Status Take(const std::string& caller, const std::vector<std::string>& ids,
                    KeepWaiting keep_waiting) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const absl::MutexLock lock(all_.mutex_);
    const auto is_held = [&](const std::string& id) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const auto found = all_.all_.find(id);
      return found != all_.all_.end() && found->second->owner == caller && found->second->is_held;
    };
    RETURN_IF_ERROR(Await(
        all_.mutex_,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          return !all_.is_adopting_ && !all_.is_frozen_ && std::ranges::none_of(ids, is_held);
        },
        keep_waiting));
    RETURN_IF_ERROR(all_.departure_);
    RETURN_IF_ERROR(Begin());
    for (const std::string& id : ids) {
      ASSIGN_OR_RETURN(Context * context, all_.Find(caller, id));
      context->is_held = true;
      contexts.push_back(context);
    }
    return absl::OkStatus();
  }

  // A new context, without an id, that shares the first tokens of the one that a request names.
  template <typename Request>
  absl::StatusOr<Context> Prefix(const std::string& caller, const Request& request,
                                 KeepWaiting keep_waiting) {
    RETURN_IF_ERROR(Take(caller, {request.id()}, keep_waiting));
    const Context& parent = *contexts[0];
    const int64_t length = request.has_length() ? request.length() : parent.table.length();
    RETURN_IF_ERROR(parent.CheckPrefix(request, length));
    return Context{.owner = caller, .spec = parent.spec, .table = parent.table.Prefix(length)};
  }

  std::vector<Context*> contexts;

 private:
  Contexts& all_;
  bool is_counted_ = false;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_CONTEXT_HOLD_H_

#ifndef RINGFOLD_SERVER_CONTEXTS_CONTEXT_STATE_H_
#define RINGFOLD_SERVER_CONTEXTS_CONTEXT_STATE_H_

#include <algorithm>
#include <string>
#include <vector>

#include "engine/base/status.h"
#include "server/contexts/page_table.h"

namespace ringfold {

// The part of an id that names the replica which made the context.
inline std::string_view ReplicaOf(std::string_view id) { return id.substr(0, id.find('-')); }

// Checks it, and fills in the defaults.
absl::Status CompleteSpec(v1::ContextSpec& spec, double longest_ttl);

// All that the coordinator knows of a context.
struct ContextState {
  std::string id, owner;
  v1::ContextSpec spec;
  PageTable table;
  int64_t version = 0;
  int64_t kept_length = 0;              // Of the version before.
  std::vector<std::string> retry_keys;  // Of the last step, which began at retry_length.
  int64_t retry_length = 0;

  absl::Status loss;
  double last_used = 0;
  bool has_changed = false;  // On this replica.
  // Then only the holder may change it, and it may read it without the lock.
  bool is_held = false;

  // Whether its last step had this retry key, and began at this length.
  bool LastStepWas(const std::string& retry_key, int64_t length) const {
    return !retry_key.empty() && length == retry_length &&
           std::ranges::count(retry_keys, retry_key) > 0;
  }

  absl::Status Overtaken(std::string_view name, int64_t expected) const {
    return absl::AbortedError(absl::StrCat(name, " was truncated by another call: its version is ",
                                           version, "; expected_version is ", expected));
  }

  // Whether it has the first `length` tokens of the version that a request expects.
  template <typename Request>
  absl::Status CheckPrefix(const Request& request, int64_t length) const {
    const int64_t expected = request.has_expected_version() ? request.expected_version() : version;
    if (expected != version && length > (expected == version - 1 ? kept_length : 0))
      return Overtaken("the context", expected);
    if (length < 0 || length > table.length())
      return Invalid("length is ", length, "; expected 0 to the context's ", table.length());
    if (length == 0 || length >= table.evicted()) return absl::OkStatus();
    return Invalid("length is ", length, ", but by keep_tokens the context has evicted its first ",
                   table.evicted(), " tokens; expected 0, or at least that many");
  }
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_CONTEXT_STATE_H_

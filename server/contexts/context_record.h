// One context, to and from its record in state.proto.

#ifndef RINGFOLD_SERVER_CONTEXTS_CONTEXT_RECORD_H_
#define RINGFOLD_SERVER_CONTEXTS_CONTEXT_RECORD_H_

#include <memory>
#include <vector>

#include "ringfold/state/v1/state.pb.h"
#include "server/contexts/context_state.h"

namespace ringfold {

// A context whose record need list only the pages that it does not have of `base`, if there is one.
struct Delta {
  const ContextState* context = nullptr;
  std::string_view base_id;
  const PageTable* base = nullptr;
};

// In an order in which forks are neighbours, each with the one before as its base.
std::vector<Delta> Chain(std::vector<const ContextState*> contexts);

// Pages are named by their serials.
state::v1::Context ToRecord(const Delta& delta);

// Both may give null. `page` is given a name, and the size that it should have.
struct RecordLookup {
  absl::FunctionRef<const PageTable*(const std::string& id)> base;
  absl::FunctionRef<std::shared_ptr<Slabs::Page>(int64_t name, int64_t bytes)> page;
};
absl::StatusOr<ContextState> FromRecord(const state::v1::Context& record, double longest_ttl,
                                        Slabs& slabs, RecordLookup lookup);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_CONTEXT_RECORD_H_

#ifndef RINGFOLD_SERVER_CONTEXTS_REPLAY_H_
#define RINGFOLD_SERVER_CONTEXTS_REPLAY_H_

#include <span>
#include <vector>

#include "server/contexts/context_record.h"

namespace ringfold {

// The contexts at the end of a journal. Their pages have those of their places that are with the
// present holders.
absl::StatusOr<std::vector<ContextState>> Replay(std::span<const state::v1::Entry> entries,
                                                 double longest_ttl, Slabs& slabs);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_REPLAY_H_

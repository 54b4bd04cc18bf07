// Keeps the copies of pages as their homes are, and makes anew whichever of them are gone.

#ifndef RINGFOLD_SERVER_CONTEXTS_COPIES_H_
#define RINGFOLD_SERVER_CONTEXTS_COPIES_H_

#include <span>

#include "server/contexts/page_table.h"

namespace ringfold {

// Copies what a step has appended to `tables`, before their new pages are kept.
absl::Status Mirror(std::span<const PageTable> tables, const rpc::StepSpec& step, Epoch& epoch);

// Gives each page a place for `role`, if it lacks one, filled from one that it has. Returns for how
// many there was no room.
absl::StatusOr<int64_t> Mend(std::span<const PageTable* const> tables, Slabs::Role role,
                             Slabs& slabs, Scheduler& scheduler);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_COPIES_H_

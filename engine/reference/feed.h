// Moves whole tensors into and out of one rank, as the coordinator does a chunk at a time.

#ifndef RINGFOLD_ENGINE_REFERENCE_FEED_H_
#define RINGFOLD_ENGINE_REFERENCE_FEED_H_

#include "engine/reference/oracle.h"
#include "engine/runtime/execution.h"

namespace ringfold::reference {

// Plans, and uploads the case's inputs in chunks that end within elements.
absl::StatusOr<std::shared_ptr<Execution>> Load(const Case& c,
                                                std::shared_ptr<const Problem> problem,
                                                Schedule schedule, Backend& backend,
                                                Transport* transport, PageMemory pages);

// From the start of the backend's slab, which must hold nothing.
absl::StatusOr<PageMemory> NewPages(const Problem& problem, int rank, Backend& backend);

// Full of NaN, so that bytes which no rank holds show.
Outputs BlankOutputs(const Problem& problem);
absl::Status Download(const Execution& execution, Outputs& outputs);

}  // namespace ringfold::reference

#endif  // RINGFOLD_ENGINE_REFERENCE_FEED_H_

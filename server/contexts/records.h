// All of a replica's contexts, to and from the records of state.proto.

#ifndef RINGFOLD_SERVER_CONTEXTS_RECORDS_H_
#define RINGFOLD_SERVER_CONTEXTS_RECORDS_H_

#include "ringfold/state/v1/state.pb.h"
#include "server/contexts/contexts.h"

namespace ringfold {

using Record = state::v1::Record;

// Sends the pages while the contexts are still being stepped. Then it freezes them, sends what has
// changed meanwhile, and calls `commit`, which gives what their calls are to fail with from then
// on. After a failure they are served as before.
absl::Status SendContexts(Contexts& contexts, Epoch& epoch,
                          absl::FunctionRef<absl::Status(Record)> write,
                          absl::FunctionRef<absl::Status(absl::Status& departure)> commit);

// Takes all of them, with their ids, owners and shared pages, or none.
absl::Status ReceiveContexts(Contexts& contexts, Scheduler& scheduler,
                             absl::FunctionRef<absl::StatusOr<Record>()> read,
                             KeepWaiting keep_waiting);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_RECORDS_H_

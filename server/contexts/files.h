// One context, to and from the bytes of its file.

#ifndef RINGFOLD_SERVER_CONTEXTS_FILES_H_
#define RINGFOLD_SERVER_CONTEXTS_FILES_H_

#include <optional>
#include <string>

#include "server/contexts/contexts.h"

namespace ringfold {

absl::Status SaveContext(const ContextState& snapshot, Epoch& epoch,
                         absl::FunctionRef<absl::Status(absl::Cord)> write);

// `read` gives the file's next bytes, or nothing at its end.
absl::StatusOr<v1::ContextInfo> LoadContext(
    Contexts& contexts, Scheduler& scheduler, const std::string& caller,
    absl::FunctionRef<absl::StatusOr<std::optional<absl::Cord>>()> read, KeepWaiting keep_waiting);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_FILES_H_

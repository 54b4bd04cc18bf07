#ifndef RINGFOLD_SERVER_CONTEXTS_STATE_FOLDER_H_
#define RINGFOLD_SERVER_CONTEXTS_STATE_FOLDER_H_

#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "proto/local.h"
#include "server/contexts/contexts.h"

namespace ringfold {

// Where a server leaves its contexts for its next start: one file, which only its user can read.
// That is a line with its version, and then each record of state.proto after its size and its
// CRC-32C, both as 4 bytes.
class StateFolder {
 public:
  // Makes the folder if need be, and waits until no other server has it.
  static absl::StatusOr<std::unique_ptr<StateFolder>> Open(const std::string& path,
                                                           KeepWaiting keep_waiting);

  bool has_contexts() const;
  // The file goes once they are served, since they will change. After a failure it stays, and
  // after UNAVAILABLE another attempt may succeed.
  absl::Status Restore(Contexts& contexts, Scheduler& scheduler, KeepWaiting keep_waiting) const;
  // The file appears whole, or not at all.
  absl::Status Store(Contexts& contexts, Epoch& epoch, KeepWaiting keep_waiting) const;

 private:
  StateFolder(const std::filesystem::path& path, Descriptor folder)
      : file_(path / "contexts"), folder_(std::move(folder)) {}

  const std::string file_;
  const Descriptor folder_;  // It holds the lock.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_STATE_FOLDER_H_

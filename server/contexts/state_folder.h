#ifndef RINGFOLD_SERVER_CONTEXTS_STATE_FOLDER_H_
#define RINGFOLD_SERVER_CONTEXTS_STATE_FOLDER_H_

#include <filesystem>
#include <memory>
#include <string>
#include <utility>

#include "proto/local.h"
#include "server/contexts/contexts.h"

namespace ringfold {

// Where a server leaves its contexts for its next start, in files that only its user can read.
//
// While it runs, a vault there has a copy of each page, and the journal. Nothing waits for that to
// reach the disk, so it outlives the process but not the host. When it stops, it writes one file
// that does: a line with its version, and then each record of state.proto after its Frame.
class StateFolder {
 public:
  // Makes the folder if need be, and waits until no other server has it.
  static absl::StatusOr<std::unique_ptr<StateFolder>> Open(const std::string& path,
                                                           KeepWaiting keep_waiting);

  const Vault& vault() const { return vault_; }
  // It changes when the host restarts.
  static std::string VaultName();
  void RemoveVault() const;

  // Whether there is that one file.
  bool has_contexts() const;
  // The file goes once they are served, since they will change. After a failure it stays, and
  // after UNAVAILABLE another attempt may succeed.
  absl::Status Restore(Contexts& contexts, Scheduler& scheduler, KeepWaiting keep_waiting) const;
  // The file appears whole, or not at all.
  absl::Status Store(Contexts& contexts, Epoch& epoch, KeepWaiting keep_waiting) const;

 private:
  StateFolder(const std::filesystem::path& path, Descriptor folder, Vault vault)
      : file_(path / "contexts"), folder_(std::move(folder)), vault_(std::move(vault)) {}

  const std::string file_;
  const Descriptor folder_;  // It holds the lock.
  const Vault vault_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_STATE_FOLDER_H_

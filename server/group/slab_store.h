#ifndef RINGFOLD_SERVER_GROUP_SLAB_STORE_H_
#define RINGFOLD_SERVER_GROUP_SLAB_STORE_H_

#include <cstdint>
#include <map>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/common/vault.h"

namespace ringfold {

// In a supervisor: holds the files that make up one slot's slab, so that its pages outlive the
// slot's workers. They are a memfd or chunks of a GPU's memory, and its vault's.
class SlabStore {
 public:
  SlabStore();
  ~SlabStore() { HangUp(); }

  // Hangs up on the last worker, and makes the socket for the next. If that fails, errno says why.
  Descriptor Connect();

 private:
  void HangUp();
  void Serve();

  std::string name_;
  std::map<int64_t, Descriptor> files_;
  Descriptor socket_;
  std::thread thread_;
};

// A worker's end of that socket. Without one, it has no files and keeps none. Not thread-safe.
class SlabFiles {
 public:
  explicit SlabFiles(Descriptor socket) : socket_(std::move(socket)) {}

  // Visits the files that earlier workers left, and returns the slab's name. If a visit fails, the
  // slab is emptied and gets a new name, which tells the coordinator that its pages are gone.
  absl::StatusOr<std::string> Open(
      absl::FunctionRef<absl::Status(int64_t key, Descriptor file)> visit) const;
  // After Open, since an emptied slab has no vault either.
  absl::StatusOr<Vault> OpenVault() const;
  // Once it returns, the store has the file or, for -1, has closed the one with that key.
  absl::Status Put(int64_t key, int file) const;

 private:
  // The vault's files have negative keys.
  LocalMessage List(absl::FunctionRef<void(int64_t key, Descriptor file)> visit) const;

  Descriptor socket_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_GROUP_SLAB_STORE_H_

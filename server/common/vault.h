#ifndef RINGFOLD_SERVER_COMMON_VAULT_H_
#define RINGFOLD_SERVER_COMMON_VAULT_H_

#include <array>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/local.h"
#include "server/common/messages.h"

namespace ringfold {

// The files in which a coordinator keeps what must outlive it, or a host: in a worker's RAM, or in
// the state folder. Only the coordinator knows what they hold. Thread-safe.
class Vault {
 public:
  // In the order of rpc::VaultFile.
  static constexpr std::array kFiles = {"copies", "stamp", "journal-0", "journal-1"};

  // `open` is given an index in kFiles.
  static absl::StatusOr<Vault> Open(absl::FunctionRef<absl::StatusOr<Descriptor>(int)> open);

  // Gives what it reads, which is short at the end of a file.
  absl::StatusOr<absl::Cord> Obey(const rpc::PageAccess& order) const;
  // Gives back the memory of copies.
  void Free(const rpc::Unused& unused) const;
  absl::Status Clear() const;

 private:
  std::array<Descriptor, kFiles.size()> files_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_COMMON_VAULT_H_

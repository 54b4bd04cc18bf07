// The files of credentials that servers and the command line both read. Errors are
// INVALID_ARGUMENT, and name the flag.

#ifndef RINGFOLD_SERVER_RPC_CREDENTIAL_FILES_H_
#define RINGFOLD_SERVER_RPC_CREDENTIAL_FILES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/common/secrets.h"

namespace ringfold {

// --token-file: a token to a line, with blank lines and # comments. It may hold none.
absl::StatusOr<std::vector<std::string>> ReadTokenFile(const std::string& path,
                                                       std::string_view flag = "--token-file");

// --tls-cert and --tls-key.
absl::StatusOr<Identity> ReadIdentity(const std::string& certificate_path,
                                      const std::string& key_path);

absl::StatusOr<std::string> ReadRoots(std::string_view flag, const std::string& path);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_CREDENTIAL_FILES_H_

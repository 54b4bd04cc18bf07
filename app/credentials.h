// Secrets come from files or the environment, never from arguments, which any user can list.

#ifndef RINGFOLD_APP_CREDENTIALS_H_
#define RINGFOLD_APP_CREDENTIALS_H_

#include <string>

#include "absl/status/statusor.h"
#include "app/flags.h"
#include "client/client.h"

namespace ringfold::cli {

absl::StatusOr<ClientOptions> ReadCredentials(const CredentialFlags& flags);

// From `path` or, if that is empty, from the environment.
absl::StatusOr<std::string> ReadJoinSecret(const std::string& path);

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_CREDENTIALS_H_

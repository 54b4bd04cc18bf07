#include "app/credentials.h"

#include <cstdlib>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "engine/base/small_file.h"
#include "server/group/supervisor.h"
#include "server/rpc/credential_files.h"

namespace ringfold::cli {
namespace {

std::string Inherited(const char* variable) {
  const char* value = std::getenv(variable);
  return std::string(absl::StripAsciiWhitespace(value != nullptr ? value : ""));
}

}  // namespace

absl::StatusOr<ClientOptions> ReadCredentials(const CredentialFlags& flags) {
  ClientOptions options;
  options.token = Inherited("RINGFOLD_TOKEN");
  if (!flags.token_file.empty()) {
    ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ReadTokenFile(flags.token_file));
    if (tokens.empty())
      return Invalid("--token-file: ", Quote(flags.token_file), " holds no token");
    options.token = tokens.front();  // So the server's own file will do.
  }
  if (!flags.tls && flags.tls_ca.empty() && flags.tls_cert.empty() && flags.tls_server_name.empty())
    return options;

  TlsOptions& tls = options.tls.emplace();
  tls.server_name = flags.tls_server_name;
  if (!flags.tls_ca.empty()) {
    ASSIGN_OR_RETURN(tls.ca, ReadRoots("--tls-ca", flags.tls_ca));
  }
  if (!flags.tls_cert.empty()) {
    ASSIGN_OR_RETURN(const Identity identity, ReadIdentity(flags.tls_cert, flags.tls_key));
    tls.cert = identity.certificate;
    tls.key = identity.key;
  }
  return options;
}

absl::StatusOr<std::string> ReadJoinSecret(const std::string& path) {
  constexpr size_t kShortest = 16;
  std::string secret = Inherited(kSecretVariable);
  if (!path.empty()) {
    ASSIGN_OR_RETURN(secret, ReadSmallFile("--join-secret-file", path));
    absl::StripAsciiWhitespace(&secret);
  }
  if (secret.size() >= kShortest && !absl::StrContains(secret, '\0')) return secret;
  return Invalid("workers that join need a secret of at least ", kShortest,
                 " characters of text, in --join-secret-file or ", kSecretVariable,
                 "; `openssl rand -hex 32` makes one");
}

}  // namespace ringfold::cli

#include "server/rpc/credential_files.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "engine/base/small_file.h"
#include "engine/base/status.h"

namespace ringfold {

absl::StatusOr<std::vector<std::string>> ReadTokenFile(const std::string& path,
                                                       std::string_view flag) {
  ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(flag, path));
  std::vector<std::string> tokens;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view token = absl::StripAsciiWhitespace(line);
    if (token.empty() || token.starts_with('#')) continue;
    if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
      return Invalid(flag, ": line ", number, " of ", Quote(path),
                     " is not a token; expected printable ASCII without spaces");
    }
    tokens.emplace_back(token);
  }
  return tokens;
}

absl::StatusOr<Identity> ReadIdentity(const std::string& certificate_path,
                                      const std::string& key_path) {
  Identity identity;
  ASSIGN_OR_RETURN(identity.certificate, ReadSmallFile("--tls-cert", certificate_path));
  ASSIGN_OR_RETURN(identity.key, ReadSmallFile("--tls-key", key_path));
  if (IsKeyOf(identity.certificate, identity.key)) return identity;
  return Invalid("--tls-cert and --tls-key must be a certificate and its unencrypted key, in PEM");
}

absl::StatusOr<std::string> ReadRoots(std::string_view flag, const std::string& path) {
  ASSIGN_OR_RETURN(std::string roots, ReadSmallFile(flag, path));
  if (IsCertificate(roots)) return roots;
  return Invalid(flag, " holds no certificate in PEM");
}

}  // namespace ringfold

#include "server/rpc/gate.h"

#include <utility>

#include "absl/strings/match.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "server/common/secrets.h"
#include "server/rpc/credential_files.h"
#include "server/rpc/listener.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

constexpr int kReloadSeconds = 1;

}  // namespace

absl::StatusOr<std::unique_ptr<Gate>> Gate::Open(const AccessOptions& options) {
  std::unique_ptr<Gate> gate(new Gate(options.token_file));
  ASSIGN_OR_RETURN(gate->tls_, WatchTls(options));
  if (!options.token_file.empty()) {
    const absl::MutexLock lock(gate->mutex_);
    RETURN_IF_ERROR(gate->ReadTokens());
    if (gate->digests_.empty())
      return Invalid("--token-file: ", Quote(options.token_file), " holds no token");
  }
  return gate;
}

absl::StatusOr<std::string> Gate::Identify(const grpc::ServerContextBase& context) {
  ASSIGN_OR_RETURN(std::string caller, CheckToken(context));
  if (!tls_) return caller;
  for (const char* property : {GRPC_X509_SUBJECT_PROPERTY_NAME, GRPC_X509_SAN_PROPERTY_NAME}) {
    for (const grpc::string_ref& name : context.auth_context()->FindPropertyValues(property))
      caller += Digest({name.data(), name.size()});
  }
  return caller;
}

absl::StatusOr<std::string> Gate::CheckToken(const grpc::ServerContextBase& context) {
  if (token_file_.empty()) return "";
  constexpr std::string_view kScheme = "Bearer ";
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end())
    return absl::UnauthenticatedError("the server needs a bearer token, and none was given");
  const std::string_view given(header->second.data(), header->second.size());
  if (!absl::StartsWithIgnoreCase(given, kScheme))
    return absl::UnauthenticatedError("the authorization is not a bearer token");
  std::string digest = Digest(given.substr(kScheme.size()));

  const absl::MutexLock lock(mutex_);
  if (Now() - last_read_ > kReloadSeconds) {
    if (const absl::Status status = ReadTokens(); !status.ok())
      Log(LogLevel::kWarning, "keeping the last tokens", {{"reason", status.message()}});
  }
  if (!digests_.contains(digest)) return absl::UnauthenticatedError("the bearer token is wrong");
  return digest;
}

absl::Status Gate::ReadTokens() {
  last_read_ = Now();
  ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ReadTokenFile(token_file_));
  digests_.clear();
  for (const std::string& token : tokens) digests_.insert(Digest(token));
  return absl::OkStatus();
}

}  // namespace ringfold

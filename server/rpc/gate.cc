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

std::string_view AuthorizationOf(const grpc::ServerContextBase& context) {
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end()) return "";
  return {header->second.data(), header->second.size()};
}

absl::StatusOr<std::string> DigestOfToken(std::string_view given) {
  constexpr std::string_view kScheme = "Bearer ";
  if (given.empty())
    return absl::UnauthenticatedError("the server needs a bearer token, and none was given");
  if (!absl::StartsWithIgnoreCase(given, kScheme))
    return absl::UnauthenticatedError("the authorization is not a bearer token");
  return Digest(given.substr(kScheme.size()));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gate>> Gate::Open(const AccessOptions& options) {
  std::unique_ptr<Gate> gate(new Gate(options));
  ASSIGN_OR_RETURN(gate->tls_, WatchTls(options));
  RETURN_IF_ERROR(gate->callers_.Open());
  RETURN_IF_ERROR(gate->operators_.Open());
  return gate;
}

absl::StatusOr<std::string> Gate::Identify(const grpc::ServerContextBase& context) {
  ASSIGN_OR_RETURN(std::string caller, CheckToken(AuthorizationOf(context)));
  if (!tls_) return caller;
  for (const char* property : {GRPC_X509_SUBJECT_PROPERTY_NAME, GRPC_X509_SAN_PROPERTY_NAME}) {
    for (const grpc::string_ref& name : context.auth_context()->FindPropertyValues(property))
      caller += Digest({name.data(), name.size()});
  }
  return caller;
}

absl::StatusOr<std::string> Gate::CheckToken(std::string_view authorization) {
  if (!callers_.is_given()) return "";
  ASSIGN_OR_RETURN(std::string digest, DigestOfToken(authorization));
  if (callers_.Has(digest) || operators_.Has(digest)) return digest;
  return absl::UnauthenticatedError("the bearer token is wrong");
}

bool Gate::IsOperator(const grpc::ServerContextBase& context) {
  return operators_.is_given() &&
         operators_.Has(DigestOfToken(AuthorizationOf(context)).value_or(""));
}

absl::Status Gate::Tokens::Open() {
  if (!is_given()) return absl::OkStatus();
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(Read());
  return digests_.empty() ? Invalid(flag_, ": ", Quote(path_), " holds no token")
                          : absl::OkStatus();
}

bool Gate::Tokens::Has(const std::string& digest) {
  const absl::MutexLock lock(mutex_);
  if (is_given() && Now() - last_read_ > kReloadSeconds) {
    if (const absl::Status status = Read(); !status.ok())
      Log(LogLevel::kWarning, "keeping the last tokens", {{"reason", status.message()}});
  }
  return digests_.contains(digest);
}

absl::Status Gate::Tokens::Read() {
  last_read_ = Now();
  ASSIGN_OR_RETURN(const std::vector<std::string> tokens, ReadTokenFile(path_, flag_));
  digests_.clear();
  for (const std::string& token : tokens) digests_.insert(Digest(token));
  return absl::OkStatus();
}

}  // namespace ringfold

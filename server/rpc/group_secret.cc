#include "server/rpc/group_secret.h"

#include "server/common/secrets.h"

namespace ringfold {
namespace {

constexpr char kGroupName[] = "ringfold-group";
constexpr double kPatienceSeconds = 10;

}  // namespace

GroupSecret::GroupSecret(const std::string& secret) {
  const auto [certificate, key] = DeriveIdentity(secret, kGroupName);
  grpc::SslServerCredentialsOptions server(
      GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  server.pem_root_certs = certificate;
  server.pem_key_cert_pairs = {{key, certificate}};
  server_tls_ = grpc::SslServerCredentials(server);
  channel_ = {grpc::SslCredentials({certificate, key, certificate}), kGroupName, kPatienceSeconds};
}

absl::StatusOr<Listener> GroupSecret::Listen(const HostPort& address,
                                             grpc::Service& service) const {
  return ringfold::Listen(address, {&service}, {server_tls_});
}

std::shared_ptr<grpc::Channel> GroupSecret::OpenChannel(const std::string& address) const {
  return ringfold::OpenChannel(address, channel_);
}

}  // namespace ringfold

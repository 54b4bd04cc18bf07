#include "server/rpc/listener.h"

#include <chrono>

#include "engine/base/status.h"
#include "grpcpp/server_builder.h"
#include "server/rpc/credential_files.h"

namespace ringfold {

void Listener::Stop() const {
  if (server) server->Shutdown(std::chrono::system_clock::now());
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> WatchTls(const AccessOptions& options) {
  constexpr int kReloadSeconds = 1;
  if (options.tls_cert.empty()) return nullptr;
  const bool is_mutual = !options.tls_client_ca.empty();
  RETURN_IF_ERROR(ReadIdentity(options.tls_cert, options.tls_key).status());
  if (is_mutual) RETURN_IF_ERROR(ReadRoots("--tls-client-ca", options.tls_client_ca).status());

  grpc::experimental::TlsServerCredentialsOptions tls(
      std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
          options.tls_key, options.tls_cert, options.tls_client_ca, kReloadSeconds));
  tls.watch_identity_key_cert_pairs();
  if (is_mutual) {
    tls.watch_root_certs();
    tls.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(tls);
}

absl::StatusOr<Listener> Listen(const HostPort& address,
                                const std::vector<grpc::Service*>& services,
                                const ListenOptions& options) {
  const std::string target = address.ToString();
  Listener listener{.address = address};
  grpc::ServerBuilder builder;
  for (const auto& [name, value] : kTransportSettings) builder.AddChannelArgument(name, value);
  // By default gRPC cancels a burst's calls from the thousandth on. Front has the limit, and says
  // so.
  for (const char* name :
       {"grpc.server.max_pending_requests", "grpc.server.max_pending_requests_hard_limit"})
    builder.AddChannelArgument(name, 1 << 16);
  builder.SetMaxReceiveMessageSize(options.max_message_bytes);
  // Keep some idle threads, so that a call does not begin by starting one.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 4);
  builder.AddListeningPort(target, options.tls ? options.tls : grpc::InsecureServerCredentials(),
                           &listener.address.port);
  for (grpc::Service* service : services) builder.RegisterService(service);
  listener.server = builder.BuildAndStart();
  if (!listener.server) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", Quote(target),
                                               ": it is in use, or not an address of this host"));
  }
  return listener;
}

}  // namespace ringfold

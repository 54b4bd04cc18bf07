#ifndef RINGFOLD_SERVER_RPC_LISTENER_H_
#define RINGFOLD_SERVER_RPC_LISTENER_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server.h"
#include "proto/rpc.h"
#include "server/rpc/access_options.h"

namespace ringfold {

struct Listener {
  std::unique_ptr<grpc::Server> server;
  HostPort address;  // With the port that was bound.

  // Cancels the calls under way, and waits for their handlers.
  void Stop() const;
};

struct ListenOptions {
  std::shared_ptr<grpc::ServerCredentials> tls;  // Null for none.
  int max_message_bytes = -1;                    // Unlimited.
};

// Credentials that follow changes to their files within about a second. Null without a certificate.
absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> WatchTls(const AccessOptions& options);

absl::StatusOr<Listener> Listen(const HostPort& address,
                                const std::vector<grpc::Service*>& services,
                                const ListenOptions& options);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_LISTENER_H_

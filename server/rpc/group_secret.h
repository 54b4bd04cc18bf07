#ifndef RINGFOLD_SERVER_RPC_GROUP_SECRET_H_
#define RINGFOLD_SERVER_RPC_GROUP_SECRET_H_

#include <memory>
#include <string>

#include "server/rpc/listener.h"

namespace ringfold {

// Guards the calls between the hosts of a group, and between replicas: mutual TLS, with a key that
// both ends derive from the secret. So the links are encrypted with no certificate to manage, and
// the secret never travels. Thread-safe.
class GroupSecret {
 public:
  explicit GroupSecret(const std::string& secret);

  absl::StatusOr<Listener> Listen(const HostPort& address, grpc::Service& service) const;
  std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address) const;

 private:
  std::shared_ptr<grpc::ServerCredentials> server_tls_;
  ChannelOptions channel_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_GROUP_SECRET_H_

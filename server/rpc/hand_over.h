// Both ends of a hand-over of contexts between replicas.

#ifndef RINGFOLD_SERVER_RPC_HAND_OVER_H_
#define RINGFOLD_SERVER_RPC_HAND_OVER_H_

#include <functional>
#include <memory>
#include <string>

#include "grpcpp/channel.h"
#include "grpcpp/impl/service_type.h"
#include "proto/rpc.h"
#include "server/coordinator.h"

namespace ringfold {

// It takes the contexts of whoever reaches it, so its listener must let in only replicas.
// `address` gives HandOverResponse's.
std::shared_ptr<grpc::Service> MakeHandOverService(Coordinator& coordinator,
                                                   std::function<std::string()> address);

// `target` is the address that `channel` leads to.
absl::Status HandOver(Coordinator& coordinator, const std::shared_ptr<grpc::Channel>& channel,
                      const HostPort& target, double seconds, KeepWaiting keep_waiting);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_HAND_OVER_H_

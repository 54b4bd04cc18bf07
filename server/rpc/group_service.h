#ifndef RINGFOLD_SERVER_RPC_GROUP_SERVICE_H_
#define RINGFOLD_SERVER_RPC_GROUP_SERVICE_H_

#include <memory>
#include <string>

#include "grpcpp/impl/service_type.h"
#include "server/group/group.h"
#include "server/rpc/local_listener.h"

namespace ringfold {

// What workers join, which `group` must outlive. The service is for those that the coordinator did
// not start, and must be behind a GroupSecret.
std::shared_ptr<grpc::Service> MakeGroupService(Group& group);
absl::StatusOr<std::unique_ptr<LocalListener>> ListenForOwnWorkers(Group& group,
                                                                   const std::string& secret);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_GROUP_SERVICE_H_

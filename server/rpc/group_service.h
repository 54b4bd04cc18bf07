#ifndef RINGFOLD_SERVER_RPC_GROUP_SERVICE_H_
#define RINGFOLD_SERVER_RPC_GROUP_SERVICE_H_

#include <memory>

#include "server/group/group.h"
#include "server/rpc/group_secret.h"

namespace ringfold {

// The service that workers join. `group` must outlive it.
std::shared_ptr<grpc::Service> MakeGroupService(Group& group, GroupSecret secret);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_GROUP_SERVICE_H_

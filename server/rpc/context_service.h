#ifndef RINGFOLD_SERVER_RPC_CONTEXT_SERVICE_H_
#define RINGFOLD_SERVER_RPC_CONTEXT_SERVICE_H_

#include <memory>

#include "grpcpp/impl/service_type.h"
#include "server/rpc/front.h"

namespace ringfold {

// ringfold.v1.ContextService. `front` must outlive it.
std::shared_ptr<grpc::Service> MakeContextService(Front& front);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_CONTEXT_SERVICE_H_

#ifndef RINGFOLD_SERVER_WORKER_DATA_SERVICE_H_
#define RINGFOLD_SERVER_WORKER_DATA_SERVICE_H_

#include <memory>

#include "server/rpc/group_secret.h"
#include "server/worker/session.h"

namespace ringfold {

// The service through which a worker's tensors come and go. Both arguments must outlive it.
std::unique_ptr<grpc::Service> MakeDataService(Session& session, const GroupSecret& secret);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_DATA_SERVICE_H_

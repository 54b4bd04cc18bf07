#ifndef RINGFOLD_SERVER_RPC_LOCAL_CALLS_H_
#define RINGFOLD_SERVER_RPC_LOCAL_CALLS_H_

#include <memory>

#include "server/rpc/front.h"
#include "server/rpc/local_listener.h"

namespace ringfold {

// Serves what LocalCalls describes, in attention.proto. `front` must outlive it.
absl::StatusOr<std::unique_ptr<LocalListener>> ListenForLocalCalls(Front& front,
                                                                   int64_t most_message_bytes);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_LOCAL_CALLS_H_

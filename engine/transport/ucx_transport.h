// The transport for host memory: shared memory within a host, and RDMA or TCP between hosts.

#ifndef RINGFOLD_ENGINE_TRANSPORT_UCX_TRANSPORT_H_
#define RINGFOLD_ENGINE_TRANSPORT_UCX_TRANSPORT_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/runtime/transport.h"

namespace ringfold {

struct UcxOptions {
  // The one to listen on, or empty for all devices. UCX_NET_DEVICES overrides it.
  std::string interface = "lo";
};

// Its Connect waits for the other ranks. It fails if any other host connects meanwhile, and
// afterwards nobody can.
absl::StatusOr<std::unique_ptr<Transport>> CreateUcxTransport(const UcxOptions& options);

// Puts the settings that suit Ringfold in the environment, where the user has not set them. Call it
// while no other thread uses the environment. Returns the names that it set.
std::vector<const char*> SetUcxDefaults();

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_TRANSPORT_UCX_TRANSPORT_H_

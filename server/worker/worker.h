#ifndef RINGFOLD_SERVER_WORKER_WORKER_H_
#define RINGFOLD_SERVER_WORKER_WORKER_H_

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/strategy/hardware.h"
#include "server/rpc/access_options.h"
#include "server/worker/session.h"

namespace ringfold {

// A worker's place in an epoch.
struct Assignment {
  int rank = 0, world = 1;
  std::vector<KernelTraits> kernels;  // Those that all the ranks have.
  std::string interface;              // On which the group joined.
};

// A device that has passed its self-test.
struct TestedDevice {
  std::string backend, description;
  bool vendor_kernel_disabled = false;
  std::string slab;  // As in Hello.
  std::vector<KernelTraits> kernels = Hardware().kernels;
  std::function<absl::StatusOr<Device>(Assignment)> open;  // Each epoch gets a new one.
};

struct WorkerOptions {
  std::string coordinator;  // Its listener for workers: an address, or if local a socket's name.
  std::string secret;
  bool is_local = false;       // Whether that coordinator started this worker.
  bool loopback_only = false;  // Whether the device's transport reaches only this host.
  std::string data_host;       // This host's address. By default, where the coordinator sees it.
  // For clients' shards: HOST:PORT, to whose port the slot is added unless it is 0; or empty for
  // none.
  std::string shard_listen;
  std::string advertised_host;  // By default, the one that it listens on.
  AccessOptions shard_tls;
  int slot = 0;                              // Orders the workers of one host.
  int64_t memory_bytes = 0, copy_bytes = 0;  // As in Hello.
  TestedDevice device;
  Vault vault;
  std::function<bool()> should_leave;
};

// Joins the coordinator's group, waiting for it if need be, and joins again whenever an epoch ends.
// Returns OK once it has left as asked, and an error if it is refused. If its device fails or
// hangs, it ends the process, so that its supervisor starts a sound one.
absl::Status RunWorker(const WorkerOptions& options);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_WORKER_H_

// Chooses a backend, and opens a worker's device. This is where implementations are named.

#ifndef RINGFOLD_APP_DEVICES_H_
#define RINGFOLD_APP_DEVICES_H_

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "app/flags.h"
#include "server/group/slab_store.h"
#include "server/worker/worker.h"

namespace ringfold::cli {

// What a group's workers will run on.
struct Placement {
  std::string backend;
  int workers = 0;
  int64_t memory_bytes = 0;                   // That each worker's device has.
  std::vector<std::string> worker_arguments;  // Those that only this backend takes.
};

// `workers` is 0 for one on each GPU, or up to `cpu_workers`. For "auto", it logs why it does not
// use GPUs, if it does not.
absl::StatusOr<Placement> Place(const DeviceFlags& flags, int workers, int cpu_workers);

// Runs the self-test. Call it before any thread is started, since it sets the libraries'
// environment.
absl::StatusOr<TestedDevice> PrepareDevice(const RankFlags& flags,
                                           const std::shared_ptr<const SlabFiles>& files);

// The same two for GPUs. In a build without CUDA, they say so.
absl::StatusOr<Placement> PlaceOnGpus(const DeviceFlags& flags, int workers);
absl::StatusOr<TestedDevice> PrepareGpu(const RankFlags& flags,
                                        const std::shared_ptr<const SlabFiles>& files);

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_DEVICES_H_

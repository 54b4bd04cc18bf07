// Engines for the devices that Ringfold has.

#ifndef RINGFOLD_ENGINE_DEVICES_H_
#define RINGFOLD_ENGINE_DEVICES_H_

#include <cstdint>
#include <memory>

#include "engine/api.h"

namespace ringfold {

struct CpuOptions {
  int threads = 1;
};

// With peers, it loads UCX, and meanwhile sets those of its variables that are not set. So no other
// thread may use the environment during the call.
absl::StatusOr<std::unique_ptr<Engine>> OpenCpu(const CpuOptions& options, const Peers& peers = {});

struct GpuOptions {
  int index = 0;
  // On sm_90 and later. It is an error if cuDNN is not installed. All ranks must use it, or none.
  bool uses_cudnn = true;
  // Whether to check each kernel against float64 first, and leave out those of cuDNN's that fail.
  bool checks_kernels = true;
  // Held for the engine's life. cuDNN's backward pass is quicker with up to 5 GiB.
  int64_t scratch_bytes = int64_t{1} << 30;
};

// NCCL's variables are left as the caller has them, for its own communicators. Like cudaSetDevice,
// this and the engine's calls make the GPU current on the calling thread. It fails with
// FAILED_PRECONDITION in a build without CUDA.
absl::StatusOr<std::unique_ptr<Engine>> OpenGpu(const GpuOptions& options, const Peers& peers = {});

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_DEVICES_H_

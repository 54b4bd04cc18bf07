#ifndef RINGFOLD_KERNELS_CUDA_CUDA_BACKEND_H_
#define RINGFOLD_KERNELS_CUDA_CUDA_BACKEND_H_

#include <memory>
#include <string>

#include "engine/runtime/backend.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/cuda/kernel_set.h"
#include "kernels/cuda/page_space.h"

namespace ringfold::cuda {

struct BackendOptions {
  const void* image = nullptr;  // device/kernels.cu, as a fat binary.
  int64_t reserved_bytes = 0;   // For workspaces and pages.
  int64_t scratch_bytes = Resources().scratch_bytes;
  int64_t spare_bytes = 0;  // That must still be free afterwards, for the transport.
  KernelSet kernels{nullptr};
  double stretch_seconds = Resources().stretch_seconds;
  std::shared_ptr<PageSpace> pages;  // By default it has its own, which ends with it.
};

// For example "NVIDIA H100 80GB HBM3, sm_90, cuDNN".
std::string Describe(const Gpu& gpu, const KernelSet& kernels);

// Loads every kernel now: loading one later could deadlock against a transfer that spins on the
// GPU.
absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const Gpu& gpu,
                                                       const BackendOptions& options);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_CUDA_BACKEND_H_

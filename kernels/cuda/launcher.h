#ifndef RINGFOLD_KERNELS_CUDA_LAUNCHER_H_
#define RINGFOLD_KERNELS_CUDA_LAUNCHER_H_

#include <array>
#include <atomic>
#include <memory>

#include "engine/runtime/backend.h"
#include "kernels/cuda/kernel_set.h"
#include "kernels/cuda/kernel_table.h"
#include "kernels/cuda/memory.h"

namespace ringfold::cuda {

// What a backend's launchers share.
struct Runtime {
  Gpu gpu;
  KernelSet kernels;
  Resources resources;
  std::shared_ptr<CUmod_st> module;
  std::array<CUfunction, kKernelCount> functions = {};
  std::unique_ptr<Memory> memory;
  mutable std::atomic<int64_t> batches_done = 0;

  // An early kernel's blocks take their places while the kernel before it still runs, and wait
  // there. That saves some microseconds, but keeps those places from other streams.
  enum Timing : uint8_t { kInTurn, kEarly };
  // Queues one of kKernels.
  absl::Status Start(int kernel, int64_t blocks, void* params, CUstream stream,
                     Timing timing = kInTurn) const;
};

// Compiles a program, and puts its table on the device. The references must outlive the result,
// whose streams must be GpuStreams.
absl::StatusOr<std::unique_ptr<Launcher>> MakeLauncher(const Runtime& runtime,
                                                       const Problem& problem,
                                                       const Schedule& schedule, PageMemory pages);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_LAUNCHER_H_

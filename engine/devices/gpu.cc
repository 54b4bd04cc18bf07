#include <utility>

#include "engine/base/status.h"
#include "engine/devices.h"
#include "engine/devices/cudnn_check.h"
#include "engine/reference/self_test.h"
#include "engine/transport/nccl_transport.h"
#include "kernels/cuda/cudnn_graphs.h"
#include "kernels/cuda/cudnn_kernel.h"

extern "C" const char ringfold_cuda_image[];

namespace ringfold {
namespace {

bool UsesCudnn(const cuda::Gpu& gpu, const GpuOptions& options) {
  return options.uses_cudnn && gpu.facts().major >= 9;
}

absl::StatusOr<cuda::BackendOptions> ChooseKernels(const cuda::Gpu& gpu,
                                                   const GpuOptions& options) {
  cuda::BackendOptions chosen{.image = ringfold_cuda_image};
  if (options.checks_kernels) {
    ASSIGN_OR_RETURN(const auto tested, cuda::CreateBackend(gpu, chosen));
    RETURN_IF_ERROR(reference::CheckKernels(*tested, /*weights_are_rounded=*/true));
  }
  if (!UsesCudnn(gpu, options)) return chosen;
  RETURN_IF_ERROR(cuda::LoadCudnn().status());
  ASSIGN_OR_RETURN(auto graphs, cuda::OpenCudnn(gpu));
  chosen.kernels = cuda::KernelSet(cuda::CudnnKernel(graphs, {.major = gpu.facts().major}));
  chosen.scratch_bytes = options.scratch_bytes;
  for (KernelTraits& family : std::exchange(chosen.kernels.families, {})) {
    if (family.kernel != "cudnn" || !options.checks_kernels ||
        cuda::CheckCudnnFamily(gpu, chosen, family, [] {}).ok())
      chosen.kernels.families.push_back(std::move(family));
  }
  return chosen;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> OpenGpu(const GpuOptions& options, const Peers& peers) {
  if (options.index < 0 || options.scratch_bytes < cuda::Resources().scratch_bytes) {
    return Invalid("the GPU is ", options.index, " and scratch_bytes is ", options.scratch_bytes,
                   "; expected 0 or more, and at least ", cuda::Resources().scratch_bytes);
  }
  ASSIGN_OR_RETURN(const cuda::DriverApi driver, cuda::LoadDriver());
  ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(driver, options.index));
  ASSIGN_OR_RETURN(const cuda::BackendOptions kernels, ChooseKernels(gpu, options));
  Device device;
  ASSIGN_OR_RETURN(device.backend, cuda::CreateBackend(gpu, kernels));
  if (peers.world > 1) {
    ASSIGN_OR_RETURN(const cuda::NcclApi nccl, cuda::LoadNccl());
    ASSIGN_OR_RETURN(device.transport,
                     cuda::CreateNcclTransport(
                         nccl, gpu, {.is_root = peers.rank == 0, .exits_if_abort_hangs = false}));
  }
  // Even those of cuDNN's that have failed here, or this rank would choose another strategy.
  Hardware hardware = HardwareNamed("h100-nvlink").value_or(Hardware());
  hardware.kernels =
      cuda::KernelSet(UsesCudnn(gpu, options) ? cuda::CudnnKernel(nullptr, {}) : nullptr).families;
  hardware.memory_bytes = 0;
  return Engine::Create(std::move(device), peers, std::move(hardware));
}

}  // namespace ringfold

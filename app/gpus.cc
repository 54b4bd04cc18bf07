#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "app/devices.h"
#include "app/gpu_kernels.h"
#include "engine/base/status.h"
#include "engine/reference/self_test.h"
#include "engine/transport/nccl_transport.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/cudnn_kernel.h"
#include "server/worker/host.h"

extern "C" const char ringfold_cuda_image[];

namespace ringfold::cli {
namespace {

constexpr int64_t kContextBytes = 1024 * kMiB;  // With the libraries' code.

// The last epoch's jobs may take a moment to let go of its memory.
absl::StatusOr<std::unique_ptr<Backend>> CreateOnceMemoryIsFree(
    const cuda::Gpu& gpu, const cuda::BackendOptions& options) {
  for (const absl::Time deadline = absl::Now() + absl::Seconds(5);;
       absl::SleepFor(absl::Milliseconds(100))) {
    auto backend = cuda::CreateBackend(gpu, options);
    if (!absl::IsResourceExhausted(backend.status())) return backend;
    if (absl::Now() > deadline)
      return absl::ResourceExhaustedError(
          absl::StrCat(backend.status().message(), "; lower --memory-limit, or use --backend cpu"));
  }
}

}  // namespace

absl::StatusOr<Placement> PlaceOnGpus(const DeviceFlags& flags, int workers) {
  ASSIGN_OR_RETURN(const cuda::DriverApi driver, cuda::LoadDriver());
  ASSIGN_OR_RETURN(const std::vector<cuda::GpuFacts> visible, cuda::ListGpus(driver));
  std::vector<int> gpus = flags.gpus;
  if (gpus.empty()) {
    gpus.resize(workers > 0 ? workers : std::max<size_t>(1, visible.size()));
    std::iota(gpus.begin(), gpus.end(), 0);
  } else if (workers > 0 && workers != std::ssize(gpus)) {
    return Invalid("--gpus lists ", gpus.size(), "; expected one for each of the ", workers,
                   " workers");
  }
  if (std::ranges::max(gpus) >= std::ssize(visible)) {
    return absl::FailedPreconditionError(absl::StrCat("too few GPUs: ", std::ranges::max(gpus) + 1,
                                                      " are needed, and ", visible.size(),
                                                      " are visible"));
  }
  RETURN_IF_ERROR(cuda::LoadNccl().status());
  Placement placement{"cuda",
                      static_cast<int>(gpus.size()),
                      std::numeric_limits<int64_t>::max(),
                      {"--gpus=" + absl::StrJoin(gpus, ","), "--kernel=" + flags.kernel}};
  for (const int index : gpus) {
    const cuda::GpuFacts& gpu = visible[index];
    if (gpu.major < 8) {
      return absl::FailedPreconditionError(absl::StrCat("GPU ", index, " (", gpu.name, ") is sm_",
                                                        gpu.major, gpu.minor,
                                                        "; the kernels need sm_80 or later"));
    }
    const int64_t share = gpu.memory_bytes / std::ranges::count(gpus, index);
    // On a small GPU, the fifth that the default limit leaves would not hold the scratch memory,
    // the context and NCCL's buffers.
    const int64_t others = cuda::CudnnScratchBytes(share) + kContextBytes + cuda::kNcclBytes;
    const int64_t usable = std::clamp((share - others) / 4 * 5, share / 4, share);
    placement.memory_bytes = std::min(placement.memory_bytes, usable);
  }
  // Copies of other hosts' pages may take half of this one's RAM.
  placement.worker_arguments.push_back(
      absl::StrCat("--copy-limit=", UsableMemory() / 2 / placement.workers));
  return placement;
}

absl::StatusOr<TestedDevice> PrepareGpu(const RankFlags& flags,
                                        const std::shared_ptr<const SlabFiles>& files) {
  const std::vector<int>& gpus = flags.device.gpus;
  const int index = flags.slot < std::ssize(gpus) ? gpus[flags.slot] : flags.slot;
  cuda::SetNcclDefaults();
  const cuda::NcclInterface interface;
  // NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
  if (std::ranges::count(gpus, index) > 1) {
    setenv("NCCL_HOSTID", absl::StrCat("ringfold-", getpid()).c_str(), /*replace=*/1);
    setenv("NCCL_NET", "Socket", /*replace=*/0);
  }

  ASSIGN_OR_RETURN(const cuda::DriverApi driver, cuda::LoadDriver());
  ASSIGN_OR_RETURN(const cuda::NcclApi nccl, cuda::LoadNccl());
  Log(LogLevel::kInfo, "loaded NCCL", {{"version", cuda::NcclVersion(nccl)}});
  ASSIGN_OR_RETURN(const cuda::Gpu gpu, cuda::Gpu::Open(driver, index));
  cuda::BackendOptions options{.image = ringfold_cuda_image};

  ASSIGN_OR_RETURN(const auto tested, cuda::CreateBackend(gpu, options));
  RETURN_IF_ERROR(reference::CheckKernels(*tested, /*weights_are_rounded=*/true));
  ASSIGN_OR_RETURN(const bool disabled, AddCudnn(gpu, flags.device.kernel, options));
  const std::string description = cuda::Describe(gpu, options.kernels);
  Log(LogLevel::kInfo, "kernels passed the self-test", {{"device", description}});

  if (std::ranges::any_of(options.kernels.families, &KernelTraits::plans_slowly))
    options.scratch_bytes = cuda::CudnnScratchBytes(flags.memory_limit);
  options.reserved_bytes = flags.no_reservation ? 0 : flags.memory_limit;
  ASSIGN_OR_RETURN(options.pages, cuda::PageSpace::Create(gpu, Slab::SpaceFor(flags.memory_limit),
                                                          std::bind_front(&SlabFiles::Put, files)));
  ASSIGN_OR_RETURN(const std::string slab, files->Open([&](int64_t chunk, const Descriptor& file) {
    return options.pages->Import(chunk, file.get());
  }));
  const auto open = [=](Assignment place) -> absl::StatusOr<Device> {
    interface.Choose(place.interface);
    cuda::BackendOptions own = options;
    own.kernels.families = std::move(place.kernels);
    own.spare_bytes = place.world > 1 ? cuda::kNcclBytes : 0;
    if (!flags.no_reservation) BuildCommonPlans(gpu, own, place.world);
    ASSIGN_OR_RETURN(auto transport,
                     cuda::CreateNcclTransport(nccl, gpu, {.is_root = place.rank == 0}));
    ASSIGN_OR_RETURN(auto backend, CreateOnceMemoryIsFree(gpu, own));
    return Device{std::move(transport), std::move(backend)};
  };
  return TestedDevice{.backend = "cuda",
                      .description = description,
                      .vendor_kernel_disabled = disabled,
                      .slab = slab,
                      .kernels = options.kernels.families,
                      .open = open};
}

}  // namespace ringfold::cli

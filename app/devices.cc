#include "app/devices.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/reference/self_test.h"
#include "engine/transport/ucx_transport.h"
#include "kernels/cpu/cpu_backend.h"
#include "server/worker/host.h"

namespace ringfold::cli {
namespace {

int ThreadsOf(const DeviceFlags& flags, int workers) {
  return flags.threads > 0 ? flags.threads
                           : std::clamp(UsableCores() / workers, 1, cpu::kMaxThreads);
}

}  // namespace

absl::StatusOr<Placement> Place(const DeviceFlags& flags, int workers, int cpu_workers) {
  const bool has_gpu_flags = flags.kernel != "auto" || !flags.gpus.empty();
  if (has_gpu_flags && flags.backend == "cpu")
    return Invalid("--kernel and --gpus go with the backend cuda, not cpu");
  if (has_gpu_flags || flags.backend == "cuda") {
    if (flags.threads > 0) return Invalid("--threads goes with the backend cpu, not cuda");
    absl::StatusOr<Placement> gpus = PlaceOnGpus(flags, workers);
    if (gpus.ok() || absl::IsInvalidArgument(gpus.status())) return gpus;
    return absl::FailedPreconditionError(
        absl::StrCat("cannot use the backend cuda: ", gpus.status().message()));
  }
  if (flags.backend == "auto") {
    absl::StatusOr<Placement> gpus =
        flags.threads > 0 ? Invalid("--threads is given") : PlaceOnGpus(flags, workers);
    if (gpus.ok()) return gpus;
    Log(LogLevel::kInfo, "using the cpu backend", {{"reason", gpus.status().message()}});
  }
  if (workers == 0) workers = std::min(UsableCores(), cpu_workers);
  return Placement{"cpu",
                   workers,
                   UsableMemory() / workers,
                   {absl::StrCat("--threads=", ThreadsOf(flags, workers))}};
}

absl::StatusOr<TestedDevice> PrepareDevice(const RankFlags& flags,
                                           const std::shared_ptr<const SlabFiles>& files) {
  if (flags.device.backend == "cuda") return PrepareGpu(flags, files);
  SetUcxDefaults();
  const int threads = ThreadsOf(flags.device, 1);
  RETURN_IF_ERROR(CreateUcxTransport({}).status());
  // It has a slab of its own, since the slot's may hold pages already.
  const std::unique_ptr<Backend> tested = cpu::CreateBackend(threads);
  RETURN_IF_ERROR(reference::CheckKernels(*tested, /*weights_are_rounded=*/false));
  Log(LogLevel::kInfo, "kernels passed the self-test", {{"device", tested->Describe()}});

  const auto file = std::make_shared<Descriptor>();
  ASSIGN_OR_RETURN(const std::string name, files->Open([&](int64_t, Descriptor kept) {
    *file = std::move(kept);
    return absl::OkStatus();
  }));
  if (!*file) *file = Descriptor(memfd_create("pages", MFD_CLOEXEC));
  if (!*file) return absl::ErrnoToStatus(errno, "cannot make a file for pages");
  RETURN_IF_ERROR(files->Put(0, file->get()));
  const auto open = [threads, file, bytes = Slab::SpaceFor(flags.memory_limit)](
                        const Assignment& place) -> absl::StatusOr<Device> {
    ASSIGN_OR_RETURN(std::unique_ptr<Transport> transport, CreateUcxTransport({place.interface}));
    return Device{std::move(transport), cpu::CreateBackend(threads, {file->get(), bytes})};
  };
  return TestedDevice{
      .backend = "cpu", .description = tested->Describe(), .slab = name, .open = open};
}

}  // namespace ringfold::cli

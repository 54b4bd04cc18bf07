#include "app/devices.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/reference/self_test.h"
#include "engine/transport/ucx_transport.h"
#include "kernels/cpu/cpu_backend.h"
#include "server/group/supervisor.h"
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

absl::StatusOr<TestedDevice> PrepareDevice(const RankFlags& flags) {
  if (flags.device.backend == "cuda") return PrepareGpu(flags);
  SetUcxDefaults();
  const int threads = ThreadsOf(flags.device, 1);
  const UcxOptions ucx{flags.loopback_only};
  RETURN_IF_ERROR(CreateUcxTransport(ucx).status());
  // It has a slab of its own, since the slot's may hold pages already.
  const std::unique_ptr<Backend> tested = cpu::CreateBackend(threads);
  RETURN_IF_ERROR(reference::CheckKernels(*tested, /*weights_are_rounded=*/false));
  Log(LogLevel::kInfo, "kernels passed the self-test", {{"device", tested->Describe()}});

  const std::string name = Supervisor::SlabName();
  const cpu::HostSlab::Options slab{name.empty() ? -1 : Supervisor::kSlabFile,
                                    Slab::SpaceFor(flags.memory_limit)};
  const auto open = [threads, ucx, slab](
                        int /*rank*/, int /*world*/,
                        const std::vector<KernelTraits>&) -> absl::StatusOr<Device> {
    ASSIGN_OR_RETURN(std::unique_ptr<Transport> transport, CreateUcxTransport(ucx));
    return Device{std::move(transport), cpu::CreateBackend(threads, slab)};
  };
  return TestedDevice{
      .backend = "cpu", .description = tested->Describe(), .slab = name, .open = open};
}

}  // namespace ringfold::cli

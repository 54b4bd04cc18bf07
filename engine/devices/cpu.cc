#include <cstdlib>
#include <utility>
#include <vector>

#include "engine/base/status.h"
#include "engine/devices.h"
#include "engine/transport/ucx_transport.h"
#include "kernels/cpu/cpu_backend.h"

namespace ringfold {

absl::StatusOr<std::unique_ptr<Engine>> OpenCpu(const CpuOptions& options, const Peers& peers) {
  if (options.threads < 1 || options.threads > cpu::kMaxThreads)
    return Invalid("threads is ", options.threads, "; expected 1 to ", cpu::kMaxThreads);
  Device device;
  if (peers.world > 1) {
    const std::vector<const char*> defaults = SetUcxDefaults();
    auto transport = CreateUcxTransport({.interface = peers.on_one_host ? "lo" : ""});
    for (const char* name : defaults) unsetenv(name);
    ASSIGN_OR_RETURN(device.transport, std::move(transport));
  }
  device.backend = cpu::CreateBackend(options.threads);
  Hardware hardware = HardwareNamed("cpu").value_or(Hardware());
  hardware.memory_bytes = 0;
  return Engine::Create(std::move(device), peers, std::move(hardware));
}

}  // namespace ringfold

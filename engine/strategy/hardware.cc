#include "engine/strategy/hardware.h"

namespace ringfold {

std::optional<Hardware> HardwareNamed(std::string_view name) {
  if (name == "cpu") {
    return Hardware{.name = "cpu",
                    .flops = 50e9,
                    .float32_flops = 50e9,
                    .tile = 24,
                    .copy_bytes = 5e9,
                    .link_bytes = 3e9,
                    .link_latency = 100e-6,
                    .client_bytes = 1e9};
  }
  // docs/planning.md gives the reason for each figure.
  Hardware h100{.name = std::string(name),
                .flops = kH100Flops,
                .float32_flops = kH100Float32Flops,
                .tile = 128,
                .copy_bytes = 1.3e12,
                .link_bytes = 360e9,
                .link_latency = 10e-6,
                .overlaps = true,
                .client_bytes = 3e9,
                .memory_bytes = int64_t{72} << 30};
  if (name == "h100-nvlink") return h100;
  if (name != "h100-infiniband") return std::nullopt;
  h100.node_size = 8;
  h100.network_bytes = 45e9;
  h100.network_latency = 25e-6;
  return h100;
}

}  // namespace ringfold

// The rates from which the cost model predicts time. All are for one rank, per second.

#ifndef RINGFOLD_ENGINE_STRATEGY_HARDWARE_H_
#define RINGFOLD_ENGINE_STRATEGY_HARDWARE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/problem/kernel_traits.h"

namespace ringfold {

struct Hardware {
  std::string name;
  double flops = 0;           // Of the best attention kernel on large 16-bit blocks.
  double float32_flops = 0;   // The same for float32.
  int64_t tile = 0;           // The side of the kernel's tiles. Half a tile is wasted on each edge.
  double copy_bytes = 0;      // Within the rank's memory.
  double link_bytes = 0;      // Each way between ranks of one node.
  double link_hop_bytes = 0;  // The same with a single peer, or 0 if that is no slower.
  double link_latency = 0;
  int64_t node_size = 0;     // Consecutive ranks that form a node, or 0 if there is one node.
  double network_bytes = 0;  // Each way between nodes.
  double network_hop_bytes = 0;
  double network_latency = 0;
  bool overlaps = false;     // False if transfers take their time from the processors that compute.
  double client_bytes = 0;   // Between the client and the whole group.
  int64_t memory_bytes = 0;  // For workspaces, or 0 for no limit.
  std::vector<KernelTraits> kernels = {{.kernel = "cpu"}};
};

// Of one H100 in the named profiles.
inline constexpr double kH100Flops = 600e12, kH100Float32Flops = 10e12;

// Stated, not measured, figures: "cpu" (round ones), "h100-nvlink" and "h100-infiniband". The
// caller gives the last two their kernels.
std::optional<Hardware> HardwareNamed(std::string_view name);
inline constexpr std::string_view kHardwareNames = "cpu, h100-nvlink, h100-infiniband";

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_STRATEGY_HARDWARE_H_

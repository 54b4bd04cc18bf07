#include "server/common/hardware_messages.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"

namespace ringfold {
namespace {

using Names = google::protobuf::RepeatedPtrField<std::string>;

struct Figure {
  std::string_view name;
  double value, least;
};

absl::Status CheckFigures(std::initializer_list<Figure> figures) {
  for (const auto& [name, value, least] : figures) {
    if (!std::isfinite(value) || value < least)
      return Invalid(name, " is ", value, "; expected a number from ", least, " up");
  }
  return absl::OkStatus();
}

absl::StatusOr<Features> ReadFeatures(const Names& names) {
  Features features;
  for (const std::string& name : names) {
    const auto* found = std::ranges::find(kFeatureNames, name);
    if (found == kFeatureNames.end()) {
      return Invalid("a kernel has the feature ", Quote(name), "; expected one of ",
                     absl::StrJoin(kFeatureNames, ", "));
    }
    features = features | Features{static_cast<Feature>(found - kFeatureNames.begin())};
  }
  return features;
}

void WriteFeatures(Features features, Names& names) {
  for (size_t i = 0; i < kFeatureNames.size(); ++i) {
    if (features.HasAny({static_cast<Feature>(i)})) names.Add(std::string(kFeatureNames[i]));
  }
}

}  // namespace

absl::StatusOr<std::vector<KernelTraits>> ReadKernels(const KernelMessages& messages) {
  std::vector<KernelTraits> kernels;
  for (const v1::Kernel& m : messages) {
    ASSIGN_OR_RETURN(const Features needs, ReadFeatures(m.needs()));
    ASSIGN_OR_RETURN(const Features refuses, ReadFeatures(m.refuses()));
    RETURN_IF_ERROR(CheckFigures({{"a kernel's speed", m.speed(), 1e-4}}));
    kernels.push_back({m.kernel(), m.family(), needs, refuses, m.least_flops(), m.least_queries(),
                       m.least_keys(), m.speed(), m.in_float32(), m.tile(), m.busy_rows(),
                       m.plans_slowly()});
  }
  if (kernels.empty() || !kernels.back().TakesEverything())
    return Invalid("the last of the kernels has conditions; expected one that takes everything");
  return kernels;
}

KernelMessages ToMessages(std::span<const KernelTraits> kernels) {
  KernelMessages messages;
  for (const KernelTraits& kernel : kernels) {
    v1::Kernel& m = *messages.Add();
    m.set_kernel(kernel.kernel);
    m.set_family(kernel.family);
    WriteFeatures(kernel.needs, *m.mutable_needs());
    WriteFeatures(kernel.refuses, *m.mutable_refuses());
    m.set_least_flops(kernel.least_flops);
    m.set_least_queries(kernel.least_queries);
    m.set_least_keys(kernel.least_keys);
    m.set_speed(kernel.speed);
    m.set_in_float32(kernel.in_float32);
    m.set_tile(kernel.tile);
    m.set_busy_rows(kernel.busy_rows);
    m.set_plans_slowly(kernel.plans_slowly);
  }
  return messages;
}

absl::StatusOr<Hardware> ReadHardware(const v1::Hardware& message) {
  Hardware hardware{
      .name = message.name(),
      .flops = message.flops(),
      .float32_flops = message.float32_flops() != 0 ? message.float32_flops() : message.flops(),
      .tile = message.tile(),
      .copy_bytes = message.copy_bytes_per_second(),
      .link_bytes = message.link_bytes_per_second(),
      .link_hop_bytes = message.link_hop_bytes_per_second(),
      .link_latency = message.link_latency_seconds(),
      .node_size = message.node_size(),
      .network_bytes = message.network_bytes_per_second(),
      .network_hop_bytes = message.network_hop_bytes_per_second(),
      .network_latency = message.network_latency_seconds(),
      .overlaps = message.overlaps(),
      .client_bytes = message.client_bytes_per_second(),
      .memory_bytes = message.memory_bytes()};
  // A lower rate is a slip of units, and would have every job cut into countless slices.
  constexpr double kSlowest = 1e6;
  RETURN_IF_ERROR(CheckFigures(
      {{"flops", hardware.flops, kSlowest},
       {"float32_flops", hardware.float32_flops, kSlowest},
       {"tile", static_cast<double>(hardware.tile), 0},
       {"copy_bytes_per_second", hardware.copy_bytes, kSlowest},
       {"link_bytes_per_second", hardware.link_bytes, kSlowest},
       {"link_hop_bytes_per_second", hardware.link_hop_bytes,
        hardware.link_hop_bytes != 0 ? kSlowest : 0},
       {"link_latency_seconds", hardware.link_latency, 0},
       {"node_size", static_cast<double>(hardware.node_size), 0},
       {"network_bytes_per_second", hardware.network_bytes, hardware.node_size > 0 ? kSlowest : 0},
       {"network_hop_bytes_per_second", hardware.network_hop_bytes,
        hardware.network_hop_bytes != 0 ? kSlowest : 0},
       {"network_latency_seconds", hardware.network_latency, 0},
       {"client_bytes_per_second", hardware.client_bytes, kSlowest},
       {"memory_bytes", static_cast<double>(hardware.memory_bytes), 0}}));
  if (!message.kernels().empty()) {
    ASSIGN_OR_RETURN(hardware.kernels, ReadKernels(message.kernels()));
  }
  return hardware;
}

v1::Hardware ToMessage(const Hardware& hardware) {
  v1::Hardware message;
  message.set_name(hardware.name);
  message.set_flops(hardware.flops);
  message.set_float32_flops(hardware.float32_flops);
  message.set_tile(static_cast<int>(hardware.tile));
  message.set_copy_bytes_per_second(hardware.copy_bytes);
  message.set_link_bytes_per_second(hardware.link_bytes);
  message.set_link_latency_seconds(hardware.link_latency);
  message.set_node_size(static_cast<int>(hardware.node_size));
  message.set_network_bytes_per_second(hardware.network_bytes);
  message.set_network_latency_seconds(hardware.network_latency);
  message.set_overlaps(hardware.overlaps);
  message.set_client_bytes_per_second(hardware.client_bytes);
  message.set_memory_bytes(hardware.memory_bytes);
  message.set_link_hop_bytes_per_second(hardware.link_hop_bytes);
  message.set_network_hop_bytes_per_second(hardware.network_hop_bytes);
  *message.mutable_kernels() = ToMessages(hardware.kernels);
  return message;
}

}  // namespace ringfold

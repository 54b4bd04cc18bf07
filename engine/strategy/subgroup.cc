#include "engine/strategy/subgroup.h"

#include <numeric>

#include "engine/problem/visibility.h"
#include "engine/strategy/cost_model.h"

namespace ringfold {
namespace {

// What one more rank adds to a call. It is spent in gRPC and Linux, whatever the device.
constexpr double kRankSeconds = 200e-6;

// The work that ranks can share: the arithmetic, and the second of the tensors' two hops.
double SharedSeconds(const Problem& problem, const Hardware& hardware) {
  const double pairs = CountFlops(problem) / static_cast<double>(problem.flops_per_pair());
  double bytes = 0;
  for (const auto* tensors : {&problem.inputs, &problem.outputs}) {
    for (const WireTensor& tensor : *tensors) bytes += static_cast<double>(tensor.info.bytes());
  }
  const KernelTraits& kernel = hardware.kernels[KernelChoice(problem, hardware.kernels).first()];
  return pairs * PairSeconds(problem, hardware, kernel) + bytes / hardware.client_bytes / 2;
}

}  // namespace

int SubgroupSize(const Problem& problem, int world, const Hardware& hardware) {
  if (problem.kind == Problem::Kind::kStep) return world;  // Its keys are in place.
  const double shared = SharedSeconds(problem, hardware);
  const auto seconds = [&](int size) { return shared / size + kRankSeconds * size; };
  int best = world;
  for (int size = 1; size < world; size *= 2) {
    if (seconds(size) < seconds(best)) best = size;
  }
  return best;
}

Range PlaceSubgroup(int size, std::span<const int64_t> loads, int64_t turn) {
  const auto load_of = [&](Range subgroup) {
    return std::reduce(loads.begin() + subgroup.begin, loads.begin() + subgroup.end);
  };
  const int64_t places = std::ssize(loads) / size;
  Range best;
  for (int64_t i = 0; i < places; ++i) {
    const int64_t first = (turn + i) % places * size;
    if (const Range subgroup{first, first + size}; i == 0 || load_of(subgroup) < load_of(best))
      best = subgroup;
  }
  return best;
}

}  // namespace ringfold

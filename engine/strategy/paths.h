#ifndef RINGFOLD_ENGINE_STRATEGY_PATHS_H_
#define RINGFOLD_ENGINE_STRATEGY_PATHS_H_

#include <algorithm>
#include <span>

#include "engine/strategy/cost_model.h"

namespace ringfold {

struct PathSeconds {
  double direct = 0, shared = 0;
};

// Predicts a client's upload and download when they go round the coordinator.
inline PathSeconds PredictPaths(const Problem& problem, std::span<const Schedule> schedules,
                                const Hardware& hardware, const Census& census = {}) {
  // A GPU's rate of copying is of its own memory. From the host's it is about this.
  constexpr double kMostHostBytes = 10e9;
  double all = 0, most = 0;
  for (size_t i = 0; i < schedules.size(); ++i) {
    const Schedule& schedule = schedules[i];
    int64_t bytes = 0;
    const auto add = [&](const WireTensor& wire, const Port& port) {
      const Buffer& buffer = schedule.buffers[port.buffer];
      bytes += buffer.tokens.size() * buffer.heads.size() * wire.row_bytes;
    };
    for (const Port& port : schedule.inputs) add(problem.inputs[port.tensor], port);
    for (const Port& port : schedule.outputs) add(problem.outputs[port.tensor], port);
    all += census.WeightOf(i) * static_cast<double>(bytes);
    most = std::max(most, static_cast<double>(bytes));
  }
  // Each worker has a stream of its own. Where streams share the cores, only a hop of two is saved.
  // Shared memory is copied twice on its way.
  return {hardware.overlaps ? most / hardware.client_bytes : all / hardware.client_bytes / 2,
          most / std::min(hardware.copy_bytes / 2, kMostHostBytes)};
}

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_STRATEGY_PATHS_H_

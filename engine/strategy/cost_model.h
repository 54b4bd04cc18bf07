// Predicts what a group's schedules will cost, by playing them against a table of rates.

#ifndef RINGFOLD_ENGINE_STRATEGY_COST_MODEL_H_
#define RINGFOLD_ENGINE_STRATEGY_COST_MODEL_H_

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "engine/schedule/schedule.h"
#include "engine/schedule/span.h"
#include "engine/strategy/hardware.h"

namespace ringfold {

struct Estimate {
  double run_seconds = 0;     // From the first step to the last.
  double client_seconds = 0;  // Upload and download.
  double balance = 1;         // The busiest rank's visible pairs over the mean.
  int64_t transport_bytes = 0;
  int64_t client_bytes = 0;
  int64_t workspace_bytes = 0;        // The largest rank's.
  int64_t bookkeeping_bytes = 0;      // For the problem and the schedule, on any rank.
  std::vector<double> round_seconds;  // The most that any rank is busy in each round.
  std::vector<double> rank_pairs;     // By schedule, over all its heads.
  std::vector<double> kernel_flops;   // By the index in Hardware::kernels.

  double seconds() const { return run_seconds + client_seconds; }
  int64_t memory_bytes() const { return workspace_bytes + bookkeeping_bytes; }
};

// Whose some schedules are, if they are not all of a group's.
struct Census {
  std::vector<int> ranks;       // In order.
  std::vector<double> weights;  // How many ranks each stands for.

  int RankOf(size_t index) const { return ranks.empty() ? static_cast<int>(index) : ranks[index]; }
  double WeightOf(size_t index) const { return weights.empty() ? 1 : weights[index]; }
};

// For one query and one key of one head.
double PairSeconds(const Problem& problem, const Hardware& hardware, const KernelTraits& kernel);

// Each kernel's share of the FLOPs, by its name. Those that have none are left out.
std::map<std::string, double> KernelShares(const Estimate& estimate, const Hardware& hardware);

// Also appends the predicted steps to `timeline`, if it is given.
Estimate Predict(const Problem& problem, std::span<const Schedule> schedules,
                 const Hardware& hardware, std::vector<Span>* timeline = nullptr,
                 const Census& census = {});

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_STRATEGY_COST_MODEL_H_

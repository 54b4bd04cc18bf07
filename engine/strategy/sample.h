#ifndef RINGFOLD_ENGINE_STRATEGY_SAMPLE_H_
#define RINGFOLD_ENGINE_STRATEGY_SAMPLE_H_

#include <vector>

#include "engine/strategy/cost_model.h"
#include "engine/strategy/strategy.h"

namespace ringfold {

// A group's schedules grow with the square of its size. A few of them are enough for a prediction,
// but they cannot be run or verified.
struct Sample {
  std::vector<Schedule> schedules;
  Census census;
};

// Takes the first and last teams and some between, and of each a member with the most heads and one
// with the fewest. `strategy` is one of the Candidates.
Sample PlanSample(const Problem& problem, Strategy strategy, int world);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_STRATEGY_SAMPLE_H_

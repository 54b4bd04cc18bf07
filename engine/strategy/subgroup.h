// A subgroup is the consecutive ranks that run one job. Each rank costs the coordinator a message
// each way, so a small job is done sooner by a few, and leaves the others to other jobs.

#ifndef RINGFOLD_ENGINE_STRATEGY_SUBGROUP_H_
#define RINGFOLD_ENGINE_STRATEGY_SUBGROUP_H_

#include <cstdint>
#include <span>

#include "engine/problem/problem.h"
#include "engine/strategy/hardware.h"

namespace ringfold {

// How many ranks the problem is worth: a power of two, or all. It plans nothing, so it is quick on
// any group.
int SubgroupSize(const Problem& problem, int world, const Hardware& hardware);

// The least loaded ranks for a subgroup, given each rank's load. It begins at a multiple of its
// size, and so straddles no more nodes than it must. As `turn` counts up, ties go to each place in
// turn.
Range PlaceSubgroup(int size, std::span<const int64_t> loads, int64_t turn);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_STRATEGY_SUBGROUP_H_

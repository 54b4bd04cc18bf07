// Turns any strategy's forward schedules into backward ones.
//
// The queries' side needs no change: dout, out and lse travel in the queries' rows, and dq goes
// back the way that out would. What is added is the gradients of the keys and values. Each Attend
// adds to a float32 block of those. One round later, behind the next Attend, that block follows its
// keys to the rank that is attending to them then, and is added in. Where the keys go no further,
// it goes to their *home*, the rank that the coordinator gave them to.

#ifndef RINGFOLD_ENGINE_SCHEDULE_BACKWARD_H_
#define RINGFOLD_ENGINE_SCHEDULE_BACKWARD_H_

#include <functional>
#include <vector>

#include "engine/schedule/schedule.h"

namespace ringfold {

// `forward` holds what a strategy plans for each rank, for a backward problem. Returns what gives a
// rank's backward schedule. `problem` must outlive that.
std::function<Schedule(int rank)> DeriveBackward(const Problem& problem,
                                                 std::vector<Schedule> forward);

// A schedule that costs about what that of one rank does, and needs no other rank's. Gradients go
// back to wherever their keys came from, so it is only for pricing.
Schedule SketchBackward(const Problem& problem, const Schedule& forward);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_SCHEDULE_BACKWARD_H_

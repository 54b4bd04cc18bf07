#ifndef RINGFOLD_APP_MASK_PICTURE_H_
#define RINGFOLD_APP_MASK_PICTURE_H_

#include <span>
#include <string>

#include "engine/strategy/cost_model.h"

namespace ringfold::cli {

// An SVG of the visible pairs, in the colour of the rank that has their queries, beside a bar for
// each rank's share of the work. `schedules` are all of a group's.
std::string DrawMask(const Problem& problem, std::span<const Schedule> schedules,
                     const Estimate& estimate, const std::string& strategy);

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_MASK_PICTURE_H_

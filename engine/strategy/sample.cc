#include "engine/strategy/sample.h"

#include <algorithm>
#include <utility>

#include "engine/schedule/backward.h"

namespace ringfold {
namespace {

// Indices, and how many each stands for.
using Picks = std::vector<std::pair<int, double>>;

// The ends differ from the rest, so they stand only for themselves.
Picks PickTeams(int teams) {
  constexpr int kMostBetween = 4;
  Picks picks = {{0, 1}};
  const int between = std::clamp(teams - 2, 0, kMostBetween);
  for (int i = 0; i < between; ++i) {
    const Range part = Range{1, teams - 1}.Part(i, between);
    picks.emplace_back(part.begin + part.size() / 2, part.size());
  }
  if (teams > 1) picks.emplace_back(teams - 1, 1);
  return picks;
}

// The last member has the most heads, and the first the fewest.
Picks PickMembers(int degree, int64_t heads) {
  if (degree == 1) return {{0, 1}};
  const int64_t fuller = heads % degree == 0 ? degree / 2 : heads % degree;
  return {{0, degree - fuller}, {degree - 1, fuller}};
}

}  // namespace

Sample PlanSample(const Problem& problem, Strategy strategy, int world) {
  // Its schedules do not grow with the group.
  if (strategy.kind == Strategy::kHeads) return {PlanAllRanks(problem, strategy, world)};
  const int degree =
      strategy.kind == Strategy::kUlysses ? world : std::max(1, strategy.ulysses_degree);
  const Planner planner = MakeForwardPlanner(problem, strategy, world);
  Sample sample;
  for (const auto& [team, teams] : PickTeams(world / degree)) {
    for (const auto& [member, members] : PickMembers(degree, problem.heads)) {
      sample.census.ranks.push_back(team * degree + member);
      sample.census.weights.push_back(teams * members);
      Schedule forward = planner(sample.census.ranks.back());
      sample.schedules.push_back(problem.is_backward() ? SketchBackward(problem, forward)
                                                       : std::move(forward));
    }
  }
  return sample;
}

}  // namespace ringfold

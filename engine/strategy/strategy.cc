#include "engine/strategy/strategy.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/schedule/backward.h"
#include "engine/strategy/planners.h"

namespace ringfold {

std::string Strategy::Label() const {
  if (kind >= kPassQueries) return kind == kPassQueries ? "pass-queries" : "pass-keys";
  return ulysses_degree > 0 ? absl::StrCat(kNames[kind], "/", ulysses_degree)
                            : std::string(kNames[kind]);
}

Planner MakeForwardPlanner(const Problem& problem, Strategy strategy, int world) {
  if (problem.kind == Problem::Kind::kMerge) return MergeRows(problem, world);
  int degree = 1;
  switch (strategy.kind) {
    case Strategy::kRing:
      return RingOfTeams(problem, ShardContiguous(problem, world), 1);
    case Strategy::kAllgather:
      return Allgather(problem, ShardZigzag(problem, world));
    case Strategy::kHeads:
      return SplitByHeads(problem, world);
    case Strategy::kPassQueries:
      return PassQueries(problem, world);
    case Strategy::kPassKeys:
      return PassKeys(problem, world);
    case Strategy::kUlysses:
      degree = world;
      break;
    case Strategy::kHybrid:
      degree = strategy.ulysses_degree > 0 ? strategy.ulysses_degree
                                           : DefaultUlyssesDegree(problem, world);
      break;
    case Strategy::kAuto:
    case Strategy::kZigzag:
      break;
  }
  return RingOfTeams(problem, ShardZigzag(problem, world / degree), degree);
}

namespace {

std::vector<Schedule> AllRanks(const Planner& planner, int world) {
  std::vector<Schedule> schedules;
  schedules.reserve(world);
  for (int rank = 0; rank < world; ++rank) schedules.push_back(planner(rank));
  return schedules;
}

}  // namespace

Planner MakePlanner(const Problem& problem, Strategy strategy, int world) {
  Planner forward = MakeForwardPlanner(problem, strategy, world);
  if (!problem.is_backward()) return forward;
  return DeriveBackward(problem, AllRanks(forward, world));
}

std::vector<Schedule> PlanAllRanks(const Problem& problem, Strategy strategy, int world) {
  return AllRanks(MakePlanner(problem, strategy, world), world);
}

int DefaultUlyssesDegree(const Problem& problem, int world) {
  // The largest team that splits the heads evenly, fits in one node, and leaves a ring.
  constexpr int kNodeSize = 8;
  for (int degree = std::min(kNodeSize, world / 2); degree > 1; --degree) {
    if (world % degree == 0 && problem.heads % degree == 0) return degree;
  }
  return world <= kNodeSize && problem.heads % world == 0 ? world : 1;
}

}  // namespace ringfold

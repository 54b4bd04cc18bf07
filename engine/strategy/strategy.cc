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

Planner MakeForwardPlanner(const Problem& problem, Strategy strategy, int world,
                           GivenShards given) {
  if (problem.kind == Problem::Kind::kMerge) return MergeRows(problem, world);
  std::vector<Shard> members(given.begin(), given.end());
  int degree = 1;
  switch (strategy.kind) {
    case Strategy::kRing:
      if (given.empty()) return RingOfTeams(problem, ShardContiguous(problem, world), 1);
      break;
    case Strategy::kAllgather:
      return Allgather(problem, given.empty() ? ShardEvenly(problem, world) : std::move(members));
    case Strategy::kPassQueries:
      return PassQueries(problem, world);
    case Strategy::kPassKeys:
      return PassKeys(problem, world);
    case Strategy::kHeads:
      if (given.empty()) return SplitByHeads(problem, world);
      [[fallthrough]];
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
  return given.empty() ? RingOfTeams(problem, ShardEvenly(problem, world / degree), degree)
                       : RingOfMembers(problem, std::move(members), degree);
}

namespace {

std::vector<Schedule> AllRanks(const Planner& planner, int world) {
  std::vector<Schedule> schedules;
  schedules.reserve(world);
  for (int rank = 0; rank < world; ++rank) schedules.push_back(planner(rank));
  return schedules;
}

}  // namespace

Planner MakePlanner(const Problem& problem, Strategy strategy, int world, GivenShards given) {
  Planner forward = MakeForwardPlanner(problem, strategy, world, given);
  if (!problem.is_backward()) return forward;
  return DeriveBackward(problem, AllRanks(forward, world));
}

std::vector<Schedule> PlanAllRanks(const Problem& problem, Strategy strategy, int world,
                                   GivenShards given) {
  return AllRanks(MakePlanner(problem, strategy, world, given), world);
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

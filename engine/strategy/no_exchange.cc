// The plans in which ranks work alone.

#include <algorithm>
#include <limits>
#include <utility>

#include "engine/base/util.h"
#include "engine/schedule/builder.h"
#include "engine/strategy/planners.h"

namespace ringfold {
namespace {

// Rank r has shard r / columns, and part r % columns of the heads. Ranks beyond the grid are idle.
struct Grid {
  std::vector<Shard> shards;
  int columns = 1;
};

Grid ChooseGrid(const Problem& problem, int world) {
  // Splitting heads cuts the client's chunks finely and may copy KV heads, so it must earn its
  // place.
  constexpr double kRequiredGain = 0.98;
  Grid best;
  double least = std::numeric_limits<double>::infinity();
  int64_t widest = 0;
  for (int columns = 1; columns <= std::min<int64_t>(world, problem.heads); ++columns) {
    if (std::exchange(widest, CeilDiv(problem.heads, columns)) == CeilDiv(problem.heads, columns))
      continue;
    std::vector<Shard> shards = ShardWhole(problem, world / columns);
    const double busiest =
        std::ranges::max_element(shards, {}, &Shard::work)->work * static_cast<double>(widest);
    if (busiest < kRequiredGain * least) {
      least = busiest;
      best = {std::move(shards), columns};
    }
  }
  return best;
}

}  // namespace

Planner SplitByHeads(const Problem& problem, int world) {
  return [&problem, grid = ChooseGrid(problem, world)](int rank) {
    ScheduleBuilder builder(problem);
    if (const int row = rank / grid.columns; row < std::ssize(grid.shards)) {
      const Shard& shard = grid.shards[row];
      const Range heads = Range{0, problem.heads}.Part(rank % grid.columns, grid.columns);
      const BufferId queries = builder.InputQueries(shard.queries, heads);
      const BufferId keys = builder.InputKeyValues(shard.keys, problem.KvHeadsOf(heads));
      const BufferId mask = builder.InputMask(shard.queries, heads);
      const State state = builder.Begin(shard.queries, heads, mask);
      builder.Add(Attend{queries, keys, mask, state});
      builder.Output(builder.End(state));
    }
    return std::move(builder).Build();
  };
}

Planner MergeRows(const Problem& problem, int world) {
  return [&problem, world](int rank) {
    const IndexSet rows(Range{0, problem.query_count()}.Part(rank, world));
    ScheduleBuilder builder(problem);
    Merge merge;
    for (int i = 0; i < std::ssize(problem.inputs) / 2; ++i)
      merge.partials.push_back(builder.InputPartial(i, rows));
    const State state = merge.state = builder.Begin(rows, {0, problem.heads});
    builder.Add(std::move(merge));
    builder.Output(builder.End(state));
    return std::move(builder).Build();
  };
}

}  // namespace ringfold

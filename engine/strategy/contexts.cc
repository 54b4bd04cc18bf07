// The plans for a step of contexts, whose keys stay in their pages.

#include <algorithm>
#include <utility>

#include "engine/problem/visibility.h"
#include "engine/schedule/builder.h"
#include "engine/strategy/planners.h"

namespace ringfold {
namespace {

// Up to this, the coordinator gives every rank all the queries, which saves them an exchange.
constexpr int64_t kMostCopiedBytes = 256 << 10;

std::vector<IndexSet> PagesByRank(const Problem& problem, int world) {
  std::vector<IndexSet> keys(world);
  for (const Page& page : problem.pages) keys[page.rank].Append(page.keys);
  return keys;
}

class QueryPasser {
 public:
  // `team` is the ranks that take part. Each returns an equal share of the results.
  QueryPasser(const Problem& problem, std::span<const int> team, int rank)
      : team_(team),
        rank_(rank),
        tokens_{0, problem.query_count()},
        heads_{0, problem.heads},
        gathers_(team.size() > 1 && problem.inputs[kQueryInput].info.bytes() > kMostCopiedBytes),
        builder_(problem) {}

  Schedule Plan(const IndexSet& pages) && {
    const BufferId keys = builder_.Resident(pages);
    const bool is_member = std::ranges::count(team_, rank_) > 0;
    const BufferId queries = is_member ? GatherQueries() : kNoBuffer;
    if (gathers_) builder_.NextRound();
    State state;
    if (is_member) {
      state = builder_.Begin(IndexSet(tokens_), heads_);
      builder_.Add(Attend{queries, keys, kNoBuffer, state});
    }
    if (team_.size() > 1) builder_.NextRound();
    if (is_member) builder_.Output(builder_.End(team_.size() > 1 ? MergeShare(state) : state));
    return std::move(builder_).Build();
  }

 private:
  Range ShareOf(int rank) const {
    return tokens_.Part(std::ranges::lower_bound(team_, rank) - team_.begin(), std::ssize(team_));
  }

  BufferId GatherQueries() {
    if (!gathers_) return builder_.InputQueries(IndexSet(tokens_), heads_);
    const BufferId share = builder_.InputQueries(IndexSet(ShareOf(rank_)), heads_);
    const BufferId all = builder_.AddBuffer(Content::kQueries, IndexSet(tokens_), heads_);
    Exchange exchange;
    for (const int peer : team_) {
      if (peer == rank_) continue;
      exchange.sends.push_back({peer, share, {0, ShareOf(rank_).size()}});
      exchange.receives.push_back({peer, all, ShareOf(peer)});
    }
    builder_.Add(Copy{{{share, all}}});
    builder_.Add(std::move(exchange));
    return all;
  }

  State MergeShare(State own) {
    const IndexSet share(ShareOf(rank_));
    Exchange exchange;
    Merge merge;
    for (const int peer : team_) {
      State& partial = merge.partials.emplace_back(own);
      if (peer == rank_) continue;
      partial = {builder_.AddBuffer(Content::kAccumulator, share, heads_),
                 builder_.AddBuffer(Content::kLse, share, heads_)};
      for (const auto part : {&State::out, &State::lse}) {
        exchange.sends.push_back({peer, own.*part, ShareOf(peer)});
        exchange.receives.push_back({peer, partial.*part, {0, share.size()}});
      }
    }
    builder_.Add(std::move(exchange));
    const State merged = merge.state = builder_.Begin(share, heads_);
    if (!share.empty()) builder_.Add(std::move(merge));
    return merged;
  }

  const std::span<const int> team_;
  const int rank_;
  const Range tokens_, heads_;
  const bool gathers_;
  ScheduleBuilder builder_;
};

}  // namespace

Planner PassQueries(const Problem& problem, int world) {
  std::vector<IndexSet> pages = PagesByRank(problem, world);
  const IndexSet visible = VisibleKeys(problem, IndexSet({0, problem.query_count()}));
  std::vector<int> team;
  for (int rank = 0; rank < world; ++rank) {
    if (!Intersect(pages[rank], visible).empty()) team.push_back(rank);
  }
  if (team.empty()) team.push_back(0);
  return [&problem, pages = std::move(pages), team = std::move(team)](int rank) {
    return QueryPasser(problem, team, rank).Plan(pages[rank]);
  };
}

Planner PassKeys(const Problem& problem, int world) {
  std::vector<Shard> shards = ShardEvenly(problem, world);
  std::vector<IndexSet> pages = PagesByRank(problem, world);
  for (int rank = 0; rank < world; ++rank) shards[rank].keys = std::move(pages[rank]);
  return Allgather(problem, std::move(shards));
}

}  // namespace ringfold

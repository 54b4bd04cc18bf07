#include <algorithm>
#include <utility>

#include "engine/problem/visibility.h"
#include "engine/schedule/builder.h"
#include "engine/strategy/planners.h"

namespace ringfold {
namespace {

Schedule PlanRank(const Problem& problem, const std::vector<Shard>& shards,
                  const std::vector<IndexSet>& visible, int64_t stages, int rank) {
  const Shard& shard = shards[rank];
  const Range heads{0, problem.heads};
  ScheduleBuilder builder(problem);
  const BufferId queries = builder.InputQueries(shard.queries, heads);
  const BufferId own = problem.kind == Problem::Kind::kStep
                           ? builder.Resident(shard.keys)
                           : builder.InputKeyValues(shard.keys, problem.KvHeadsOf(heads));
  const BufferId mask = builder.InputMask(shard.queries, heads);
  const State state = builder.Begin(shard.queries, heads, mask);

  // The messages are the same for every KV head, but for their buffers.
  std::vector<std::pair<int, Range>> wanted_by_peers;
  std::vector<Range> wanted_runs;
  Exchange pattern;
  for (int peer = 0; peer < std::ssize(shards); ++peer) {
    if (peer == rank) continue;
    const IndexSet outgoing = Intersect(shard.keys, visible[peer]);
    const IndexSet incoming = Intersect(shards[peer].keys, visible[rank]);
    for (const Range run : outgoing.runs()) {
      wanted_by_peers.emplace_back(peer, run);
      wanted_runs.push_back(run);
    }
    for (const Range run : incoming.runs())
      pattern.receives.push_back({peer, kNoBuffer, visible[rank].OffsetsOf(run)});
  }
  const IndexSet outgoing = IndexSet::Of(std::move(wanted_runs));
  for (const auto& [peer, run] : wanted_by_peers)
    pattern.sends.push_back({peer, kNoBuffer, outgoing.OffsetsOf(run)});

  // Each round gathers a KV head while attending to the one before.
  BufferId ready = kNoBuffer;
  for (int64_t stage = 0; stage < stages; ++stage) {
    const Range kv_heads = Range{0, problem.kv_heads}.Part(stage, stages);
    const BufferId packed = builder.AddBuffer(Content::kKeyValues, outgoing, kv_heads);
    const BufferId gathered = builder.AddBuffer(Content::kKeyValues, visible[rank], kv_heads);
    Exchange exchange = pattern;
    for (Exchange::Message& send : exchange.sends) send.buffer = packed;
    for (Exchange::Message& receive : exchange.receives) receive.buffer = gathered;
    builder.Add(Copy{{{own, packed}, {own, gathered}}});
    builder.Add(std::move(exchange));
    if (ready != kNoBuffer) builder.Add(Attend{queries, ready, mask, state});
    builder.NextRound();
    ready = gathered;
  }
  builder.Add(Attend{queries, ready, mask, state});
  builder.Output(builder.End(state));
  return std::move(builder).Build();
}

}  // namespace

Planner Allgather(const Problem& problem, std::vector<Shard> shards) {
  std::vector<IndexSet> visible;
  visible.reserve(shards.size());
  for (const Shard& shard : shards) visible.push_back(VisibleKeys(problem, shard.queries));
  // Each stage's buffers list their tokens anew. Where padding breaks those into very many runs,
  // several KV heads share a stage, so that the schedule stays small.
  constexpr int64_t kMostRuns = 1 << 20;
  int64_t runs = 1;
  for (const IndexSet& keys : visible) runs += std::ssize(keys.runs());
  const int64_t stages = std::clamp<int64_t>(kMostRuns / runs, 1, problem.kv_heads);
  return [&problem, stages, shards = std::move(shards), visible = std::move(visible)](int rank) {
    return PlanRank(problem, shards, visible, stages, rank);
  };
}

}  // namespace ringfold

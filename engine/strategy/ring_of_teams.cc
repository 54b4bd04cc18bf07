#include <utility>

#include "engine/problem/visibility.h"
#include "engine/schedule/builder.h"
#include "engine/strategy/planners.h"

namespace ringfold {
namespace {

struct Ring {
  std::vector<Shard> shards;     // By team.
  std::vector<Shard> members;    // By rank.
  std::vector<IndexSet> wanted;  // For each team, the keys that it sees and does not own.
  int degree = 1;
};

class RankPlanner {
 public:
  RankPlanner(const Problem& problem, const Ring& ring, int rank)
      : problem_(problem),
        ring_(ring),
        teams_(static_cast<int>(ring.shards.size())),
        team_(rank / ring.degree),
        member_(rank % ring.degree),
        builder_(problem) {}

  Schedule Plan() && {
    const Shard& shard = ring_.shards[team_];
    const Range all_heads{0, problem_.heads};
    BufferId queries = builder_.InputQueries(TokensOf(&Shard::queries, member_), all_heads);
    BufferId keys =
        builder_.InputKeyValues(TokensOf(&Shard::keys, member_), problem_.KvHeadsOf(all_heads));
    const BufferId mask = builder_.InputMask(shard.queries, HeadsOf(member_));

    if (ring_.degree > 1) {
      Copy pack;
      Exchange all_to_all;
      queries = ToHeadShards(queries, &Shard::queries, pack, all_to_all);
      keys = ToHeadShards(keys, &Shard::keys, pack, all_to_all);
      builder_.Add(std::move(pack));
      builder_.Add(std::move(all_to_all));
      builder_.NextRound();
    }

    const State state = builder_.Begin(shard.queries, HeadsOf(member_), mask);
    GoRound(queries, keys, mask, state);
    State result = builder_.End(state);

    if (ring_.degree > 1) {
      builder_.NextRound();
      Exchange all_to_all;
      Copy unpack;
      result.out = ToTokenShards(result.out, all_to_all, unpack);
      result.lse = ToTokenShards(result.lse, all_to_all, unpack);
      builder_.Add(std::move(all_to_all));
      builder_.Add(std::move(unpack));
    }
    builder_.Output(result);
    return std::move(builder_).Build();
  }

 private:
  int Team(int distance) const { return (team_ + distance + teams_) % teams_; }
  int RankOf(int team, int member) const { return team * ring_.degree + member; }

  using Side = IndexSet Shard::*;

  // A member's share of its team's tokens, and of the heads.
  const IndexSet& TokensOf(Side side, int member) const {
    return ring_.members[RankOf(team_, member)].*side;
  }
  Range HeadsOf(int member, Content content = Content::kQueries) const {
    const Range heads = Range{0, problem_.heads}.Part(member, ring_.degree);
    return content == Content::kKeyValues ? problem_.KvHeadsOf(heads) : heads;
  }

  // The messages that carry the tokens of `owner` to or from a member of the team: one for each
  // stretch of them that lies together among the team's.
  void AddShare(int member, BufferId buffer, Side side, int owner,
                std::vector<Exchange::Message>& messages) const {
    int64_t last_end = -1;
    for (const Range run : TokensOf(side, owner).runs()) {
      const Range in_team = (ring_.shards[team_].*side).OffsetsOf(run),
                  offsets = builder_.buffer(buffer).tokens.OffsetsOf(run);
      if (std::exchange(last_end, in_team.end) != in_team.begin)
        messages.push_back({RankOf(team_, member), buffer, offsets});
      messages.back().offsets.end = offsets.end;
    }
  }

  // From this member's tokens with all heads, to the team's tokens with this member's heads.
  BufferId ToHeadShards(BufferId shard, Side side, Copy& pack, Exchange& exchange) {
    const Content content = builder_.buffer(shard).content;
    const IndexSet &tokens = ring_.shards[team_].*side, &mine = TokensOf(side, member_);
    const BufferId result = builder_.AddBuffer(content, tokens, HeadsOf(member_, content));
    pack.moves.push_back({shard, result});
    BufferId packed = kNoBuffer;
    for (int member = 0; member < ring_.degree; ++member) {
      if (member == member_) continue;
      AddShare(member, result, side, member, exchange.receives);
      const Range heads = HeadsOf(member, content);
      if (heads.empty()) continue;
      // Members that share a KV head are sent the same copy of it.
      if (packed == kNoBuffer || builder_.buffer(packed).heads != heads) {
        packed = builder_.AddBuffer(content, mine, heads);
        pack.moves.push_back({shard, packed});
      }
      AddShare(member, packed, side, member_, exchange.sends);
    }
    return result;
  }

  // The way back.
  BufferId ToTokenShards(BufferId shard, Exchange& exchange, Copy& unpack) {
    const Content content = builder_.buffer(shard).content;
    const IndexSet& mine = TokensOf(&Shard::queries, member_);
    const BufferId result = builder_.AddBuffer(content, mine, {0, problem_.heads});
    unpack.moves.push_back({shard, result});
    for (int member = 0; member < ring_.degree; ++member) {
      if (member == member_) continue;
      AddShare(member, shard, &Shard::queries, member, exchange.sends);
      if (HeadsOf(member).empty()) continue;
      const BufferId packed = builder_.AddBuffer(content, mine, HeadsOf(member));
      AddShare(member, packed, &Shard::queries, member_, exchange.receives);
      unpack.moves.push_back({packed, result});
    }
    return result;
  }

  // In round h this team holds the block of the team h places behind it, and passes it on while
  // attending to it. A block carries only the keys that the teams still ahead of it want. Under a
  // sparse mask those between may want none of them, so each block comes straight from its owner.
  void GoRound(BufferId queries, BufferId own, BufferId mask, State state) {
    const Range kv_heads = builder_.buffer(own).heads;
    const bool relays = !problem_.sparsity;
    std::vector<BufferId> held(teams_, own);
    std::vector<IndexSet> passed_on(teams_);
    IndexSet wanted_ahead;
    for (int hop = teams_ - 1; hop >= 0; --hop) {
      const IndexSet& block = ring_.shards[Team(-hop)].keys;
      passed_on[hop] = Intersect(block, wanted_ahead);
      if (hop == 0) break;
      held[hop] = builder_.AddBuffer(Content::kKeyValues,
                                     Union(passed_on[hop], Intersect(block, ring_.wanted[team_])),
                                     kv_heads);
      if (relays) wanted_ahead = Union(wanted_ahead, ring_.wanted[Team(teams_ - hop)]);
    }
    builder_.MakeInterchangeable(std::span(held).subspan(1));

    for (int hop = 0; hop < teams_; ++hop) {
      if (hop > 0) builder_.NextRound();
      if (hop + 1 < teams_) {
        Exchange exchange;
        const int reach = relays ? 1 : hop + 1;
        if (!relays)
          passed_on[hop] = Intersect(ring_.shards[team_].keys, ring_.wanted[Team(reach)]);
        AddMessages(RankOf(Team(reach), member_), relays ? held[hop] : own, passed_on[hop],
                    exchange.sends);
        AddMessages(RankOf(Team(-reach), member_), held[hop + 1],
                    builder_.buffer(held[hop + 1]).tokens, exchange.receives);
        builder_.Add(std::move(exchange));
      }
      builder_.Add(Attend{queries, held[hop], mask, state});
    }
  }

  void AddMessages(int peer, BufferId buffer, const IndexSet& tokens,
                   std::vector<Exchange::Message>& messages) const {
    for (const Range run : tokens.runs()) {
      messages.push_back({peer, buffer, builder_.buffer(buffer).tokens.OffsetsOf(run)});
    }
  }

  const Problem& problem_;
  const Ring& ring_;
  const int teams_, team_, member_;
  ScheduleBuilder builder_;
};

Planner PlannerOf(const Problem& problem, Ring ring) {
  for (const Shard& shard : ring.shards)
    ring.wanted.push_back(Subtract(VisibleKeys(problem, shard.queries), shard.keys));
  return [&problem, ring = std::move(ring)](int rank) {
    return RankPlanner(problem, ring, rank).Plan();
  };
}

}  // namespace

Planner RingOfTeams(const Problem& problem, std::vector<Shard> shards, int degree) {
  std::vector<Shard> members;
  for (const Shard& team : shards) {
    for (int member = 0; member < degree; ++member) {
      const auto part = [&](const IndexSet& tokens) {
        return tokens.Slice(Range{0, tokens.size()}.Part(member, degree));
      };
      members.push_back({part(team.queries), part(team.keys)});
    }
  }
  return PlannerOf(problem,
                   {.shards = std::move(shards), .members = std::move(members), .degree = degree});
}

Planner RingOfMembers(const Problem& problem, std::vector<Shard> members, int degree) {
  std::vector<Shard> teams(members.size() / degree);
  for (size_t rank = 0; rank < members.size(); ++rank) {
    Shard& team = teams[rank / degree];
    team = {Union(team.queries, members[rank].queries), Union(team.keys, members[rank].keys)};
  }
  return PlannerOf(problem,
                   {.shards = std::move(teams), .members = std::move(members), .degree = degree});
}

}  // namespace ringfold

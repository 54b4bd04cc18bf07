#include "engine/strategy/sharding.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <utility>

#include "engine/problem/visibility.h"

namespace ringfold {
namespace {

// A short sequence has at most this share of a shard's work, which bounds the imbalance that
// keeping it whole can cause...
constexpr double kShortWork = 1.0 / 32;
// ...and this share of a shard's tokens, which does the same for memory.
constexpr double kShortTokens = 1.0 / 4;

int64_t TokensOf(const Sequence& sequence) {
  return sequence.queries.size() + sequence.keys.size();
}

double WorkOf(const Problem& problem, const Sequence& sequence) {
  return VisiblePairs(problem, sequence, sequence.queries) +
         static_cast<double>(TokensOf(sequence));
}

// Shards in the making, whose tokens arrive in any order.
class Sharding {
 public:
  Sharding(const Problem& problem, int count) : problem_(problem), shards_(count) {}

  void Give(int shard, const Sequence& sequence, Range queries, Range keys) {
    Draft& draft = shards_[shard];
    Add(draft.queries, queries);
    Add(draft.keys, keys);
    draft.work += VisiblePairs(problem_, sequence, queries) +
                  static_cast<double>(queries.size() + keys.size());
  }
  void Give(int shard, const Sequence& sequence) {
    Give(shard, sequence, sequence.queries, sequence.keys);
  }

  int Lightest() const {
    return static_cast<int>(std::ranges::min_element(shards_, {}, &Draft::work) - shards_.begin());
  }

  // Fills the shards to one level. Each takes consecutive sequences, so that a million of them
  // still make few runs.
  void Level(std::span<const Sequence* const> sequences) {
    double water = 0;
    for (const Sequence* sequence : sequences) water += WorkOf(problem_, *sequence);
    std::vector<double> depths;
    depths.reserve(shards_.size());
    for (const Draft& draft : shards_) depths.push_back(draft.work);
    std::ranges::sort(depths);
    double level = 0;
    for (size_t wet = 1; wet <= depths.size(); ++wet) {
      water += depths[wet - 1];
      level = water / static_cast<double>(wet);
      if (wet < depths.size() && level <= depths[wet]) break;
    }
    int shard = -1;
    double room = 0;  // In the shards so far.
    for (const Sequence* sequence : sequences) {
      const double work = WorkOf(problem_, *sequence);
      while (room < work / 2 && shard + 1 < std::ssize(shards_))
        room += std::max(0.0, level - shards_[++shard].work);
      Give(shard, *sequence);
      room -= work;
    }
  }

  std::vector<Shard> Shards() && {
    std::vector<Shard> shards;
    shards.reserve(shards_.size());
    for (Draft& draft : shards_) {
      shards.push_back({IndexSet::Of(std::move(draft.queries)), IndexSet::Of(std::move(draft.keys)),
                        draft.work});
    }
    return shards;
  }

 private:
  struct Draft {
    std::vector<Range> queries, keys;
    double work = 0;
  };

  static void Add(std::vector<Range>& runs, Range run) {
    if (!runs.empty() && runs.back().end == run.begin) {
      runs.back().end = run.end;
    } else if (!run.empty()) {
      runs.push_back(run);
    }
  }

  const Problem& problem_;
  std::vector<Draft> shards_;
};

struct Sorted {
  std::vector<const Sequence*> long_ones, short_ones;
};

Sorted SortByLength(const Problem& problem, int count) {
  double work = 0, tokens = 0;
  for (const Sequence& sequence : problem.sequences) {
    work += WorkOf(problem, sequence);
    tokens += static_cast<double>(TokensOf(sequence));
  }
  Sorted sorted;
  for (const Sequence& sequence : problem.sequences) {
    const bool is_short = WorkOf(problem, sequence) <= kShortWork * work / count &&
                          static_cast<double>(TokensOf(sequence)) <= kShortTokens * tokens / count;
    (is_short ? sorted.short_ones : sorted.long_ones).push_back(&sequence);
  }
  return sorted;
}

// Queries that have about as much work each.
struct Strip {
  const Sequence* sequence = nullptr;
  Range queries;
  double work_each = 0;
};

struct Load {
  double work = 0, queries = 0;

  void Add(const Strip& strip, double count) {
    work += count * strip.work_each;
    queries += count;
  }
};

std::vector<Strip> StripsOf(const Problem& problem, int count) {
  constexpr int64_t kStripsEach = 256, kLeastQueries = 32;
  const int64_t size = std::max(kLeastQueries, problem.query_count() / (kStripsEach * count));
  std::vector<Strip> strips;
  for (const Sequence& sequence : problem.sequences) {
    for (Range rest = sequence.queries; !rest.empty(); rest.begin = strips.back().queries.end) {
      Range queries = Intersect(rest, {0, rest.begin + size});
      // Blocks may differ a thousandfold, so a strip has no part of two large ones.
      if (problem.sparsity && problem.sparsity->block_queries() >= kLeastQueries)
        queries = Intersect(queries, {0, problem.sparsity->EndOfBlock(sequence.row, rest.begin)});
      const double pairs = VisiblePairs(problem, sequence, queries);
      strips.push_back({&sequence, queries, 1 + pairs / static_cast<double>(queries.size())});
    }
  }
  return strips;
}

// Whole stretches move, a few for each shard, so that neighbours still share their keys.
std::deque<Strip> DensestFirst(std::span<const Strip> strips, Load all, int count) {
  const double stretches_wanted = 4.0 * count;
  std::vector<std::pair<Load, std::span<const Strip>>> stretches;
  for (size_t first = 0, end = 0; first < strips.size(); first = end) {
    Load load;
    for (; end < strips.size() && load.work < all.work / stretches_wanted &&
           load.queries < all.queries / stretches_wanted;
         ++end)
      load.Add(strips[end], static_cast<double>(strips[end].queries.size()));
    stretches.emplace_back(load, strips.subspan(first, end - first));
  }
  std::ranges::stable_sort(stretches, std::greater(),
                           [](const auto& x) { return x.first.work / x.first.queries; });
  std::deque<Strip> sorted;
  for (const auto& [load, own] : stretches) sorted.insert(sorted.end(), own.begin(), own.end());
  return sorted;
}

}  // namespace

std::vector<Shard> ShardByArea(const Problem& problem, int count) {
  constexpr double kLeastTurns = 16;  // In which a shard is filled.
  const std::vector<Strip> strips = StripsOf(problem, count);
  Load left;
  for (const Strip& strip : strips) left.Add(strip, static_cast<double>(strip.queries.size()));
  std::deque<Strip> rest = DensestFirst(strips, left, count);
  Sharding sharding(problem, count);
  for (int shard = 0; shard < count; ++shard) {
    const Load goal{left.work / (count - shard), left.queries / (count - shard)};
    for (Load got; !rest.empty();) {
      const bool wants_dense = got.work * goal.queries <= got.queries * goal.work;
      Strip& strip = wants_dense ? rest.front() : rest.back();
      const double fit =
          shard + 1 == count ? INFINITY : std::round((goal.work - got.work) / strip.work_each);
      if (fit < 1) break;
      const double taken = std::min({fit, std::ceil(goal.work / kLeastTurns / strip.work_each),
                                     static_cast<double>(strip.queries.size())});
      Range queries = strip.queries;
      if (wants_dense) {
        strip.queries.begin = queries.end = queries.begin + static_cast<int64_t>(taken);
      } else {
        strip.queries.end = queries.begin = queries.end - static_cast<int64_t>(taken);
      }
      const Sequence& sequence = *strip.sequence;
      const auto key_at = [&](int64_t query) {
        return sequence.keys.Part(query - sequence.queries.begin, sequence.queries.size()).begin;
      };
      sharding.Give(shard, sequence, queries, {key_at(queries.begin), key_at(queries.end)});
      got.Add(strip, taken);
      left.Add(strip, -taken);
      if (strip.queries.empty()) wants_dense ? rest.pop_front() : rest.pop_back();
    }
  }
  return std::move(sharding).Shards();
}

std::vector<Shard> ShardEvenly(const Problem& problem, int count) {
  // With only a few queries for each shard, the keys could not follow them evenly.
  constexpr int64_t kLeastQueries = 8;
  const bool by_area =
      problem.sparsity && count > 1 && problem.query_count() >= kLeastQueries * count;
  return (by_area ? ShardByArea : ShardZigzag)(problem, count);
}

std::vector<Shard> ShardContiguous(const Problem& problem, int count) {
  Range all;
  for (const Sequence& sequence : problem.sequences) all.end += TokensOf(sequence);
  Sharding sharding(problem, count);
  int shard = 0;
  Range place;  // Of the current sequence in `all`.
  for (const Sequence& sequence : problem.sequences) {
    place = {place.end, place.end + TokensOf(sequence)};
    for (;; ++shard) {
      // A shard takes the same fraction of the sequence's queries as of its keys.
      const Range part = Intersect(place, all.Part(shard, count)).Shifted(-place.begin);
      const auto scaled = [&](Range whole) {
        return Range{whole.size() * part.begin / place.size(),
                     whole.size() * part.end / place.size()}
            .Shifted(whole.begin);
      };
      sharding.Give(shard, sequence, scaled(sequence.queries), scaled(sequence.keys));
      if (part.end == place.size()) break;
    }
  }
  return std::move(sharding).Shards();
}

std::vector<Shard> ShardZigzag(const Problem& problem, int count) {
  const Sorted sorted = SortByLength(problem, count);
  const int pieces = 2 * count;
  Sharding sharding(problem, count);
  for (const Sequence* sequence : sorted.long_ones) {
    // With fewer queries than pieces, the last piece is never empty, so it goes where there is
    // room.
    const int turn = sequence->queries.size() < pieces ? sharding.Lightest() : 0;
    for (int piece = 0; piece < pieces; ++piece) {
      const int shard = (std::min(piece, pieces - 1 - piece) + turn) % count;
      sharding.Give(shard, *sequence, sequence->queries.Part(piece, pieces),
                    sequence->keys.Part(piece, pieces));
    }
  }
  sharding.Level(sorted.short_ones);
  return std::move(sharding).Shards();
}

std::vector<Shard> ShardWhole(const Problem& problem, int count) {
  Sorted sorted = SortByLength(problem, count);
  std::ranges::stable_sort(sorted.long_ones, std::greater(),
                           [&](const Sequence* s) { return WorkOf(problem, *s); });
  Sharding sharding(problem, count);
  for (const Sequence* sequence : sorted.long_ones) sharding.Give(sharding.Lightest(), *sequence);
  sharding.Level(sorted.short_ones);
  return std::move(sharding).Shards();
}

}  // namespace ringfold

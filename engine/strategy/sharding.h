// Ways to divide a problem's tokens into shards. Every query, and every key that some query sees,
// goes to exactly one shard. Shards may be uneven or empty: nothing is padded.

#ifndef RINGFOLD_ENGINE_STRATEGY_SHARDING_H_
#define RINGFOLD_ENGINE_STRATEGY_SHARDING_H_

#include <vector>

#include "engine/problem/problem.h"

namespace ringfold {

struct Shard {
  IndexSet queries;
  IndexSet keys;
  double work = 0;  // For one head: the pairs that its queries see, and a little for each token.
};

// Consecutive stretches with equal numbers of tokens.
std::vector<Shard> ShardContiguous(const Problem& problem, int count);

// Cuts each long sequence into 2 * count pieces and gives shard i the pieces i and
// 2 * count - 1 - i, which evens out causal work. Short sequences stay whole and level the shards.
std::vector<Shard> ShardZigzag(const Problem& problem, int count);

// Gives each shard as many visible pairs, and about as many tokens, from the densest and the
// thinnest stretches that are left. Keys go with the queries at the same place in their sequence.
std::vector<Shard> ShardByArea(const Problem& problem, int count);

// By area if the problem is sparse, and otherwise zigzag.
std::vector<Shard> ShardEvenly(const Problem& problem, int count);

// Keeps every sequence whole, with the work as even as that allows.
std::vector<Shard> ShardWhole(const Problem& problem, int count);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_STRATEGY_SHARDING_H_

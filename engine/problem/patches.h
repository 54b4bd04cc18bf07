// Cuts the visible pairs of some queries and keys into pieces of bounded size, for a backend.

#ifndef RINGFOLD_ENGINE_PROBLEM_PATCHES_H_
#define RINGFOLD_ENGINE_PROBLEM_PATCHES_H_

#include <cstdint>
#include <span>
#include <vector>

#include "engine/problem/visibility.h"

namespace ringfold {

// Patches of one *wave* have no query in common, so they can fold into a state side by side.
struct WaveBlock : Block {
  int64_t wave = 0;
};

// `blocks` are some of those that ForEachBlock gives, in its order. Returns the patches by wave.
// With `paged`, none has keys of two of the problem's pages.
std::vector<WaveBlock> CutIntoPatches(const Problem& problem, std::span<const Block> blocks,
                                      int64_t most_queries, int64_t most_keys, bool paged = false);

// The same for the backward pass, which adds to the keys' gradients too: patches of one wave have
// no key in common either.
std::vector<WaveBlock> CutIntoCells(std::span<const Block> blocks, int64_t most_queries,
                                    int64_t most_keys);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_PATCHES_H_

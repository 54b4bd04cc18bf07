// Cuts some blocks of an Attend step into tiles, which threads share, and runs them.

#ifndef RINGFOLD_KERNELS_CPU_TILING_H_
#define RINGFOLD_KERNELS_CPU_TILING_H_

#include <cstdint>
#include <span>
#include <vector>

#include "engine/problem/patches.h"
#include "engine/schedule/addresses.h"
#include "kernels/cpu/team.h"
#include "kernels/cpu/tile.h"

namespace ringfold::cpu {

// The largest tile of a step.
struct TileSize {
  int64_t tokens = 0, keys = 0;

  static TileSize For(const Problem& problem, Range heads);
};

// What some queries and keys cost, in pairs. Loading a row or a key costs about as much as a few.
inline int64_t WorkOf(const Block& block, int64_t group) {
  return block.pairs() + 16 * block.queries.size() + 8 * block.keys.size() / group;
}

// For those of `heads` that read a KV head.
Tile TileOf(const Addresses& at, const Attend& attend, const Block& patch, Range heads,
            int64_t kv_head);

// The cut depends on neither threads nor portions, so neither changes a bit of the result.
//
// A patch of many queries is one task for each KV head, and tasks that share rows take turns. With
// only a few queries that would leave threads idle. So such a *narrow* patch is split along its
// keys, each split gets a partial result of its own, and those are merged in order.
//
// Neighbouring patches with the same keys form a *stack*, whose tasks go head by head. A thread may
// run several of one head as one tile, and so load the keys once. That changes no bit either.
class Tiling {
 public:
  // `addresses` and `attend` must outlive it. `blocks` are in ForEachBlock's order.
  Tiling(const Addresses& addresses, const Attend& attend, TileSize size,
         std::span<const Block> blocks);

  // Goes on until that fraction of the work is done.
  void RunUntil(double fraction, Team& team);

 private:
  // Tasks of one stack and head, which run as one tile.
  struct Batch {
    Range patches;
    int64_t kv_head;
  };

  void AddSplits(const WaveBlock& patch);
  void AddToStack(const WaveBlock& patch, int64_t most_stacked);
  // Tasks are counted with the splits first.
  int64_t TasksBefore(double fraction) const;
  void RunSplits(Range splits, Team& team) const;
  void RunSplit(const Block& split, float* partial, const std::byte* later_keys) const;
  void MergeSplit(const Block& split, const float* partial) const;
  void RunTiles(Range tasks, Team& team) const;
  // The first of the tasks, and as many more of its stack and head as there are.
  Batch FirstBatchOf(Range tasks) const;

  const Addresses& at_;
  const Problem& problem_;
  const Attend& attend_;
  const Range heads_, kv_heads_;
  std::vector<WaveBlock> splits_;  // Those of wave 0 fold straight into the state.
  std::vector<WaveBlock> patches_;
  std::vector<Range> stacks_;
  std::vector<int64_t> work_before_ = {0};  // Each split, each stack, and the end.
  int64_t tasks_done_ = 0;
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_TILING_H_

// Cuts an Attend step into tiles, which threads share and portions are made of, and runs them.

#ifndef RINGFOLD_KERNELS_CPU_TILING_H_
#define RINGFOLD_KERNELS_CPU_TILING_H_

#include <cstdint>
#include <vector>

#include "engine/problem/patches.h"
#include "engine/schedule/addresses.h"
#include "kernels/cpu/team.h"
#include "kernels/cpu/tile.h"

namespace ringfold::cpu {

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
  // Both arguments must outlive it.
  Tiling(const Addresses& addresses, const Attend& attend);

  void Run(Portion portion, Team& team) const;

 private:
  // Tasks of one stack and head, which run as one tile.
  struct Batch {
    Range patches;
    int64_t kv_head;
  };

  void AddSplits(const WaveBlock& patch);
  void AddToStack(const WaveBlock& patch, int64_t most_stacked);
  // Tasks are counted with the splits first.
  int64_t FirstTaskOf(int64_t portion, int64_t portions) const;
  void RunSplits(Range splits, Team& team) const;
  void RunSplit(const Block& split, float* partial, const std::byte* later_keys) const;
  void MergeSplit(const Block& split, const float* partial) const;
  void RunTiles(Range tasks, Team& team) const;
  // The first of the tasks, and as many more of its stack and head as there are.
  Batch FirstBatchOf(Range tasks) const;
  Tile TileOf(const Block& patch, int64_t kv_head) const;

  const Addresses& at_;
  const Problem& problem_;
  const Attend& attend_;
  const Range heads_, kv_heads_;
  std::vector<WaveBlock> splits_;  // Those of wave 0 fold straight into the state.
  std::vector<WaveBlock> patches_;
  std::vector<Range> stacks_;
  std::vector<int64_t> work_before_ = {0};  // Each split, each stack, and the end.
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_TILING_H_

#ifndef RINGFOLD_KERNELS_CPU_SPARSE_SWEEP_H_
#define RINGFOLD_KERNELS_CPU_SPARSE_SWEEP_H_

#include <cstdint>
#include <vector>

#include "kernels/cpu/tiling.h"

namespace ringfold::cpu {

// Runs an Attend step of a sparse problem, portion by portion. A tile is some queries of one block
// against just the keys that they see, wherever those lie.
//
// A task is a *span* of queries with a *part* of the heads. Backward, tasks would share their keys'
// gradients. So the keys are dealt into S *stripes*, and S spans at a time go through them in S
// waves, each in another order. No bit of the result depends on threads or portions.
class SparseSweep {
 public:
  // All three must outlive it. `sparsity` is the problem's.
  SparseSweep(const Addresses& addresses, const Attend& attend, const Sparsity& sparsity,
              Team& team);

  void Run(Portion portion) const;

 private:
  class Task;

  void AddSpans(Range heads);
  void AddParts(Range heads);

  const Addresses& at_;
  const Problem& problem_;
  const Attend& attend_;
  const Sparsity& sparsity_;
  Team& team_;
  std::vector<Block> spans_;
  std::vector<Range> parts_;
  int64_t stripes_ = 1;
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_SPARSE_SWEEP_H_

// What all the ways to run our own kernels share: the choice of entry point, patches, and batches.

#ifndef RINGFOLD_KERNELS_CUDA_ATTEND_BUILDER_H_
#define RINGFOLD_KERNELS_CUDA_ATTEND_BUILDER_H_

#include <vector>

#include "kernels/cuda/attention_kernel.h"
#include "kernels/cuda/kernel_table.h"

namespace ringfold::cuda {

// Gathers patches until its user launches them.
// Whether a query's work is bounded by its list of keys, however many there are to pick from.
inline bool CostsOnlyItsPicks(const Problem& problem) {
  return problem.has_indices() && !problem.is_backward();
}
// What a query's list costs at most, in pairs of a dense block. Only its heads share the loads.
int64_t PairsForPicks(const Problem& problem);

class AttendBuilder {
 public:
  // It uses tensor cores unless the family's rate is that of float32.
  AttendBuilder(const AttendTask& task, const KernelTraits& family);

  const AttendTask& task() const { return task_; }
  bool has_extras() const { return has_extras_; }
  // The most queries, and the most keys, that a chain may have. It is a power of two.
  int64_t side() const;
  // What a block costs, in pairs of a dense one. It is 0 only if all of it is hidden.
  int64_t CostOf(const Block& block) const;
  // The blocks of threads that a launch with folded heads has for so many queries.
  int64_t FoldedBlocks(Role role, int64_t queries) const;

  // As many as the GPU works on at once.
  int64_t BusyBlocks() const {
    return kKernels[KernelFor(Role::kDecode)].resident_blocks() * task_.resources.multiprocessors;
  }

  // The block must lie within a page, if its keys are paged.
  Patch& Add(const Block& block) {
    return Add(block, task_.at(block.queries.begin, block.keys.begin, task_.heads.begin));
  }
  Patch& Add(const Block& block, const Operands<Address>& at);
  bool empty() const { return patches_.empty(); }
  // Whether the patches are enough for a batch.
  bool is_full() const;

  // A launch over the patches. With `folds`, heads that read the same keys share a block.
  KernelLaunch LaunchOf(Role role, bool folds = false);
  // All that patches need which are neither chained nor folded, forward or backward.
  std::vector<Launch> Launches();
  // Makes a batch of launches over the patches, and forgets those.
  void EndBatch(std::vector<Launch> launches);

  AttendPlan Build() && { return {std::move(batches_)}; }

 private:
  struct Grid {
    int64_t fold, tile_tokens, blocks_per_tile;
  };
  Grid GridOf(Role role, bool folds) const;
  int KernelFor(Role role) const;

  const AttendTask& task_;
  const Problem& problem_;
  const bool has_extras_, uses_tensor_cores_;
  const double pair_seconds_;

  std::vector<Batch> batches_;
  std::vector<Patch> patches_;  // With their cost, and a bound on their blocks.
  double seconds_ = 0;
  int64_t blocks_ = 0;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_ATTEND_BUILDER_H_

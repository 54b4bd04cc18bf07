// The forward passes that run as chains of patches: those over pages or sparse, and those with few
// queries.

#ifndef RINGFOLD_KERNELS_CUDA_CHAINS_H_
#define RINGFOLD_KERNELS_CUDA_CHAINS_H_

#include "kernels/cuda/attend_builder.h"

namespace ringfold::cuda {

// Adds the blocks that have too few queries to fill the GPU. Their keys are split among many blocks
// of threads, whose results are then merged in order. Returns the others.
std::vector<Block> AddDecodeSteps(AttendBuilder& builder, std::span<const Block> blocks);

void AddChains(AttendBuilder& builder, std::span<const Block> blocks);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_CHAINS_H_

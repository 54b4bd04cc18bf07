// Turns an Attend into batches of launches.

#ifndef RINGFOLD_KERNELS_CUDA_ATTEND_COMPILER_H_
#define RINGFOLD_KERNELS_CUDA_ATTEND_COMPILER_H_

#include <vector>

#include "kernels/cuda/compile_context.h"

namespace ringfold::cuda {

std::vector<Batch> CompileAttend(CompileContext& context, const Attend& attend);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_ATTEND_COMPILER_H_

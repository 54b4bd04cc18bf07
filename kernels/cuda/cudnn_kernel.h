// cuDNN's fused attention, as one of the backend's kernels.

#ifndef RINGFOLD_KERNELS_CUDA_CUDNN_KERNEL_H_
#define RINGFOLD_KERNELS_CUDA_CUDNN_KERNEL_H_

#include <memory>

#include "kernels/cuda/cudnn_pieces.h"

namespace ringfold::cuda {

// `graphs` may be null if only the kernel's families are wanted.
std::shared_ptr<const AttentionKernel> CudnnKernel(std::shared_ptr<CudnnGraphs> graphs,
                                                   const CudnnOptions& options);

// The scratch memory that it should have beside so much memory for workspaces. The larger the
// backward pass's blocks, the fewer partial results there are to add up.
int64_t CudnnScratchBytes(int64_t memory_limit);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_CUDNN_KERNEL_H_

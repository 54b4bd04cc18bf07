// Our own attention kernels, from device/.

#ifndef RINGFOLD_KERNELS_CUDA_OWN_KERNELS_H_
#define RINGFOLD_KERNELS_CUDA_OWN_KERNELS_H_

#include <memory>

#include "kernels/cuda/attention_kernel.h"

namespace ringfold::cuda {

// For 16-bit inputs whose head sizes are multiples of 8: all of them forward, and up to 256
// backward.
std::shared_ptr<const AttentionKernel> TensorCoreKernel();
// For everything, in float32 arithmetic.
std::shared_ptr<const AttentionKernel> GeneralKernel();

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_OWN_KERNELS_H_

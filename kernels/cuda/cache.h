// Launches steps on a paged cache. Their grids depend on shapes alone.

#ifndef RINGFOLD_KERNELS_CUDA_CACHE_H_
#define RINGFOLD_KERNELS_CUDA_CACHE_H_

#include <memory>

#include "kernels/cuda/launcher.h"

namespace ringfold::cuda {

// `runtime` must outlive the result, whose streams must be GpuStreams.
std::unique_ptr<CacheKernels> MakeCacheKernels(const Runtime& runtime);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_CACHE_H_

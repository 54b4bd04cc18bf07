// cuDNN's graphs, built through its frontend and kept.

#ifndef RINGFOLD_KERNELS_CUDA_CUDNN_GRAPHS_H_
#define RINGFOLD_KERNELS_CUDA_CUDNN_GRAPHS_H_

#include <memory>
#include <string>
#include <string_view>

#include "kernels/cuda/cudnn_shape.h"
#include "kernels/cuda/driver/gpu.h"

namespace ringfold::cuda {

// Loads cuDNN, and gives its version. Fails with FAILED_PRECONDITION if it is absent or too old.
absl::StatusOr<std::string> LoadCudnn();

absl::StatusOr<std::shared_ptr<CudnnGraphs>> OpenCudnn(const Gpu& gpu);

// For a GPU that is only described, by the JSON of cuDNN's device properties. Its graphs are built
// in the same way, but cannot be launched.
absl::StatusOr<std::shared_ptr<CudnnGraphs>> OpenCudnn(std::string_view device, int sm_version);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_CUDNN_GRAPHS_H_

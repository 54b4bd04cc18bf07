// The work that goes on a GPU's compute stream.

#ifndef RINGFOLD_KERNELS_CUDA_LAUNCH_H_
#define RINGFOLD_KERNELS_CUDA_LAUNCH_H_

#include <functional>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/table.h"

struct CUstream_st;  // So that planning builds without the toolkit.

namespace ringfold::cuda {

struct KernelLaunch {
  int kernel = 0;  // In kKernels.
  int64_t blocks = 0;
  std::variant<AttendParams, MergeParams, SplitParams, CopyParams, GradientRowParams, SumParams,
               RunParams, SurveyParams, ConversionParams>
      params;
};

// Queues a kernel that is not in kKernels.
using LibraryLaunch = std::function<absl::Status(const Regions& regions, CUstream_st* stream)>;

// Sets floats to -inf, which empties the rows whose lse they are.
struct ClearLaunch {
  Address lse = 0;
  int64_t count = 0;
};

using Launch = std::variant<KernelLaunch, LibraryLaunch, ClearLaunch>;

// An Attend has many batches, of bounded work, and any other step at most one. Nothing comes
// between a batch's launches, so they can pass results through the backend's scratch memory.
struct Batch {
  std::vector<Launch> launches;
  double seconds = 0;      // Predicted, on an H100.
  double work_before = 0;  // As a fraction of the step's.
};

inline int32_t Small(int64_t value) { return static_cast<int32_t>(value); }

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_LAUNCH_H_

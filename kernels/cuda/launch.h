// The work that goes on a GPU's compute stream.

#ifndef RINGFOLD_KERNELS_CUDA_LAUNCH_H_
#define RINGFOLD_KERNELS_CUDA_LAUNCH_H_

#include <cstddef>
#include <functional>
#include <span>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "engine/base/util.h"
#include "kernels/cuda/device/params.h"

struct CUstream_st;  // So that planning builds without the toolkit.

namespace ringfold::cuda {

struct KernelLaunch {
  int kernel = 0;  // In kKernels.
  int64_t blocks = 0;
  std::variant<AttendParams, MergeParams, SplitParams, CopyParams, GradientRowParams, SumParams,
               RunParams, SurveyParams>
      params;
};

// Queues a kernel that is not in kKernels. `table` is where the Table is on the device.
using LibraryLaunch = std::function<absl::Status(Address table, CUstream_st* stream)>;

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

// The records that launches point to. They go to the device in one piece.
class Table {
 public:
  // Returns the records' offset, which is a multiple of 16 and never 0, or 0 if there are none.
  template <typename Record>
  Address Add(const std::vector<Record>& records) {
    if (records.empty()) return 0;
    bytes_.resize(RoundUp(std::ssize(bytes_) + 1, 16));
    const std::span added = std::as_bytes(std::span(records));
    bytes_.insert(bytes_.end(), added.begin(), added.end());
    return bytes_.size() - added.size();
  }
  std::span<const std::byte> bytes() const { return bytes_; }

 private:
  std::vector<std::byte> bytes_;
};

inline int32_t Small(int64_t value) { return static_cast<int32_t>(value); }

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_LAUNCH_H_

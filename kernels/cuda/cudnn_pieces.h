// Cuts blocks into the launches that cuDNN can take: pieces with one of its four masks, in one of a
// few buckets, within the scratch memory and the time of a batch.

#ifndef RINGFOLD_KERNELS_CUDA_CUDNN_PIECES_H_
#define RINGFOLD_KERNELS_CUDA_CUDNN_PIECES_H_

#include <span>
#include <vector>

#include "kernels/cuda/attention_kernel.h"
#include "kernels/cuda/cudnn_shape.h"

namespace ringfold::cuda {

struct CudnnOptions {
  int major = 9;       // Of the GPU's compute capability.
  int64_t tile = 128;  // The rows of cuDNN's tiles. All the buckets' sides are multiples of it.
};

// Every query sees some key, and every key is seen.
struct CudnnPiece {
  Block block;
  // If the keys are paged, those that are to be copied to the scratch memory, end to end. They may
  // be scattered if every query sees them all, and the block's keys then only count them.
  IndexSet gathered;
};

// Pieces with no query in common, and backward no key either.
struct CudnnGroup {
  Range heads;  // Whole groups, or part of one.
  CudnnMask mask = CudnnMask::kNone;
  CudnnBucket bucket;
  int64_t workspace_bytes =
      0;                  // The first of the scratch memory. The rest has room for the pieces.
  bool finishes = false;  // Whether they write the task's result.
  std::vector<CudnnPiece> pieces;
};

// Fails if the scratch memory is too small for even the least piece.
absl::StatusOr<std::vector<CudnnGroup>> CutForCudnn(const AttendTask& task,
                                                    const KernelTraits& family,
                                                    const CudnnOptions& options,
                                                    std::span<const Block> blocks);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_CUDNN_PIECES_H_

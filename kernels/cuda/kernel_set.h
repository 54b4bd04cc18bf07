// The attention kernels that a backend has.

#ifndef RINGFOLD_KERNELS_CUDA_KERNEL_SET_H_
#define RINGFOLD_KERNELS_CUDA_KERNEL_SET_H_

#include <functional>
#include <memory>
#include <vector>

#include "kernels/cuda/attention_kernel.h"

namespace ringfold::cuda {

struct KernelSet {
  // The library's families, if there is one, and then ours.
  explicit KernelSet(std::shared_ptr<const AttentionKernel> library = nullptr);

  // Gives each block to the first family that takes it, and whose kernel can plan it.
  AttendPlan Plan(const AttendTask& task, std::vector<Block> blocks) const;

  std::vector<std::shared_ptr<const AttentionKernel>> kernels;
  std::vector<KernelTraits> families;  // Some may be left out, but not the last.
  std::function<void(const absl::Status&)> on_refusal = [](const absl::Status&) {};
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_KERNEL_SET_H_

// The kernels of device/kernels.cu, as the host sees them.

#ifndef RINGFOLD_KERNELS_CUDA_KERNEL_TABLE_H_
#define RINGFOLD_KERNELS_CUDA_KERNEL_TABLE_H_

#include <algorithm>
#include <iterator>

#include "kernels/cuda/device/params.h"

namespace ringfold::cuda {

struct KernelInfo {
  const char* name;
  int shared_bytes = 0;
  // For the attention kernels.
  Role role = Role::kExtras;
  int tile_rows = 0, parts = 1;
  // For those on tensor cores.
  Element type = Element::kFloat32;
  int max_dim = 0;

  // On a multiprocessor. Those on tensor cores are limited by their registers.
  int64_t resident_blocks() const { return max_dim > 0 ? 2 : 4; }
};

// The kernels that come first in kKernels.
enum : uint8_t {
  kLoadTableKernel,
  kCopyKernel,
  kMergeKernel,
  kMergeSplitsKernel,
  kBeginGradientsKernel,
  kFinishGradientsKernel,
  kSumKernel,
  kScreenKernel,
  kStageLseKernel,
  kFoldKernel,
  kAddKernel,
  kRoundKernel,
  kClearLseKernel,
  kSurveyKernel,
  kConvertKernel,
  kBeginCacheStepKernel,
  kMergeCacheStepKernel,
  kGeneralKernel,
  kGeneralQueryGradientKernel,
  kGeneralKeyGradientKernel,
  kPickedQueryGradientKernel,
  kPickedKeyGradientKernel,
};

#define RINGFOLD_KERNEL_INFO(name, type, dim, role) \
  {#name,                                           \
   TensorCoreShape<dim, Role::role>::kSharedBytes,  \
   Role::role,                                      \
   TensorCoreShape<dim, Role::role>::kRows,         \
   TensorCoreShape<dim, Role::role>::kParts,        \
   Element::type,                                   \
   dim},
inline constexpr KernelInfo kKernels[] = {
    {"load_table"},
    {"copy_rows"},
    {"merge_rows"},
    {"merge_splits"},
    {"begin_gradients"},
    {"finish_gradients"},
    {"sum_rows"},
    {"screen_rows"},
    {"stage_lse"},
    {"fold_rows"},
    {"add_rows"},
    {"round_rows"},
    {"clear_lse"},
    {"survey_biases"},
    {"convert_rows"},
    {"begin_cache_step"},
    {"merge_cache_step"},
    {"attend_general", GeneralShape::kSharedBytes, Role::kExtras, GeneralShape::kRows},
    {"dq_general", GeneralShape::kBackwardSharedBytes, Role::kQueryGradients, GeneralShape::kRows},
    {"dkv_general", GeneralShape::kBackwardSharedBytes, Role::kKeyGradients, GeneralShape::kRows,
     GeneralShape::kKeyParts},
    {"dq_picked", 0, Role::kQueryGradients, kWarps},
    {"dkv_picked", 0, Role::kKeyGradients, kWarps},
    RINGFOLD_TENSOR_CORE_KERNELS(RINGFOLD_KERNEL_INFO)};
#undef RINGFOLD_KERNEL_INFO

inline constexpr int kKernelCount = std::size(kKernels);

// `dim` is the larger of the two head sizes.
inline int AttentionKernelFor(Role role, Element type, int64_t dim, bool keys_are_float8,
                              bool uses_tensor_cores) {
  if (!uses_tensor_cores) {
    if (role == Role::kQueryGradients) return kGeneralQueryGradientKernel;
    return role == Role::kKeyGradients ? kGeneralKeyGradientKernel : kGeneralKernel;
  }
  if (dim > kNarrowDim) role = Role::kDecode;
  if (role == Role::kDecode && keys_are_float8) role = Role::kDecodeFloat8;
  const auto fits = [&](const KernelInfo& kernel) {
    return kernel.type == type && kernel.role == role && kernel.max_dim >= dim;
  };
  return static_cast<int>(std::ranges::find_if(kKernels, fits) - kKernels);
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_KERNEL_TABLE_H_

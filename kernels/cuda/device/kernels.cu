// The kernels' entry points. nvcc builds this file for the GPU, and the tests build it for the
// host.

#include <type_traits>

#include "kernels/cuda/device/cache.h"
#include "kernels/cuda/device/general_attention.h"
#include "kernels/cuda/device/general_gradients.h"
#include "kernels/cuda/device/gradient_rows.h"
#include "kernels/cuda/device/masks.h"
#include "kernels/cuda/device/picked_gradients.h"
#include "kernels/cuda/device/row_runs.h"
#include "kernels/cuda/device/rows.h"
#include "kernels/cuda/device/tensor_core_attention.h"
#include "kernels/cuda/device/tensor_core_decode.h"
#include "kernels/cuda/device/tensor_core_gradients.h"

namespace ringfold::cuda {

template <Element kType, int kDim, Role kRole>
using TensorCoreKernel = std::conditional_t<
    (kRole >= Role::kQueryGradients), TensorCoreGradients<kType, kDim, kRole>,
    std::conditional_t<(kRole >= Role::kDecode), TensorCoreDecode<kType, kDim, kRole>,
                       TensorCoreAttention<kType, kDim, kRole>>>;

#define RINGFOLD_TENSOR_CORE_KERNEL(name, type, dim, role)          \
  RINGFOLD_KERNEL(name, AttendParams) {                             \
    TensorCoreKernel<Element::type, dim, Role::role>(params).Run(); \
  }
RINGFOLD_TENSOR_CORE_KERNELS(RINGFOLD_TENSOR_CORE_KERNEL)

RINGFOLD_KERNEL(attend_general, AttendParams) { GeneralAttention(params).Run(); }

RINGFOLD_KERNEL(dq_general, AttendParams) { GeneralGradients<false>(params).Run(); }

RINGFOLD_KERNEL(dkv_general, AttendParams) { GeneralGradients<true>(params).Run(); }

RINGFOLD_KERNEL(dq_picked, AttendParams) { PickedGradients<false>(params).Run(); }

RINGFOLD_KERNEL(dkv_picked, AttendParams) { PickedGradients<true>(params).Run(); }

RINGFOLD_KERNEL(begin_gradients, GradientRowParams) { BeginGradients(params); }

RINGFOLD_KERNEL(finish_gradients, GradientRowParams) { FinishGradients(params); }

RINGFOLD_KERNEL(sum_rows, SumParams) { SumRows(params); }

RINGFOLD_KERNEL(merge_splits, SplitParams) {
  SplitElements(params.dim) == 4 ? MergeSplits<4>(params) : MergeSplits<1>(params);
}

RINGFOLD_KERNEL(merge_rows, MergeParams) { MergeRows(params); }

RINGFOLD_KERNEL(screen_rows, RunParams) { ScreenRows(params); }

RINGFOLD_KERNEL(stage_lse, RunParams) { StageLse(params); }

RINGFOLD_KERNEL(fold_rows, RunParams) { FoldRows(params); }

RINGFOLD_KERNEL(add_rows, RunParams) { AddRows(params); }

RINGFOLD_KERNEL(round_rows, RunParams) { RoundRows(params); }

RINGFOLD_KERNEL(clear_lse, RunParams) { ClearLse(params); }

RINGFOLD_KERNEL(survey_biases, SurveyParams) { SurveyBiases(params); }

RINGFOLD_KERNEL(load_table, TableParams) { LoadTable(params); }

RINGFOLD_KERNEL(copy_rows, CopyParams) { CopyRows(params); }

RINGFOLD_KERNEL(convert_rows, ConversionParams) { ConvertRows(params); }

RINGFOLD_KERNEL(begin_cache_step, CacheParams) { BeginCacheStep(params); }

RINGFOLD_KERNEL(merge_cache_step, CacheMergeParams) {
  SplitElements(params.partials.dim) == 4 ? MergeCacheStep<4>(params) : MergeCacheStep<1>(params);
}

}  // namespace ringfold::cuda

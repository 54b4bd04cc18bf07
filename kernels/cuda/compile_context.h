// What the steps of one schedule share while they are turned into launches.

#ifndef RINGFOLD_KERNELS_CUDA_COMPILE_CONTEXT_H_
#define RINGFOLD_KERNELS_CUDA_COMPILE_CONTEXT_H_

#include "engine/base/util.h"
#include "engine/schedule/addresses.h"
#include "kernels/cuda/kernel_set.h"
#include "kernels/cuda/kernel_table.h"

namespace ringfold::cuda {

static_assert(static_cast<int>(Element::kBool) == static_cast<int>(DType::kBool));

struct CompileContext {
  const Addresses& addresses;
  const Problem& problem;
  const KernelSet& kernels;
  Resources resources;
  Address key_mask = 0, slopes = 0, sinks = 0, tree_mask = 0;
  SparseParams sparse;
  IndexSet finished;  // The queries whose result the only Attend has written.

  const Buffer& buffer(BufferId id) const { return addresses.buffer(id); }
  Address Row(BufferId id, int64_t token, int64_t head, int64_t column = 0) const {
    return reinterpret_cast<Address>(addresses.At(id, token, head, column).data);
  }
  Address Start(BufferId id) const { return reinterpret_cast<Address>(addresses.Start(id)); }
  Strides StridesOf(BufferId id, int64_t column = 0) const {
    if (id == kNoBuffer) return {};
    const Strided rows = addresses.StridesOf(id, column);
    return {rows.token_stride, rows.head_stride};
  }
  // Of the dense mask or of its biases, with 0 for an axis that is broadcast.
  Strides MaskStridesOf(BufferId id) const {
    if (id == kNoBuffer || !problem.dense_mask) return {};
    const bool has_tokens =
        problem.dense_mask->queries > 1 || buffer(id).content == Content::kBiases;
    return {has_tokens ? StridesOf(id).token : 0,
            buffer(id).heads.size() > 1 ? StridesOf(id).head : 0};
  }
  int64_t RowsOf(BufferId id) const { return buffer(id).tokens.size() * buffer(id).heads.size(); }
  Address SinksFrom(int64_t head) const { return sinks == 0 ? 0 : sinks + head * sizeof(float); }

  // Whether it has nothing else to do, on rows that suit the kernels of device/row_runs.h.
  bool FinishOnlyRounds() const {
    return !problem.is_backward() && problem.dtype != DType::kFloat32 &&
           problem.out_dtype == problem.dtype && problem.value_dim % 8 == 0 &&
           problem.sinks.empty() && !problem.lse_base2 && !problem.has_biases();
  }

  MergeParams Merging(State state) const {
    const Buffer& out = buffer(state.out);
    return {.out = Start(state.out),
            .lse = Start(state.lse),
            .tokens = out.tokens.size(),
            .heads = Small(out.heads.size()),
            .dim = Small(problem.value_dim)};
  }
};

inline KernelLaunch MergeLaunch(const MergeParams& params) {
  return {kMergeKernel, CeilDiv(params.tokens * params.heads, kRowsPerBlock), params};
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_COMPILE_CONTEXT_H_

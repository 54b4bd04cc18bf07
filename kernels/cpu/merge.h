// Kernels on the rows of an attention state: merging partial results in, and finishing it.

#ifndef RINGFOLD_KERNELS_CPU_MERGE_H_
#define RINGFOLD_KERNELS_CPU_MERGE_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "engine/base/index_set.h"
#include "engine/base/tensor.h"
#include "engine/problem/bias.h"

namespace ringfold::cpu {

// Float32 out[count][dim] and natural-log lse[count]. A row whose lse is -inf is empty, whatever
// its out holds.
struct StateRows {
  float* out = nullptr;
  float* lse = nullptr;
  int64_t count = 0, dim = 0;
};

// A partial result for some of a state's rows. An lse of -inf or +inf marks an empty row.
struct PartialRows {
  Range rows;
  DType dtype = DType::kFloat32;
  const std::byte* out = nullptr;
  const float* lse = nullptr;
  bool lse_base2 = false;
};

// Merges all the partial results into the state in one step, so that rounding does not pile up.
void MergeRows(const StateRows& state, std::span<const PartialRows> partials);

struct FinishOptions {
  DType out_dtype = DType::kFloat32;
  bool lse_base2 = false;
  std::span<const float> sinks;     // Row i has sinks[i % size], if there are any.
  const RowBias* biases = nullptr;  // Row i has biases[i / rows_per_bias], if there are any.
  int64_t rows_per_bias = 1;
};

// Adds the sinks, writes the rounded output, with zeros for empty rows, and finishes the lse.
void FinishRows(const StateRows& state, const FinishOptions& options, std::byte* out);

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_MERGE_H_

// Checks the tensors block_mask, block_patterns and key_indices, and reads them.

#ifndef RINGFOLD_ENGINE_PROBLEM_SPARSE_REQUEST_H_
#define RINGFOLD_ENGINE_PROBLEM_SPARSE_REQUEST_H_

#include <optional>
#include <span>
#include <string_view>

#include "engine/problem/attend_inputs.h"

namespace ringfold {

// Checks all that does not depend on the lengths of packed sequences, or on the contents.
absl::Status CheckSparseInputs(const AttendInputs& in, const AttendOptions& options);

// `data` is by role, and the ranges are those of the request's sequences.
absl::StatusOr<std::optional<Sparsity>> ReadSparsity(const AttendInputs& in,
                                                     const AttendOptions& options,
                                                     std::span<const std::string_view> data,
                                                     std::span<const Range> queries,
                                                     std::span<const Range> keys);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_SPARSE_REQUEST_H_

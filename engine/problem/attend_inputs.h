// The tensors of an Attend request, recognised by name and checked against one another.

#ifndef RINGFOLD_ENGINE_PROBLEM_ATTEND_INPUTS_H_
#define RINGFOLD_ENGINE_PROBLEM_ATTEND_INPUTS_H_

#include <array>
#include <optional>
#include <span>

#include "engine/problem/layout.h"

namespace ringfold {

struct AttendInputs {
  std::array<TensorInfo, kRoleCount> tensors;  // Nameless where absent.
  Axes q, k, v;
  int64_t rows = 0;  // The number of sequences.

  bool has(InputRole role) const { return !tensors[role].name.empty(); }
};

// Checks everything that names, types and shapes can tell.
absl::StatusOr<AttendInputs> CheckInputs(std::span<const TensorInfo> tensors, const Format& format);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_ATTEND_INPUTS_H_

// Checks of floating masks that every backend must pass. Each says what is wrong, or nothing.

#ifndef RINGFOLD_TESTS_SUPPORT_BIASES_H_
#define RINGFOLD_TESTS_SUPPORT_BIASES_H_

#include <string>

#include "tests/support/local_group.h"

namespace ringfold::test {

// Rows whose every key has a huge bias, in masks of each shape, forward and backward.
std::string CheckHugeBiases(LocalGroup& group, Strategy strategy, DType dtype);

// A NaN in a value under -1e9 reaches the row, and one under the lowest value does not.
std::string CheckWhatABiasHides(LocalGroup& group, Strategy strategy, DType dtype);

}  // namespace ringfold::test

#endif  // RINGFOLD_TESTS_SUPPORT_BIASES_H_

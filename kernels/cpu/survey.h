#ifndef RINGFOLD_KERNELS_CPU_SURVEY_H_
#define RINGFOLD_KERNELS_CPU_SURVEY_H_

#include "engine/schedule/addresses.h"

namespace ringfold::cpu {

// Finds the biases of some of the queries of a Reset's state. engine/problem/bias.h says why.
void SurveyBiases(const Addresses& at, const Reset& reset, const IndexSet& queries);

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_SURVEY_H_

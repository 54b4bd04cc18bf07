// Steps on a paged cache in the host's memory.

#ifndef RINGFOLD_KERNELS_CPU_CACHE_H_
#define RINGFOLD_KERNELS_CPU_CACHE_H_

#include <memory>

#include "engine/runtime/backend.h"
#include "kernels/cpu/team.h"

namespace ringfold::cpu {

// `team` must outlive the result.
std::unique_ptr<CacheKernels> MakeCacheKernels(Team& team);

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_CACHE_H_

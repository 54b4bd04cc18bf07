#ifndef RINGFOLD_KERNELS_CPU_CPU_BACKEND_H_
#define RINGFOLD_KERNELS_CPU_CPU_BACKEND_H_

#include <memory>

#include "engine/runtime/backend.h"
#include "kernels/cpu/host_slab.h"

namespace ringfold::cpu {

inline constexpr int kMaxThreads = 128;

// A backend that computes on `threads` threads, from 1 to kMaxThreads. None of them spins.
std::unique_ptr<Backend> CreateBackend(int threads, HostSlab::Options slab = {});

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_CPU_BACKEND_H_

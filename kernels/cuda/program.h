// A schedule's compute steps, turned into kernel launches before the first one runs.

#ifndef RINGFOLD_KERNELS_CUDA_PROGRAM_H_
#define RINGFOLD_KERNELS_CUDA_PROGRAM_H_

#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/schedule/addresses.h"
#include "kernels/cuda/kernel_set.h"

namespace ringfold::cuda {

struct Program {
  static Program Compile(const Addresses& addresses, const KernelSet& kernels,
                         const Resources& resources);
  // Compiles for memory that does not exist, which leaves the kernels with their plans. The problem
  // must have no pages.
  static Program Rehearse(const Problem& problem, const Schedule& schedule,
                          const KernelSet& kernels, const Resources& resources);

  // Says where `table` is on the device. Call it once, before any launch is used.
  void Relocate(Address table_address);

  // `operation` is the address of a compute step's operation.
  std::span<const Batch> BatchesOf(const void* operation, Portion portion) const;

  Table table;
  absl::flat_hash_map<const void*, std::vector<Batch>> batches;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_PROGRAM_H_

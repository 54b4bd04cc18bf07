// The doubles as a shared library. Linked to as libcuda.so.1, libnccl.so.2 and libcudnn.so.9, it
// lets the real program run a worker on the CUDA backend.

#include "tests/cuda/fake_gpus.h"
#include "tests/cuda/fake_world.h"  // So that the world is made before the line below uses it.

namespace fake = ringfold::cuda::fake;

const bool kHasBehaviour = (fake::Behave({.starves_high_priority = true}), true);

// An indirect function: dlsym gives what its resolver returns.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared.
#define RINGFOLD_EXPORT(table, name)                                         \
  extern "C" decltype(&name) Resolve_##name() { return fake::table().name; } \
  extern "C" decltype(name) name __attribute__((ifunc("Resolve_" #name)));
// NOLINTEND(bugprone-macro-parentheses)
#define RINGFOLD_EXPORT_CUDA(name) RINGFOLD_EXPORT(Driver, name)
#define RINGFOLD_EXPORT_NCCL(name) RINGFOLD_EXPORT(Nccl, name)

RINGFOLD_CUDA_FUNCTIONS(RINGFOLD_EXPORT_CUDA)
RINGFOLD_NCCL_FUNCTIONS(RINGFOLD_EXPORT_NCCL)

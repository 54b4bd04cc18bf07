// The kernels' source, unchanged, for the host.

#include "tests/cuda/instructions.h"
// Only after those.
#include "kernels/cuda/device/kernels.cu"  // NOLINT(bugprone-suspicious-include)

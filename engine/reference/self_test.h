// What a worker proves of its device before it serves.

#ifndef RINGFOLD_ENGINE_REFERENCE_SELF_TEST_H_
#define RINGFOLD_ENGINE_REFERENCE_SELF_TEST_H_

#include <cstdint>

#include "absl/status/status.h"
#include "engine/runtime/backend.h"
#include "engine/runtime/transport.h"

namespace ringfold::reference {

// Checks every type and class of head size, forward and backward, plain and with all the masks,
// and the decode, copy and merge kernels, against float64. The transport need not be connected.
absl::Status CheckKernels(Backend& backend, Transport& transport, bool weights_are_rounded);

// Checks 16-bit requests that hold a causal square and a dense block of `side` tokens, and a
// ragged rest.
absl::Status CheckLargeBlocks(Backend& backend, Transport& transport, int64_t side);

// Passes a known pattern between every two ranks. That also connects them all, so that no request
// has to. Every rank must call it.
absl::Status CheckExchange(Backend& backend, Transport& transport, int rank, int world);

}  // namespace ringfold::reference

#endif  // RINGFOLD_ENGINE_REFERENCE_SELF_TEST_H_

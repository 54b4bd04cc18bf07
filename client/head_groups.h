// Runs a large request as several, by group of heads. Heads are independent. So while the GPUs
// compute one group, the next is on its way to them, and the one before on its way back.

#ifndef RINGFOLD_CLIENT_HEAD_GROUPS_H_
#define RINGFOLD_CLIENT_HEAD_GROUPS_H_

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/options.h"
#include "client/tensor_io.h"

namespace ringfold {

// A call of Attend or Backward.
struct HeadsCall {
  const std::vector<TensorSource>& inputs;
  const v1::AttendOptions& options;
  TensorSink& results;
  const CallOptions& call;
};

// How many groups to make, for a server that can overlap them. The path has no say, so that all
// give the same bits.
int CountHeadGroups(const HeadsCall& whole);

// `send` is called on a thread for each group, once the group before has been uploaded.
absl::StatusOr<v1::Summary> RunByHeadGroups(
    const HeadsCall& whole, int groups,
    absl::FunctionRef<absl::StatusOr<v1::Summary>(const HeadsCall&)> send);

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_HEAD_GROUPS_H_

// Between messages and the engine's types, for the coordinator and the workers.

#ifndef RINGFOLD_SERVER_COMMON_MESSAGES_H_
#define RINGFOLD_SERVER_COMMON_MESSAGES_H_

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "engine/problem/request.h"
#include "engine/schedule/span.h"
#include "engine/strategy/strategy.h"
#include "ringfold/internal/v1/worker.pb.h"

namespace ringfold {

namespace rpc = internal::v1;

// A job may ride with its first slice if it has at most so many bytes in all that its ranks take
// and give, and in any buffer that they exchange.
inline constexpr int64_t kMostSmallBytes = 1 << 20;

// The orders that ride with a job's first slice, and the answers that come with its last. Both are
// by its subgroup's ranks.
struct Riders {
  std::span<rpc::RunSlice> orders;
  std::span<absl::Cord> outputs;
};

// May add to the orders of a step that rides. `inputs` are the problem's, whole.
using Escort =
    absl::FunctionRef<void(std::span<const absl::Cord> inputs, std::span<rpc::RunSlice> orders)>;

// A client's header, checked.
struct Request {
  std::vector<TensorInfo> tensors;  // In the header's order.
  CheckedRequest checked;
  Strategy strategy;
  v1::Reporting reporting;
  v1::Transfer transfer;
  bool has_padded_lse = false;
  // The inputs that do not come as chunks, by name.
  absl::flat_hash_map<std::string, v1::TensorInfo> side_inputs;

  // `descriptors` holds those of `checked`, end to end.
  absl::StatusOr<Problem> Build(std::string_view descriptors) const;
};

absl::StatusOr<Request> ReadRequest(const rpc::JobSpec& spec,
                                    std::optional<int64_t> memory_limit = std::nullopt);

// A newer client's option must be refused, not ignored: it may change the result.
absl::Status CheckKnown(const google::protobuf::Message& message);
const v1::Transfer& TransferOf(const rpc::JobSpec& spec);
v1::Reporting& ReportingOf(rpc::JobSpec& spec);
// As ContextPart has it, for a context of `length` tokens before the step.
int64_t FirstKeyUsed(const v1::AttendOptions& options, const v1::ContextStep& step, int64_t length);
ContextShape ShapeOf(const v1::ContextSpec& spec);

v1::Span ToMessage(const Span& span);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_COMMON_MESSAGES_H_

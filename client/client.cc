#include "client/client.h"

#include <algorithm>
#include <type_traits>
#include <utility>

#include "client/dialogue.h"
#include "client/head_groups.h"
#include "client/replicas.h"
#include "ringfold/v1/attention.grpc.pb.h"

namespace ringfold {
namespace {

using Stub = v1::AttentionService::Stub;

// Well before the server ends an idle stream.
constexpr absl::Duration kLongestIdle = absl::Seconds(5);

template <typename Request, typename Response>
using Method =
    std::unique_ptr<grpc::ClientReaderWriter<Request, Response>> (Stub::*)(grpc::ClientContext*);

template <typename Request, typename Response, typename Options>
absl::StatusOr<v1::Summary> CallStream(Replicas& replicas, Method<Request, Response> method,
                                       const std::vector<TensorSource>& inputs,
                                       const Options& options, TensorSink& results,
                                       const CallOptions& call) {
  Request request;
  *request.mutable_header()->mutable_options() = options;
  const auto attempt = [&](const Connection& connection,
                           const CallOptions& once) -> absl::StatusOr<v1::Summary> {
    const auto send = [&](const std::vector<TensorSource>& from, TensorSink& to,
                          const CallOptions& how) {
      const auto start = [&](grpc::ClientContext* context) {
        return (Stub(connection.channel()).*method)(context);
      };
      return Dialogue<Request, Response>(connection, request, from, to, how)
          .Run(start, kLongestIdle);
    };
    if constexpr (std::is_same_v<Options, v1::AttendOptions>) {
      const absl::Time deadline = absl::Now() + once.timeout;
      const HeadsCall whole{inputs, options, results, once};
      if (const int groups = CountHeadGroups(whole); groups > 1) {
        ASSIGN_OR_RETURN(const auto status, connection.GetStatus(once, /*omit_calls=*/true));
        return !status.hardware().overlaps()
                   ? send(inputs, results, once)
                   : RunByHeadGroups(whole, groups, [&](const HeadsCall& part) {
                       CallOptions rest = part.call;
                       rest.timeout = deadline - absl::Now();
                       return send(part.inputs, part.results, rest);
                     });
      }
    }
    return send(inputs, results, once);
  };
  v1::Summary summary;
  RETURN_IF_ERROR(replicas.CallAny(
      call, [&](const Connection& connection, const CallOptions& once) -> absl::Status {
        ASSIGN_OR_RETURN(summary, attempt(connection, once));
        return absl::OkStatus();
      }));
  return summary;
}

// A larger request gains nothing from an open stream, and a call of its own can go to any replica.
bool IsSmall(const std::vector<TensorSource>& inputs) {
  int64_t room = kChunkBytes;
  for (const TensorSource& input : inputs)
    room -= std::clamp<int64_t>(input.bytes, 0, kChunkBytes + 1);
  return room >= 0;
}

absl::StatusOr<Result> ToResult(absl::StatusOr<v1::Summary> summary, MemorySink& sink) {
  if (!summary.ok()) return summary.status();
  return Result{std::move(sink.tensors[kOutOutput]), std::move(sink.tensors[kLseOutput]),
                *std::move(summary)};
}

}  // namespace

Client::Client(std::string address, const ClientOptions& options)
    : address_(std::move(address)), replicas_(std::make_shared<Replicas>(address_, options)) {}

Client::Client(const std::shared_ptr<const Connection>& only)
    : address_(only->address()), replicas_(std::make_shared<Replicas>(only)) {}

absl::StatusOr<Result> Client::Attend(const std::vector<TensorSource>& inputs,
                                      const v1::AttendOptions& options,
                                      const CallOptions& call) const {
  MemorySink sink;
  return ToResult(Attend(inputs, options, sink, call), sink);
}

absl::StatusOr<Result> Client::Merge(const std::vector<TensorSource>& inputs,
                                     const v1::MergeOptions& options,
                                     const CallOptions& call) const {
  MemorySink sink;
  return ToResult(Merge(inputs, options, sink, call), sink);
}

absl::StatusOr<v1::Summary> Client::Attend(const std::vector<TensorSource>& inputs,
                                           const v1::AttendOptions& options, TensorSink& results,
                                           const CallOptions& call) const {
  if (!call.direct && call.path != Path::kDirect && IsSmall(inputs))
    return CallStream(*replicas_, &Stub::AttendMany, inputs, options, results, call);
  return CallStream(*replicas_, &Stub::AttendStream, inputs, options, results, call);
}

absl::StatusOr<v1::Summary> Client::Merge(const std::vector<TensorSource>& inputs,
                                          const v1::MergeOptions& options, TensorSink& results,
                                          const CallOptions& call) const {
  return CallStream(*replicas_, &Stub::MergeStream, inputs, options, results, call);
}

absl::StatusOr<v1::Summary> Client::Backward(const std::vector<TensorSource>& inputs,
                                             const v1::AttendOptions& options, TensorSink& results,
                                             const CallOptions& call) const {
  return CallStream(*replicas_, &Stub::BackwardStream, inputs, options, results, call);
}

absl::StatusOr<v1::GetStatusResponse> Client::GetStatus(const CallOptions& call) const {
  v1::GetStatusResponse status;
  RETURN_IF_ERROR(
      replicas_->CallAny(call, [&](const Connection& at, const CallOptions& once) -> absl::Status {
        ASSIGN_OR_RETURN(status, at.GetStatus(once));
        return absl::OkStatus();
      }));
  return status;
}

absl::Status Client::Cancel(const std::string& id, const CallOptions& call) const {
  v1::CancelCallRequest request;
  request.set_id(id);
  absl::Status verdict = absl::NotFoundError("");
  RETURN_IF_ERROR(replicas_->CallEach(call, [&](const Connection& at, const CallOptions& once) {
    if (verdict.ok()) return verdict;
    absl::Status status = at.Call(once, [&](const std::unique_ptr<grpc::ClientContext>& context) {
      v1::CancelCallResponse response;
      return FromGrpc(Stub(at.channel()).CancelCall(context.get(), request, &response));
    });
    if (!status.ok() && !absl::IsNotFound(status)) return status;
    verdict = std::move(status);
    return absl::OkStatus();
  }));
  return verdict;
}

absl::StatusOr<std::vector<Client>> Client::ListReplicas() const {
  ASSIGN_OR_RETURN(const auto connections, replicas_->List());
  std::vector<Client> clients;
  clients.reserve(connections.size());
  for (const auto& connection : connections) clients.push_back(Client(connection));
  return clients;
}

}  // namespace ringfold

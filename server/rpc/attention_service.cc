#include "server/rpc/attention_service.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "ringfold/v1/attention.grpc.pb.h"
#include "server/rpc/serve_stream.h"
#include "server/rpc/unary_call.h"

namespace ringfold {
namespace {

using Generated = v1::AttentionService;
using Base = Generated::WithCallbackMethod_AttendStream<
    Generated::WithCallbackMethod_MergeStream<Generated::WithCallbackMethod_BackwardStream<
        Generated::WithCallbackMethod_AttendMany<Generated::Service>>>>;
using Kind = Problem::Kind;

class AttentionService final : public Base {
 public:
  explicit AttentionService(Front& front) : front_(front) {}

  grpc::Status Attend(grpc::ServerContext* context, const v1::AttendRequest* request,
                      v1::AttendResponse* response) override {
    return ToGrpc(ServeUnary<Kind::kAttend>(*context, *request, *response));
  }

  grpc::Status Merge(grpc::ServerContext* context, const v1::MergeRequest* request,
                     v1::MergeResponse* response) override {
    return ToGrpc(ServeUnary<Kind::kMerge>(*context, *request, *response));
  }

  grpc::ServerBidiReactor<v1::AttendStreamRequest, v1::AttendStreamResponse>* AttendStream(
      grpc::CallbackServerContext* context) override {
    return ServeStream<Kind::kAttend, v1::AttendStreamRequest, v1::AttendStreamResponse>(front_,
                                                                                         *context);
  }

  grpc::ServerBidiReactor<v1::AttendManyRequest, v1::AttendManyResponse>* AttendMany(
      grpc::CallbackServerContext* context) override {
    return ServeStream<Kind::kAttend, v1::AttendManyRequest, v1::AttendManyResponse>(
        front_, *context, kIdleAttendSeconds);
  }

  grpc::ServerBidiReactor<v1::MergeStreamRequest, v1::MergeStreamResponse>* MergeStream(
      grpc::CallbackServerContext* context) override {
    return ServeStream<Kind::kMerge, v1::MergeStreamRequest, v1::MergeStreamResponse>(front_,
                                                                                      *context);
  }

  grpc::ServerBidiReactor<v1::BackwardStreamRequest, v1::BackwardStreamResponse>* BackwardStream(
      grpc::CallbackServerContext* context) override {
    return ServeStream<Kind::kBackward, v1::BackwardStreamRequest, v1::BackwardStreamResponse>(
        front_, *context);
  }

  grpc::Status GetStatus(grpc::ServerContext* context, const v1::GetStatusRequest* request,
                         v1::GetStatusResponse* response) override {
    const absl::StatusOr<Viewer> viewer = ViewerOf(*context);
    if (!viewer.ok()) return ToGrpc(viewer.status());
    *response = front_.coordinator.Status();
    front_.Describe(*response);
    if (!request->omit_calls()) front_.coordinator.calls().Describe(*viewer, *response);
    return grpc::Status::OK;
  }

  grpc::Status CancelCall(grpc::ServerContext* context, const v1::CancelCallRequest* request,
                          v1::CancelCallResponse*) override {
    const absl::StatusOr<Viewer> viewer = ViewerOf(*context);
    return ToGrpc(viewer.ok() ? front_.coordinator.calls().Cancel(*viewer, request->id())
                              : viewer.status());
  }

 private:
  absl::StatusOr<Viewer> ViewerOf(const grpc::ServerContextBase& context) const {
    ASSIGN_OR_RETURN(std::string credential, front_.gate.Identify(context));
    return Viewer{std::move(credential), front_.gate.IsOperator(context)};
  }

  template <Kind kMethod, typename Request, typename Response>
  absl::Status ServeUnary(grpc::ServerContext& context, const Request& request,
                          Response& response) {
    UnaryCall call([&] { return CheckContext(context); }, *response.mutable_out(),
                   *response.mutable_lse());
    const auto bytes = static_cast<int64_t>(request.ByteSizeLong());
    const absl::StatusOr<std::string> caller = front_.Enter(front_.gate.Identify(context), bytes);
    const absl::Cleanup exit = [&] { front_.Exit(bytes); };
    const auto read_spec = [&]() -> absl::StatusOr<rpc::JobSpec> {
      RETURN_IF_ERROR(caller.status());
      rpc::JobSpec spec;
      *HeaderIn<kMethod>(spec).mutable_options() = request.options();
      AddTraceContext(context, ReportingOf(spec));
      RETURN_IF_ERROR(call.Load(request.tensors(), *HeaderIn<kMethod>(spec).mutable_tensors()));
      return spec;
    };
    ASSIGN_OR_RETURN(JobRecord record,
                     front_.coordinator.Serve(kMethod, caller.value_or(""), read_spec(), call));
    *response.mutable_summary() = std::move(record.summary);
    call.Finish();
    return absl::OkStatus();
  }

  Front& front_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeAttentionService(Front& front) {
  return std::make_shared<AttentionService>(front);
}

}  // namespace ringfold

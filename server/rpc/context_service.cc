#include "server/rpc/context_service.h"

#include <utility>

#include "ringfold/v1/context.grpc.pb.h"
#include "server/rpc/serve_stream.h"

namespace ringfold {
namespace {

constexpr double kIdleStreamSeconds = 300;

class ContextService final
    : public v1::ContextService::WithCallbackMethod_Step<v1::ContextService::Service> {
 public:
  explicit ContextService(Front& front) : front_(front), contexts_(front.coordinator.contexts()) {}

  grpc::ServerBidiReactor<v1::StepRequest, v1::StepResponse>* Step(
      grpc::CallbackServerContext* context) override {
    return ServeStream<v1::StepRequest, v1::StepResponse>(
        front_, *context, Problem::Kind::kStep, kIdleStreamSeconds,
        [](rpc::JobSpec& spec) -> auto& { return *spec.mutable_step()->mutable_header(); });
  }

  grpc::Status CreateContext(grpc::ServerContext* context, const v1::CreateContextRequest* request,
                             v1::CreateContextResponse* response) override {
    return Manage(*context, *request, [&](const std::string& caller, KeepWaiting) {
      return Give(front_.coordinator.CreateContext(caller, request->spec()),
                  *response->mutable_context());
    });
  }

  grpc::Status ForkContext(grpc::ServerContext* context, const v1::ForkContextRequest* request,
                           v1::ForkContextResponse* response) override {
    return Manage(*context, *request, [&](const std::string& caller, KeepWaiting keep_waiting) {
      return Give(contexts_.Fork(caller, *request, keep_waiting), *response->mutable_context());
    });
  }

  grpc::Status TruncateContext(grpc::ServerContext* context,
                               const v1::TruncateContextRequest* request,
                               v1::TruncateContextResponse* response) override {
    return Manage(*context, *request, [&](const std::string& caller, KeepWaiting keep_waiting) {
      return Give(contexts_.Truncate(caller, *request, keep_waiting), *response->mutable_context());
    });
  }

  grpc::Status ListContexts(grpc::ServerContext* context, const v1::ListContextsRequest* request,
                            v1::ListContextsResponse* response) override {
    return Manage(*context, *request, [&](const std::string& caller, KeepWaiting) {
      *response = contexts_.List(caller);
      return absl::OkStatus();
    });
  }

  grpc::Status DropContext(grpc::ServerContext* context, const v1::DropContextRequest* request,
                           v1::DropContextResponse*) override {
    return Manage(*context, *request, [&](const std::string& caller, KeepWaiting keep_waiting) {
      return contexts_.Drop(caller, request->id(), keep_waiting);
    });
  }

 private:
  static absl::Status Give(absl::StatusOr<v1::ContextInfo> info, v1::ContextInfo& to) {
    ASSIGN_OR_RETURN(to, std::move(info));
    return absl::OkStatus();
  }

  grpc::Status Manage(grpc::ServerContext& context, const google::protobuf::Message& request,
                      absl::FunctionRef<absl::Status(const std::string&, KeepWaiting)> act) {
    const double start = Now();
    const absl::StatusOr<std::string> caller = front_.Enter(context, 0);
    absl::Status status = caller.status();
    if (status.ok()) status = CheckKnown(request);
    if (status.ok()) status = act(*caller, [&] { return CheckContext(context); });
    front_.Exit(0);
    front_.coordinator.CountContextCall(status, Now() - start);
    return ToGrpc(status);
  }

  Front& front_;
  Contexts& contexts_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeContextService(Front& front) {
  return std::make_shared<ContextService>(front);
}

}  // namespace ringfold

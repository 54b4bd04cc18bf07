#include "server/rpc/context_service.h"

#include <utility>

#include "ringfold/v1/context.grpc.pb.h"
#include "server/contexts/files.h"
#include "server/rpc/serve_stream.h"

namespace ringfold {
namespace {

using Stubs = v1::ContextService;

// A stream of a file's bytes, whose client must not stall.
template <typename Request, typename Response>
class FileCall {
 public:
  FileCall(grpc::CallbackServerContext& context, double stall_seconds)
      : stall_seconds_(stall_seconds), stream_(BidiStream<Request, Response>::Begin(context)) {}

  BidiStream<Request, Response>& stream() const { return *stream_; }

  // As a KeepWaiting.
  absl::Status operator()() const { return stream_->Check(); }

  // Nothing once the client has closed its side.
  absl::StatusOr<std::optional<Request>> Read() {
    ASSIGN_OR_RETURN(const bool has_more, stream_->AwaitInput(Patience()));
    RETURN_IF_ERROR((*this)());
    if (!has_more) return std::nullopt;
    Request request = stream_->Take();
    RETURN_IF_ERROR(CheckKnown(request));
    return request;
  }

  absl::Status Write(Response response) {
    if (!stream_->Write(std::move(response), Priority::kNormal))
      return absl::CancelledError("the client went away");
    absl::Status status = stream_->AwaitWrites(Patience());
    if (!status.ok()) stream_->Cancel();  // The status would wait for ever behind the message.
    return status;
  }

 private:
  auto Patience() const {
    return [this, deadline = Now() + stall_seconds_] {
      return Now() < deadline ? (*this)() : absl::DeadlineExceededError("the client stalled");
    };
  }

  const double stall_seconds_;
  const std::shared_ptr<BidiStream<Request, Response>> stream_;
};

class ContextService final
    : public Stubs::WithCallbackMethod_Step<Stubs::WithCallbackMethod_SaveContext<
          Stubs::WithCallbackMethod_LoadContext<Stubs::Service>>> {
 public:
  explicit ContextService(Front& front) : front_(front), contexts_(front.coordinator.contexts()) {}

  grpc::ServerBidiReactor<v1::StepRequest, v1::StepResponse>* Step(
      grpc::CallbackServerContext* context) override {
    return ServeStream<Problem::Kind::kStep, v1::StepRequest, v1::StepResponse>(front_, *context,
                                                                                kIdleStepSeconds);
  }

  grpc::Status CreateContext(grpc::ServerContext* context, const v1::CreateContextRequest* request,
                             v1::CreateContextResponse* response) override {
    return Manage(*context, *request, [&](const std::string& caller, KeepWaiting keep_waiting) {
      return Give(front_.coordinator.CreateContext(caller, request->spec(), keep_waiting),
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
      ASSIGN_OR_RETURN(*response, contexts_.List(caller));
      return absl::OkStatus();
    });
  }

  grpc::Status DropContext(grpc::ServerContext* context, const v1::DropContextRequest* request,
                           v1::DropContextResponse*) override {
    return Manage(*context, *request, [&](const std::string& caller, KeepWaiting keep_waiting) {
      return contexts_.Drop(caller, request->id(), keep_waiting);
    });
  }

  grpc::ServerBidiReactor<v1::SaveContextRequest, v1::SaveContextResponse>* SaveContext(
      grpc::CallbackServerContext* context) override {
    return ServeFile<v1::SaveContextRequest, v1::SaveContextResponse>(
        *context, /*while_draining=*/true,
        [this](const std::string& caller, Scheduler& scheduler, auto& call) -> absl::Status {
          ASSIGN_OR_RETURN(const auto request, call.Read());
          if (!request) return Invalid("the stream must have a request");
          ASSIGN_OR_RETURN(const ContextState snapshot, contexts_.Snapshot(caller, *request, call));
          return ringfold::SaveContext(snapshot, *scheduler.epoch, [&](const absl::Cord& bytes) {
            v1::SaveContextResponse response;
            response.set_data(bytes);
            return call.Write(std::move(response));
          });
        });
  }

  grpc::ServerBidiReactor<v1::LoadContextRequest, v1::LoadContextResponse>* LoadContext(
      grpc::CallbackServerContext* context) override {
    return ServeFile<v1::LoadContextRequest, v1::LoadContextResponse>(
        *context, /*while_draining=*/false,
        [this](const std::string& caller, Scheduler& scheduler, auto& call) -> absl::Status {
          const auto read = [&]() -> absl::StatusOr<std::optional<absl::Cord>> {
            ASSIGN_OR_RETURN(const auto request, call.Read());
            return request ? std::optional(request->data()) : std::nullopt;
          };
          v1::LoadContextResponse response;
          ASSIGN_OR_RETURN(*response.mutable_context(),
                           ringfold::LoadContext(contexts_, scheduler, caller, read, call));
          return call.Write(std::move(response));
        });
  }

 private:
  template <typename Request, typename Response, typename Serve>
  grpc::ServerBidiReactor<Request, Response>* ServeFile(grpc::CallbackServerContext& context,
                                                        bool while_draining, Serve serve) {
    const auto call = std::make_shared<FileCall<Request, Response>>(context, front_.stall_seconds);
    front_.Spawn(context,
                 [this, call, while_draining, serve](const absl::StatusOr<std::string>& caller) {
                   const double start = Now();
                   const absl::Status status = [&]() -> absl::Status {
                     RETURN_IF_ERROR(caller.status());
                     ASSIGN_OR_RETURN(const auto scheduler,
                                      Scheduler::Of(front_.coordinator.group(), while_draining));
                     return serve(*caller, *scheduler, *call);
                   }();
                   front_.coordinator.CountContextCall(status, Now() - start);
                   front_.Exit(0);
                   call->stream().End(status);
                 });
    return &call->stream();
  }

  static absl::Status Give(absl::StatusOr<v1::ContextInfo> info, v1::ContextInfo& to) {
    ASSIGN_OR_RETURN(to, std::move(info));
    return absl::OkStatus();
  }

  grpc::Status Manage(grpc::ServerContext& context, const google::protobuf::Message& request,
                      absl::FunctionRef<absl::Status(const std::string&, KeepWaiting)> act) {
    const double start = Now();
    const absl::StatusOr<std::string> caller = front_.Enter(front_.gate.Identify(context), 0);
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

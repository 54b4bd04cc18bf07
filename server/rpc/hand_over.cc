#include "server/rpc/hand_over.h"

#include <utility>

#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "ringfold/state/v1/state.grpc.pb.h"
#include "server/contexts/records.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

using state::v1::HandOverRequest;
using state::v1::HandOverResponse;

class HandOverService final : public state::v1::HandOverService::Service {
 public:
  HandOverService(Coordinator& coordinator, std::function<std::string()> address)
      : coordinator_(coordinator), address_(std::move(address)) {}

  grpc::Status HandOver(grpc::ServerContext* context, grpc::ServerReader<HandOverRequest>* reader,
                        HandOverResponse* response) override {
    const auto scheduler = Scheduler::Of(coordinator_.group(), /*while_draining=*/false);
    if (!scheduler.ok()) return ToGrpc(scheduler.status());
    if (coordinator_.contexts().is_frozen())  // That may fail yet, and end the server.
      return ToGrpc(absl::UnavailableError("the server is restoring its own contexts"));
    const auto read = [&]() -> absl::StatusOr<Record> {
      HandOverRequest request;
      if (!reader->Read(&request)) return absl::CancelledError("the records ended early");
      return std::move(*request.mutable_record());
    };
    const absl::Status status = ReceiveContexts(coordinator_.contexts(), **scheduler, read, [&] {
      return context->IsCancelled() ? absl::CancelledError("the replica went away")
                                    : absl::OkStatus();
    });
    if (status.ok()) response->set_address(address_());
    Log(status.ok() ? LogLevel::kInfo : LogLevel::kWarning,
        status.ok() ? "contexts received" : "contexts refused",
        {{"from", context->peer()}, {"reason", status.message()}});
    return ToGrpc(status);
  }

 private:
  Coordinator& coordinator_;
  const std::function<std::string()> address_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeHandOverService(Coordinator& coordinator,
                                                   std::function<std::string()> address) {
  return std::make_shared<HandOverService>(coordinator, std::move(address));
}

absl::Status HandOver(Coordinator& coordinator, const std::shared_ptr<grpc::Channel>& channel,
                      const HostPort& target, double seconds, KeepWaiting keep_waiting) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Scheduler> scheduler,
                   Scheduler::Of(coordinator.group(), /*while_draining=*/true));
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(seconds)));
  HandOverResponse response;
  const auto stream = state::v1::HandOverService::Stub(channel).HandOver(&context, &response);
  bool is_finished = false;
  const auto finish = [&] {
    is_finished = true;
    stream->WritesDone();
    return FromGrpc(stream->Finish());
  };
  const auto write = [&](Record record) -> absl::Status {
    RETURN_IF_ERROR(keep_waiting());
    HandOverRequest request;
    *request.mutable_record() = std::move(record);
    if (stream->Write(request)) return absl::OkStatus();
    RETURN_IF_ERROR(finish());
    return absl::InternalError("the replica answered before the last record");
  };
  absl::Status status =
      SendContexts(coordinator.contexts(), *scheduler->epoch, write,
                   [&](absl::Status& departure) -> absl::Status {
                     RETURN_IF_ERROR(finish());
                     std::string address = response.address();
                     if (address.starts_with(':'))
                       address = absl::StrCat(
                           absl::StripSuffix(HostPort{target.host, 0}.ToString(), ":0"), address);
                     departure = absl::UnavailableError(absl::StrCat(kMovedTo, address));
                     Log(LogLevel::kInfo, "contexts handed over", {{"to", address}});
                     return absl::OkStatus();
                   });
  if (!is_finished) finish().IgnoreError();  // Without the last record, it takes nothing.
  return status;
}

}  // namespace ringfold

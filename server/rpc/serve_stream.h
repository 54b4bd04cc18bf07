#ifndef RINGFOLD_SERVER_RPC_SERVE_STREAM_H_
#define RINGFOLD_SERVER_RPC_SERVE_STREAM_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/rpc/front.h"
#include "server/rpc/stream_call.h"

namespace ringfold {

// Serves a stream's request. With `idle_seconds` it serves any number, until one fails or none
// comes for that long. header_in(spec) is where a request's header goes.
template <typename Request, typename Response, typename HeaderIn>
grpc::ServerBidiReactor<Request, Response>* ServeStream(Front& front,
                                                        grpc::CallbackServerContext& context,
                                                        Problem::Kind method,
                                                        std::optional<double> idle_seconds,
                                                        HeaderIn header_in) {
  const auto call = std::make_shared<StreamCall<Request, Response>>(context, front.stall_seconds);
  const auto serve = [&front, &context, call, method,
                      header_in](const absl::StatusOr<std::string>& caller) {
    const auto read_spec = [&]() -> absl::StatusOr<rpc::JobSpec> {
      RETURN_IF_ERROR(caller.status());
      rpc::JobSpec spec;
      ASSIGN_OR_RETURN(header_in(spec), call->ReadHeader());
      AddTraceContext(context, ReportingOf(spec));
      return spec;
    };
    ASSIGN_OR_RETURN(JobRecord record,
                     front.coordinator.Serve(method, caller.value_or(""), read_spec(), *call));
    return call->Conclude([&](Response& last) {
      *last.mutable_summary() = std::move(record.summary);
      if constexpr (requires { last.travel(); }) {
        last.set_successor_address(front.successor_address);
        last.set_travel(record.strategy.kind == Strategy::kPassKeys ? v1::TRAVEL_KEYS
                                                                    : v1::TRAVEL_QUERIES);
      }
    });
  };
  front.Spawn(context, [&front, &context, call, serve,
                        idle_seconds](const absl::StatusOr<std::string>& caller) {
    absl::Status status = caller.ok() && idle_seconds ? absl::OkStatus() : serve(caller);
    const auto has_more = [&] {
      return call->AwaitMore(
          [&, end = Now() + *idle_seconds] { return Now() < end && !front.draining; });
    };
    // A token may be withdrawn while the stream lives.
    while (status.ok() && idle_seconds && has_more()) status = serve(front.gate.Identify(context));
    front.Exit(0);
    call->End(status);  // The server may now stop, so this thread touches nothing more.
  });
  return call->reactor();
}

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_SERVE_STREAM_H_

#ifndef RINGFOLD_SERVER_RPC_SERVE_STREAM_H_
#define RINGFOLD_SERVER_RPC_SERVE_STREAM_H_

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "server/rpc/bidi_stream.h"
#include "server/rpc/front.h"
#include "server/rpc/stream_call.h"

namespace ringfold {

// For how long AttendMany and Step wait for another request. The first is short, since any client
// may leave a stream open, and each holds a thread.
inline constexpr double kIdleAttendSeconds = 10, kIdleStepSeconds = 300;

// Where a request's header goes.
template <Problem::Kind kMethod>
auto& HeaderIn(rpc::JobSpec& spec) {
  if constexpr (kMethod == Problem::Kind::kMerge) {
    return *spec.mutable_merge();
  } else if constexpr (kMethod == Problem::Kind::kStep) {
    return *spec.mutable_step()->mutable_header();
  } else {
    return kMethod == Problem::Kind::kAttend ? *spec.mutable_attend() : *spec.mutable_backward();
  }
}

// A request that names no span of its caller's has that of the metadata, if any.
inline void AddTraceContext(const grpc::ServerContextBase& context, v1::Reporting& reporting) {
  if (!reporting.traceparent().empty()) return;
  for (const auto& [name, value] : context.client_metadata()) {
    if (name == "traceparent") reporting.set_traceparent(value.data(), value.size());
    if (name == "tracestate") reporting.set_tracestate(value.data(), value.size());
  }
}

// A stream that has been through Front::Enter.
struct StreamOrigin {
  absl::StatusOr<std::string> caller;  // What that gave.
  absl::FunctionRef<absl::StatusOr<std::string>()> identify;
  const grpc::ServerContextBase* context = nullptr;  // If it came by gRPC.
};

// Serves a stream's request, and ends it. With `idle_seconds` it serves any number, until one fails
// or none comes for that long.
template <Problem::Kind kMethod, typename Request, typename Response>
void ServeRequests(Front& front, MessageStream<Request, Response>& stream,
                   const StreamOrigin& origin, std::optional<double> idle_seconds) {
  StreamCall<Request, Response> call(stream, front.stall_seconds);
  const auto serve = [&](const absl::StatusOr<std::string>& caller) {
    const auto read_spec = [&]() -> absl::StatusOr<rpc::JobSpec> {
      RETURN_IF_ERROR(caller.status());
      rpc::JobSpec spec;
      ASSIGN_OR_RETURN(HeaderIn<kMethod>(spec), call.ReadHeader());
      if (origin.context != nullptr) AddTraceContext(*origin.context, ReportingOf(spec));
      return spec;
    };
    ASSIGN_OR_RETURN(JobRecord record,
                     front.coordinator.Serve(kMethod, caller.value_or(""), read_spec(), call));
    return call.Conclude([&](Response& last) {
      *last.mutable_summary() = std::move(record.summary);
      if constexpr (requires { last.travel(); }) {
        last.set_successor_address(front.successor_address);
        last.set_travel(record.strategy.kind == Strategy::kPassKeys ? v1::TRAVEL_KEYS
                                                                    : v1::TRAVEL_QUERIES);
      }
    });
  };
  const absl::Status status = [&]() -> absl::Status {
    if (!origin.caller.ok() || !idle_seconds) return serve(origin.caller);
    while (true) {
      ASSIGN_OR_RETURN(const bool has_more, call.AwaitMore([&, end = Now() + *idle_seconds] {
        return Now() < end && !front.draining;
      }));
      if (!has_more) return absl::OkStatus();
      RETURN_IF_ERROR(
          serve(origin.identify()));  // A token may be withdrawn while the stream lives.
    }
  }();
  front.Exit(0);
  call.End(status);  // The server may now stop, so this thread touches nothing more.
}

// The same for a call by gRPC, on a thread of its own.
template <Problem::Kind kMethod, typename Request, typename Response>
grpc::ServerBidiReactor<Request, Response>* ServeStream(Front& front,
                                                        grpc::CallbackServerContext& context,
                                                        std::optional<double> idle_seconds = {}) {
  const auto stream = BidiStream<Request, Response>::Begin(context);
  front.Spawn(context,
              [&front, &context, stream, idle_seconds](const absl::StatusOr<std::string>& caller) {
                const auto identify = [&] { return front.gate.Identify(context); };
                ServeRequests<kMethod>(front, *stream, {caller, identify, &context}, idle_seconds);
              });
  return stream.get();
}

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_SERVE_STREAM_H_

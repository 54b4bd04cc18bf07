#include "server/rpc/local_calls.h"

#include "server/rpc/serve_stream.h"

namespace ringfold {
namespace {

template <Problem::Kind kMethod, typename Request, typename Response>
void Serve(Front& front, const Opening& opening, const std::shared_ptr<FrameSocket>& socket,
           int64_t most_bytes, double idle_seconds) {
  const auto identify = [&] { return front.gate.CheckToken(opening.authorization); };
  const absl::StatusOr<std::string> caller = front.Enter(identify(), 0);
  if (!caller.ok()) {  // No request has been made, so none is counted.
    front.Exit(0);
    return socket->End(caller.status());
  }
  socket->Write(absl::Cord());
  SocketStream<Request, Response> stream(socket, most_bytes);
  ServeRequests<kMethod>(front, stream, {caller, identify}, idle_seconds);
}

}  // namespace

absl::StatusOr<std::unique_ptr<LocalListener>> ListenForLocalCalls(Front& front,
                                                                   int64_t most_message_bytes) {
  return LocalListener::Open([&front, most_message_bytes](
                                 const Opening& opening,
                                 const std::shared_ptr<FrameSocket>& socket) {
    if (opening.method == "/ringfold.v1.ContextService/Step") {
      Serve<Problem::Kind::kStep, v1::StepRequest, v1::StepResponse>(
          front, opening, socket, most_message_bytes, kIdleStepSeconds);
    } else if (opening.method == "/ringfold.v1.AttentionService/AttendMany") {
      Serve<Problem::Kind::kAttend, v1::AttendManyRequest, v1::AttendManyResponse>(
          front, opening, socket, most_message_bytes, kIdleAttendSeconds);
    } else {
      socket->End(absl::UnimplementedError(absl::StrCat(
          "the method is ", Quote(opening.method), "; expected the path of AttendMany or Step")));
    }
  });
}

}  // namespace ringfold

#ifndef RINGFOLD_SERVER_RPC_FRONT_H_
#define RINGFOLD_SERVER_RPC_FRONT_H_

#include <atomic>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "server/coordinator.h"
#include "server/rpc/gate.h"

namespace ringfold {

// What the public services share. All that it refers to must outlive it. Thread-safe.
struct Front {
  static constexpr int64_t kMostUnaryBytes = 1024 * kMiB;

  Coordinator& coordinator;
  Gate& gate;
  const double stall_seconds;           // For which a stream's client may move next to nothing.
  const int max_calls;                  // Open at once. Each has a thread.
  const std::string successor_address;  // As in ContextInfo.
  std::atomic<int> calls = 0;
  std::atomic<int64_t> held_bytes = 0;
  std::atomic<bool> draining = false;
  std::string local_socket;  // As in LocalCalls. Set it before the port.
  std::atomic<int> local_port = 0;

  void Describe(v1::GetStatusResponse& status) const {
    if (local_port == 0) return;
    status.mutable_local_calls()->set_socket(local_socket);
    status.mutable_local_calls()->set_port(local_port);
  }

  // Counts a call in, with the bytes that the coordinator holds for it, and passes on what the gate
  // made of it. Follow it with Exit, even if it fails.
  absl::StatusOr<std::string> Enter(absl::StatusOr<std::string> caller, int64_t bytes) {
    const int open = ++calls;
    const int64_t held = held_bytes += bytes;
    RETURN_IF_ERROR(caller.status());
    if (open > max_calls)
      return absl::ResourceExhaustedError(
          absl::StrCat("the server has its limit of ", max_calls, " open calls"));
    if (bytes > 0 && held > kMostUnaryBytes) {
      return absl::ResourceExhaustedError(absl::StrCat("the server has its limit of ",
                                                       FormatBytes(kMostUnaryBytes),
                                                       " in unary calls; use the streaming call"));
    }
    return caller;
  }

  void Exit(int64_t bytes) {
    --calls;
    held_bytes -= bytes;
  }

  // Lets a stream in, and calls serve(credential) on a thread of its own. If it cannot, it calls
  // that at once with the reason, which must then not block. `serve` must call Exit.
  template <typename Serve>
  void Spawn(const grpc::ServerContextBase& context, const Serve& serve) {
    const absl::StatusOr<std::string> caller = Enter(gate.Identify(context), 0);
    if (!caller.ok()) return serve(caller);
    try {
      std::thread(serve, caller).detach();
    } catch (const std::system_error& error) {
      serve(absl::ResourceExhaustedError(
          absl::StrCat("the server cannot start a thread: ", error.what())));
    }
  }
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_FRONT_H_

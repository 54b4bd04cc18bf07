// Short messages among ranks that have no coordinator, and the news that one of them has died.
// Neither UCX nor NCCL reliably reports a dead peer, and a frozen one never. All messages pass
// through rank 0.

#ifndef RINGFOLD_ENGINE_TRANSPORT_CONTROL_CHANNEL_H_
#define RINGFOLD_ENGINE_TRANSPORT_CONTROL_CHANNEL_H_

#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"

namespace ringfold {

class ControlChannel {
 public:
  struct Options {
    int rank = 0, world = 1;
    // Called once, from any thread, when the group fails. It must not call the channel.
    std::function<void()> on_failure = [] {};
    // A rank from which nothing has come for 16 of these counts as dead.
    absl::Duration heartbeat = absl::Milliseconds(500);
  };

  // Takes over connected stream sockets: rank 0 has one to each other rank, in order, and those
  // have one to rank 0.
  ControlChannel(std::span<const int> sockets, Options options);
  // Leaves the group. The others' later gathers fail, but their `on_failure` is not called, so work
  // that they have under way can end.
  ~ControlChannel();

  // Gives every rank's bytes, in order. While it waits it calls `poll` ten times a second, and an
  // error from that fails the group. One thread at a time may call it.
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view own,
                                                     absl::FunctionRef<absl::Status()> poll);
  // Fails the group, on every rank and for good.
  void Fail(std::string_view reason);
  // UNAVAILABLE, with the first reason, once the group has failed or a rank has left.
  absl::Status status() const;

 private:
  enum class Kind : uint8_t { kPart, kHeartbeat, kGoodbye, kDeparture, kFailure };

  struct Link {
    int socket = -1;  // Negative once it is closed.
    int peer = 0;
    int silent_beats = 0;
    std::string unsent, unparsed;
    std::deque<std::string> parts;
  };

  void Send(Link& link, Kind kind, std::string_view bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Receive(Link& link) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // `kind` is kDeparture or kFailure. Passes the news on.
  void End(Kind kind, std::string_view reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Lose(Link& link, std::string_view how) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Watch();

  const Options options_;
  const int wake_;
  mutable absl::Mutex mutex_;
  std::vector<Link> links_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  bool has_failed_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_TRANSPORT_CONTROL_CHANNEL_H_

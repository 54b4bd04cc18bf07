#ifndef RINGFOLD_SERVER_RPC_LOCAL_LISTENER_H_
#define RINGFOLD_SERVER_RPC_LOCAL_LISTENER_H_

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/container/flat_hash_set.h"
#include "absl/time/time.h"
#include "server/rpc/frame_socket.h"

namespace ringfold {

// What a connection's first message says.
struct Opening {
  std::string method, authorization;
};

// Connects to a LocalListener, and sends that message.
absl::StatusOr<std::shared_ptr<FrameSocket>> OpenLocalCall(const std::string& name,
                                                           const Opening& opening);

// Takes calls on a Unix socket of a random name, each on a thread of its own.
class LocalListener {
 public:
  // It must call the socket's End, and return soon after the socket is cancelled.
  using Serve = std::function<void(const Opening&, const std::shared_ptr<FrameSocket>&)>;

  static absl::StatusOr<std::unique_ptr<LocalListener>> Open(Serve serve);
  ~LocalListener() { Stop(absl::InfinitePast()); }

  const std::string& name() const { return name_; }
  // Takes no more calls, cancels those that are left at `deadline`, and waits for their threads.
  void Stop(absl::Time deadline);

 private:
  LocalListener() = default;

  void Accept();
  void Answer(const std::shared_ptr<FrameSocket>& socket);

  std::string name_;
  Serve serve_;
  Descriptor socket_, stopping_;
  absl::Mutex mutex_;
  absl::flat_hash_set<std::shared_ptr<FrameSocket>> calls_ ABSL_GUARDED_BY(mutex_);
  std::thread acceptor_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_LOCAL_LISTENER_H_

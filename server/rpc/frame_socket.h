// The framing that LocalCalls describes, in attention.proto. A message on it wakes one thread,
// where gRPC's wakes about ten, and that is most of what a short call costs.

#ifndef RINGFOLD_SERVER_RPC_FRAME_SOCKET_H_
#define RINGFOLD_SERVER_RPC_FRAME_SOCKET_H_

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/cord.h"
#include "engine/base/status.h"
#include "proto/local.h"
#include "server/rpc/message_stream.h"

namespace ringfold {

// Either end of a connection. Its threads are as a MessageStream's.
class FrameSocket {
 public:
  static constexpr int64_t kUnlimited = std::numeric_limits<int32_t>::max();

  explicit FrameSocket(Descriptor socket);
  ~FrameSocket();

  // Nothing at the end of the input. After any failure the input has ended.
  absl::StatusOr<std::optional<absl::Cord>> Read(int64_t most_bytes, KeepWaiting keep_waiting);
  // The status with which the peer ended the input, or UNAVAILABLE if it gave none.
  const absl::Status& end() const { return end_; }

  bool Write(absl::Cord message, Priority priority = Priority::kNormal);
  bool is_writing();
  absl::Status AwaitWrites(KeepWaiting keep_waiting);

  absl::Status Check() const;
  void Cancel() const;
  // Waits a few seconds at most for the peer to make room.
  void End(const absl::Status& status);

 private:
  // False if the input ends first.
  absl::StatusOr<bool> Fill(std::span<std::byte> to, KeepWaiting keep_waiting) const;
  bool Post(int32_t code, absl::Cord body, Priority priority);
  void SendWhatFits() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendBacklog();

  const Descriptor socket_;
  bool is_readable_ = true;
  absl::Status end_ = absl::UnavailableError("the connection was closed");

  absl::Mutex mutex_;
  Outbox<absl::Cord> outgoing_ ABSL_GUARDED_BY(mutex_);
  bool is_writable_ ABSL_GUARDED_BY(mutex_) = true;
  std::thread sender_;  // From the first time that the socket is full.
};

template <typename In, typename Out>
class SocketStream final : public MessageStream<In, Out> {
 public:
  SocketStream(std::shared_ptr<FrameSocket> socket, int64_t most_bytes)
      : socket_(std::move(socket)), most_bytes_(most_bytes) {}

  absl::StatusOr<bool> AwaitInput(KeepWaiting keep_waiting) override {
    if (incoming_) return true;
    ASSIGN_OR_RETURN(const auto bytes, socket_->Read(most_bytes_, keep_waiting));
    if (!bytes) return false;
    In message;
    if (!message.ParseFromString(*bytes)) return Invalid("a message cannot be parsed");
    incoming_ = std::move(message);
    return true;
  }
  In Take() override { return std::exchange(incoming_, std::nullopt).value_or(In()); }

  bool Write(Out message, Priority priority) override {
    return socket_->Write(message.SerializeAsCord(), priority);
  }
  bool is_writing() override { return socket_->is_writing(); }
  absl::Status AwaitWrites(KeepWaiting keep_waiting) override {
    return socket_->AwaitWrites(keep_waiting);
  }

  absl::Status Check() const override { return socket_->Check(); }
  void Cancel() override { socket_->Cancel(); }
  void End(const absl::Status& status) override { socket_->End(status); }

 private:
  const std::shared_ptr<FrameSocket> socket_;
  const int64_t most_bytes_;
  std::optional<In> incoming_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_FRAME_SOCKET_H_

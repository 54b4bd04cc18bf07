#ifndef RINGFOLD_SERVER_RPC_BIDI_STREAM_H_
#define RINGFOLD_SERVER_RPC_BIDI_STREAM_H_

#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/server_callback.h"
#include "proto/rpc.h"
#include "server/rpc/message_stream.h"

namespace ringfold {

// Says why a call was cut off. gRPC tells only that it was.
inline absl::Status CheckContext(const grpc::ServerContextBase& context) {
  // The client's timer fires a little before ours, which started later.
  const auto soon = std::chrono::system_clock::now() + std::chrono::milliseconds(100);
  if (!context.IsCancelled()) return absl::OkStatus();
  return context.deadline() <= soon ? absl::DeadlineExceededError("the call's deadline passed")
                                    : absl::CancelledError("the client cancelled the call");
}

// The server's end of a gRPC stream. One read stays in flight.
template <typename Request, typename Response>
class BidiStream final : public grpc::ServerBidiReactor<Request, Response>,
                         public MessageStream<Request, Response> {
 public:
  // The stream shares itself with gRPC. Whoever gets it must call End.
  static std::shared_ptr<BidiStream> Begin(grpc::CallbackServerContext& context) {
    std::shared_ptr<BidiStream> stream(new BidiStream(context));
    stream->self_ = stream;
    stream->StartRead(&stream->incoming_);
    return stream;
  }

  absl::StatusOr<bool> AwaitInput(KeepWaiting keep_waiting) override {
    const absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(Await(mutex_, [this] { return !is_reading_; }, keep_waiting));
    return is_readable_;
  }

  Request Take() override {
    absl::ReleasableMutexLock lock(mutex_);
    Request request = std::exchange(incoming_, {});
    is_reading_ = true;
    lock.Release();  // A reaction may run within StartRead or StartWrite.
    this->StartRead(&incoming_);
    return request;
  }

  bool Write(Response response, Priority priority) override {
    absl::ReleasableMutexLock lock(mutex_);
    if (!is_writable_) return false;
    const bool was_idle = outgoing_.empty();
    const Response& queued = outgoing_.Add(std::move(response), priority);
    lock.Release();
    if (was_idle) this->StartWrite(&queued);
    return true;
  }

  bool is_writing() override {
    const absl::MutexLock lock(mutex_);
    return !outgoing_.empty();
  }

  absl::Status AwaitWrites(KeepWaiting keep_waiting) override {
    const absl::MutexLock lock(mutex_);
    return Await(mutex_, [this] { return outgoing_.empty(); }, keep_waiting);
  }

  absl::Status Check() const override { return CheckContext(*context_); }

  void Cancel() override {
    const absl::MutexLock lock(cancelling_);
    if (context_ != nullptr) context_->TryCancel();
  }

  void End(const absl::Status& status) override {
    {
      const absl::MutexLock lock(cancelling_);
      context_ = nullptr;
    }
    absl::ReleasableMutexLock lock(mutex_);
    is_writable_ = false;
    end_ = ToGrpc(status);
    if (!outgoing_.empty()) return;
    lock.Release();
    this->Finish(*end_);
  }

 private:
  explicit BidiStream(grpc::CallbackServerContext& context) : context_(&context) {}

  void OnReadDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    is_reading_ = false;
    is_readable_ = ok;
  }

  void OnWriteDone(bool ok) override {
    absl::ReleasableMutexLock lock(mutex_);
    outgoing_.Pop();
    is_writable_ &= ok;
    if (!is_writable_) outgoing_.Clear();
    const Response* next = outgoing_.empty() ? nullptr : &outgoing_.front();
    const bool ends = end_.has_value();
    lock.Release();
    if (next != nullptr) this->StartWrite(next);
    if (ends) this->Finish(*end_);
  }

  void OnDone() override { self_.reset(); }

  std::shared_ptr<BidiStream> self_;
  absl::Mutex cancelling_;
  grpc::CallbackServerContext* context_;  // Null after End.
  absl::Mutex mutex_;
  Request incoming_;           // gRPC's while is_reading_.
  Outbox<Response> outgoing_;  // The first is gRPC's.
  bool is_reading_ = true, is_readable_ = true, is_writable_ = true;
  std::optional<grpc::Status> end_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_BIDI_STREAM_H_

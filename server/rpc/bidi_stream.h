#ifndef RINGFOLD_SERVER_RPC_BIDI_STREAM_H_
#define RINGFOLD_SERVER_RPC_BIDI_STREAM_H_

#include <algorithm>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "engine/base/status.h"
#include "grpcpp/support/server_callback.h"
#include "proto/rpc.h"
#include "server/common/await.h"

namespace ringfold {

// The server's end of a stream, for a client's call or a worker's membership. Unlike with gRPC's
// blocking API, a thread that waits on it can give up, and still tell the peer why. One read stays
// in flight, and writes never block. One thread reads, and any may write.
template <typename Request, typename Response>
class BidiStream final : public grpc::ServerBidiReactor<Request, Response> {
 public:
  // The stream shares itself with gRPC. Whoever gets it must call End.
  static std::shared_ptr<BidiStream> Begin() {
    std::shared_ptr<BidiStream> stream(new BidiStream);
    stream->self_ = stream;
    stream->StartRead(&stream->incoming_);
    return stream;
  }

  // Waits for the next message, and leaves it there. False if the input has ended.
  absl::StatusOr<bool> AwaitInput(KeepWaiting keep_waiting) {
    const absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(Await(mutex_, [this] { return !is_reading_; }, keep_waiting));
    return is_readable_;
  }

  // Call it once AwaitInput has given true.
  Request Take() {
    absl::ReleasableMutexLock lock(mutex_);
    Request request = std::exchange(incoming_, {});
    is_reading_ = true;
    lock.Release();  // A reaction may run within StartRead or StartWrite.
    this->StartRead(&incoming_);
    return request;
  }

  // Queues it before the first of the unsent messages that it `overtakes`. False if the peer has
  // gone.
  bool Write(Response response, bool (*overtakes)(const Response&) = nullptr) {
    absl::ReleasableMutexLock lock(mutex_);
    if (!is_writable_) return false;
    const auto before = overtakes == nullptr || outgoing_.empty()
                            ? outgoing_.end()
                            : std::find_if(++outgoing_.begin(), outgoing_.end(), overtakes);
    const Response& queued = *outgoing_.insert(before, std::move(response));
    if (outgoing_.size() > 1) return true;
    lock.Release();
    this->StartWrite(&queued);
    return true;
  }

  bool is_writing() {
    const absl::MutexLock lock(mutex_);
    return !outgoing_.empty();
  }

  absl::Status AwaitWrites(KeepWaiting keep_waiting) {
    const absl::MutexLock lock(mutex_);
    return Await(mutex_, [this] { return outgoing_.empty(); }, keep_waiting);
  }

  // The status follows the write under way, and later ones are dropped.
  void End(const absl::Status& status) {
    absl::ReleasableMutexLock lock(mutex_);
    is_writable_ = false;
    end_ = ToGrpc(status);
    if (!outgoing_.empty()) return;
    lock.Release();
    this->Finish(*end_);
  }

 private:
  BidiStream() = default;

  void OnReadDone(bool ok) override {
    const absl::MutexLock lock(mutex_);
    is_reading_ = false;
    is_readable_ = ok;
  }

  void OnWriteDone(bool ok) override {
    absl::ReleasableMutexLock lock(mutex_);
    outgoing_.pop_front();
    is_writable_ &= ok;
    if (!is_writable_) outgoing_.clear();
    const Response* next = outgoing_.empty() ? nullptr : &outgoing_.front();
    const bool ends = end_.has_value();
    lock.Release();
    if (next != nullptr) this->StartWrite(next);
    if (ends) this->Finish(*end_);
  }

  void OnDone() override { self_.reset(); }

  std::shared_ptr<BidiStream> self_;
  absl::Mutex mutex_;
  Request incoming_;              // gRPC's while is_reading_.
  std::list<Response> outgoing_;  // The first is gRPC's.
  bool is_reading_ = true, is_readable_ = true, is_writable_ = true;
  std::optional<grpc::Status> end_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_BIDI_STREAM_H_

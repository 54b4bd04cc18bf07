#ifndef RINGFOLD_SERVER_RPC_STREAM_CALL_H_
#define RINGFOLD_SERVER_RPC_STREAM_CALL_H_

#include <algorithm>
#include <deque>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "proto/chunk_order.h"
#include "server/rpc/message_stream.h"
#include "server/transfer/call.h"

namespace ringfold {

// The requests on a client's stream, as a Call. It bounds how long the client may stall.
template <typename Request, typename Response>
class StreamCall final : public Call {
 public:
  using Header = std::remove_cvref_t<decltype(std::declval<Request>().header())>;

  // Whoever makes it must call End.
  StreamCall(MessageStream<Request, Response>& stream, double stall_seconds)
      : stream_(stream), stall_seconds_(stall_seconds) {}

  // Between requests: waits for another message, without counting that as a stall. False if none
  // comes.
  absl::StatusOr<bool> AwaitMore(absl::FunctionRef<bool()> keep_waiting) {
    waited_seconds_ = moved_bytes_ = 0;
    const auto check = [&] { return keep_waiting() ? Check() : absl::CancelledError(); };
    absl::StatusOr<bool> has_more = stream_.AwaitInput(check);
    if (absl::IsCancelled(has_more.status())) return false;
    return has_more;
  }

  // From the next message.
  absl::StatusOr<Header> ReadHeader() {
    ASSIGN_OR_RETURN(std::optional<Request> request, Next([this] { return Check(); }));
    if (!request || !request->has_header()) return Invalid("the stream must begin with a header");
    Unpack(*request);
    return std::move(*request->mutable_header());
  }

  // Sends the last message of a request that has succeeded.
  absl::Status Conclude(absl::FunctionRef<void(Response&)> fill) {
    const auto check = [this] { return Check(); };
    RETURN_IF_ERROR(Add(fill, check));
    return Flush(check);
  }

  void End(const absl::Status& status) {
    // The status would wait for ever behind a message that the client does not take.
    if (!status.ok() && (reader_stalled_ || !AwaitWrites([this] { return Check(); }).ok()))
      stream_.Cancel();
    stream_.End(status);
  }

  absl::Status Check() const override { return stream_.Check(); }

  absl::StatusOr<std::optional<v1::Chunk>> Read(KeepWaiting keep_waiting) override {
    while (chunks_.empty()) {
      if (std::exchange(is_done_, false)) return std::nullopt;
      ASSIGN_OR_RETURN(std::optional<Request> request, Next(keep_waiting));
      has_ended_ = !request;
      if (!request) return std::nullopt;
      if (request->has_header() || !Unpack(*request))
        return Invalid("every message after the header must be a chunk");
    }
    v1::Chunk chunk = std::move(chunks_.front());
    chunks_.pop_front();
    NoteMoved(SizeOf(chunk));
    return chunk;
  }

  absl::Status Expect(const v1::ResultHeader& header) override {
    header_ = header;
    return absl::OkStatus();
  }

  void Report(double fraction) override {
    Response response;
    response.mutable_progress()->set_fraction(fraction);
    if (!stream_.is_writing()) stream_.Write(std::move(response), Priority::kNormal);
  }

  absl::Status Write(v1::Chunk chunk, KeepWaiting keep_waiting) override {
    const int64_t size = SizeOf(chunk);
    const bool may_wait = kCombines && chunk.slot_bytes() == 0;
    NoteMoved(size);
    RETURN_IF_ERROR(Add(
        [&](Response& response) {
          if constexpr (kCombines) {
            *response.add_chunks() = std::move(chunk);
          } else {
            *response.mutable_chunk() = std::move(chunk);
          }
        },
        keep_waiting));
    return may_wait && (held_bytes_ += size) < kMostHeldBytes ? absl::OkStatus()
                                                              : Flush(keep_waiting);
  }

  absl::Status Place(const v1::Placement& placement, KeepWaiting keep_waiting) override {
    Response response;
    if constexpr (requires { response.placement(); }) *response.mutable_placement() = placement;
    return Send(std::move(response), keep_waiting);
  }

  bool has_ended() const override { return has_ended_; }

  absl::Status FreeSlot(KeepWaiting keep_waiting) override {
    Response response;
    if constexpr (requires { response.freed(); }) response.mutable_freed();
    return Send(std::move(response), keep_waiting);
  }

  absl::Status Flush(KeepWaiting keep_waiting) override {
    if (header_) *held_.emplace().mutable_header() = *std::exchange(header_, std::nullopt);
    held_bytes_ = 0;
    return held_ ? Send(*std::exchange(held_, std::nullopt), keep_waiting) : absl::OkStatus();
  }

  // A trickle must not hold a reservation for ever, so only so many bytes wind the clock back.
  void NoteMoved(int64_t bytes) override {
    moved_bytes_ += bytes;
    if (moved_bytes_ < kLeastProgress) return;
    waited_seconds_ = moved_bytes_ = 0;
    wound_back_ = Now();
  }

 private:
  static constexpr int64_t kLeastProgress = 64 << 10, kMostHeldBytes = 256 << 10;
  // Whether a message can hold several parts.
  static constexpr bool kCombines = requires(Response response) { response.chunks(); };

  // Returns whether the message had any chunk, or a `done`.
  bool Unpack(Request& request) {
    if constexpr (kCombines) {
      for (v1::Chunk& chunk : *request.mutable_chunks()) chunks_.push_back(std::move(chunk));
      is_done_ = request.done();
    } else {
      if (request.has_chunk()) chunks_.push_back(std::move(*request.mutable_chunk()));
      if constexpr (requires { request.has_done(); }) is_done_ = request.has_done();
    }
    return is_done_ || !chunks_.empty();
  }

  // Puts a part of the results in the next message, after the header.
  absl::Status Add(absl::FunctionRef<void(Response&)> fill, KeepWaiting keep_waiting) {
    if (!kCombines) RETURN_IF_ERROR(Flush(keep_waiting));
    if (!held_) held_.emplace();
    if (header_) *held_->mutable_header() = *std::exchange(header_, std::nullopt);
    fill(*held_);
    return absl::OkStatus();
  }

  // Calls wait(keep_waiting), and counts its time against the client.
  template <typename Wait>
  auto AwaitClient(std::string_view doing, KeepWaiting keep_waiting, const Wait& wait) {
    const double start = Now();
    const absl::Cleanup count = [&] { waited_seconds_ += Now() - std::max(start, wound_back_); };
    return wait([&]() -> absl::Status {
      RETURN_IF_ERROR(keep_waiting());
      if (waited_seconds_ + Now() - std::max(start, wound_back_) < stall_seconds_)
        return absl::OkStatus();
      return absl::DeadlineExceededError(absl::StrCat("the client stalled: it ", doing, " under ",
                                                      FormatBytes(kLeastProgress), " in ",
                                                      stall_seconds_, " s"));
    });
  }

  absl::Status AwaitWrites(KeepWaiting keep_waiting) {
    absl::Status status =
        AwaitClient("read", keep_waiting, [&](KeepWaiting k) { return stream_.AwaitWrites(k); });
    reader_stalled_ = absl::IsDeadlineExceeded(status);
    return status;
  }

  absl::StatusOr<std::optional<Request>> Next(KeepWaiting keep_waiting) {
    const auto await = [&](KeepWaiting k) { return stream_.AwaitInput(k); };
    ASSIGN_OR_RETURN(const bool has_more, AwaitClient("sent", keep_waiting, await));
    if (has_more) return stream_.Take();
    RETURN_IF_ERROR(Check());
    return std::nullopt;
  }

  absl::Status Send(Response response, KeepWaiting keep_waiting) {
    RETURN_IF_ERROR(AwaitWrites(keep_waiting));
    return stream_.Write(std::move(response), Priority::kNormal)
               ? absl::OkStatus()
               : absl::CancelledError("the client went away");
  }

  MessageStream<Request, Response>& stream_;
  const double stall_seconds_;
  std::deque<v1::Chunk> chunks_;            // That have come and are not yet read,
  bool is_done_ = false;                    // and whether a `done` came after them.
  std::optional<v1::ResultHeader> header_;  // Until it is sent.
  std::optional<Response> held_;            // The next message, while more may join it.
  int64_t held_bytes_ = 0;
  bool has_ended_ = false, reader_stalled_ = false;
  double waited_seconds_ = 0;  // For the client, while it moved these bytes.
  int64_t moved_bytes_ = 0;
  double wound_back_ = 0;  // When those two were last set to 0.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_STREAM_CALL_H_

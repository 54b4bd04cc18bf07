#include "server/rpc/frame_socket.h"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <bit>
#include <system_error>

#include "engine/base/util.h"
#include "proto/cords.h"

namespace ringfold {
namespace {

constexpr int32_t kMessage = -1;
constexpr double kCheckSeconds = 0.1, kEndSeconds = 10;

static_assert(std::endian::native == std::endian::little);
struct Header {
  uint32_t size = 0;
  int32_t code = 0;
};

}  // namespace

FrameSocket::FrameSocket(Descriptor socket) : socket_(std::move(socket)) {
  const int wanted = 2 * kMiB;  // The kernel gives what its limit allows.
  setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &wanted, sizeof(wanted));
}

FrameSocket::~FrameSocket() {
  Cancel();
  {
    const absl::MutexLock lock(mutex_);
    is_writable_ = false;
  }
  if (sender_.joinable()) sender_.join();
}

// It waits in poll, since a thread that waits in recv is also woken whenever the peer reads.
absl::StatusOr<bool> FrameSocket::Fill(std::span<std::byte> to, KeepWaiting keep_waiting) const {
  for (double check = Now() + kCheckSeconds; !to.empty();) {
    const ssize_t size = recv(socket_.get(), to.data(), to.size(), MSG_DONTWAIT);
    if (size == 0 || (size < 0 && errno != EAGAIN)) return false;
    if (size > 0) {
      to = to.subspan(size);
      continue;
    }
    if (Now() >= check) {
      RETURN_IF_ERROR(keep_waiting());
      check = Now() + kCheckSeconds;
    }
    pollfd input{socket_.get(), POLLIN};
    poll(&input, 1, static_cast<int>(1000 * kCheckSeconds));
  }
  return true;
}

absl::StatusOr<std::optional<absl::Cord>> FrameSocket::Read(int64_t most_bytes,
                                                            KeepWaiting keep_waiting) {
  if (!std::exchange(is_readable_, false)) return std::nullopt;
  Header header;
  absl::StatusOr<bool> is_whole = Fill(std::as_writable_bytes(std::span(&header, 1)), keep_waiting);
  absl::Cord body;
  if (is_whole.value_or(false)) {
    if (header.size > most_bytes) {
      return absl::ResourceExhaustedError(
          absl::StrCat("a message has ", header.size, " bytes; expected up to ", most_bytes));
    }
    body =
        MakeCord(header.size, [&](std::span<std::byte> to) { is_whole = Fill(to, keep_waiting); });
  }
  RETURN_IF_ERROR(is_whole.status());
  if (!*is_whole) return std::nullopt;
  is_readable_ = header.code == kMessage;
  if (is_readable_) return body;
  end_ = absl::Status(static_cast<absl::StatusCode>(header.code), std::string(body));
  return std::nullopt;
}

bool FrameSocket::Write(absl::Cord message, Priority priority) {
  return Post(kMessage, std::move(message), priority);
}

bool FrameSocket::Post(int32_t code, absl::Cord body, Priority priority) {
  const Header header{static_cast<uint32_t>(body.size()), code};
  body.Prepend(std::string_view(reinterpret_cast<const char*>(&header), sizeof(header)));
  const absl::MutexLock lock(mutex_);
  if (!is_writable_) return false;
  const bool was_idle = outgoing_.empty();
  outgoing_.Add(std::move(body), priority);
  if (was_idle) SendWhatFits();
  try {
    if (!outgoing_.empty() && !sender_.joinable())
      sender_ = std::thread(&FrameSocket::SendBacklog, this);
  } catch (const std::system_error&) {
    Cancel();
    SendWhatFits();  // It fails.
  }
  return is_writable_;
}

void FrameSocket::SendWhatFits() {
  std::array<iovec, 64> parts = {};
  msghdr message{.msg_iov = parts.data()};
  for (const std::string_view flat : outgoing_.front().Chunks()) {
    parts.at(message.msg_iovlen++) = {const_cast<char*>(flat.data()), flat.size()};
    if (message.msg_iovlen == parts.size()) break;
  }
  const ssize_t size = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (size >= 0) {
    outgoing_.front().RemovePrefix(size);
    if (outgoing_.front().empty()) outgoing_.Pop();
  } else if (errno != EAGAIN) {
    is_writable_ = false;
    outgoing_.Clear();
  }
}

void FrameSocket::SendBacklog() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const auto has_event = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return !is_writable_ || !outgoing_.empty();
  };
  while (true) {
    pollfd room{socket_.get(), POLLOUT};
    poll(&room, 1, -1);
    const absl::MutexLock lock(mutex_, absl::Condition(&has_event));
    if (!is_writable_) return;
    SendWhatFits();
  }
}

bool FrameSocket::is_writing() {
  const absl::MutexLock lock(mutex_);
  return !outgoing_.empty();
}

absl::Status FrameSocket::AwaitWrites(KeepWaiting keep_waiting) {
  const absl::MutexLock lock(mutex_);
  return Await(
      mutex_, [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return outgoing_.empty(); }, keep_waiting);
}

absl::Status FrameSocket::Check() const {
  pollfd hang_up{socket_.get(), 0};
  return poll(&hang_up, 1, 0) > 0 ? absl::CancelledError("the client cancelled the call")
                                  : absl::OkStatus();
}

void FrameSocket::Cancel() const { shutdown(socket_.get(), SHUT_RDWR); }

void FrameSocket::End(const absl::Status& status) {
  Post(status.raw_code(), absl::Cord(status.message()), Priority::kNormal);
  const double deadline = Now() + kEndSeconds;
  AwaitWrites([&] {
    return Now() < deadline ? absl::OkStatus() : absl::DeadlineExceededError("");
  }).IgnoreError();
  Cancel();
}

}  // namespace ringfold

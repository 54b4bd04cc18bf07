#include "server/rpc/local_listener.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <utility>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "engine/base/util.h"
#include "server/common/secrets.h"

namespace ringfold {
namespace {

constexpr int64_t kLongestOpening = 8 << 10;
constexpr double kOpeningSeconds = 5;

}  // namespace

absl::StatusOr<std::shared_ptr<FrameSocket>> OpenLocalCall(const std::string& name,
                                                           const Opening& opening) {
  Descriptor connection = ConnectLocally(name, SOCK_STREAM);
  if (!connection)
    return absl::UnavailableError(absl::ErrnoToStatus(errno, "cannot connect").message());
  auto socket = std::make_shared<FrameSocket>(std::move(connection));
  socket->Write(absl::Cord(absl::StrCat(opening.method, "\n", opening.authorization)));
  return socket;
}

absl::StatusOr<std::unique_ptr<LocalListener>> LocalListener::Open(Serve serve) {
  std::unique_ptr<LocalListener> listener(new LocalListener);
  listener->name_ = "ringfold-" + RandomHex(16);
  listener->serve_ = std::move(serve);
  listener->stopping_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (listener->stopping_) listener->socket_ = ListenLocally(listener->name_, SOCK_STREAM);
  if (!listener->socket_) return absl::ErrnoToStatus(errno, "cannot listen on a Unix socket");
  listener->acceptor_ = std::thread(&LocalListener::Accept, listener.get());
  return listener;
}

void LocalListener::Stop(absl::Time deadline) {
  if (!acceptor_.joinable()) return;
  eventfd_write(stopping_.get(), 1);
  acceptor_.join();
  socket_ = Descriptor();
  const auto is_idle = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return calls_.empty(); };
  const absl::MutexLock lock(mutex_);
  mutex_.AwaitWithDeadline(absl::Condition(&is_idle), deadline);
  for (const std::shared_ptr<FrameSocket>& call : calls_) call->Cancel();
  mutex_.Await(absl::Condition(&is_idle));
}

void LocalListener::Accept() {
  // Any process on the host can connect. It must leave most descriptors to others.
  const auto most_calls = static_cast<size_t>(std::min(sysconf(_SC_OPEN_MAX) / 4, 4096L));
  while (true) {
    std::array<pollfd, 2> events = {{{stopping_.get(), POLLIN}, {socket_.get(), POLLIN}}};
    poll(events.data(), events.size(), -1);
    if (events[0].revents != 0) return;
    Descriptor connection(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!connection) {
      absl::SleepFor(absl::Milliseconds(10));  // It may be out of descriptors.
      continue;
    }
    const auto socket = std::make_shared<FrameSocket>(std::move(connection));
    const absl::MutexLock lock(mutex_);
    if (calls_.size() >= most_calls) {
      socket->End(absl::ResourceExhaustedError(
          absl::StrCat("the server has its limit of ", most_calls, " local connections")));
      continue;
    }
    try {
      std::thread(&LocalListener::Answer, this, socket).detach();
      calls_.insert(socket);
    } catch (const std::system_error&) {
      socket->End(absl::ResourceExhaustedError("the server cannot start a thread"));
    }
  }
}

void LocalListener::Answer(const std::shared_ptr<FrameSocket>& socket) {
  const double deadline = Now() + kOpeningSeconds;
  const auto first = socket->Read(kLongestOpening, [&] {
    return Now() < deadline ? absl::OkStatus() : absl::DeadlineExceededError("no method was named");
  });
  if (first.ok() && first->has_value()) {
    std::pair<std::string, std::string> lines =
        absl::StrSplit(std::string(first->value_or(absl::Cord())), absl::MaxSplits('\n', 1));
    serve_({std::move(lines.first), std::move(lines.second)}, socket);
  } else {
    socket->End(first.status());
  }
  const absl::MutexLock lock(mutex_);
  calls_.erase(socket);
}

}  // namespace ringfold

#include "engine/transport/control_channel.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

constexpr int kMostSilentBeats = 16;
constexpr size_t kHeaderBytes = 1 + sizeof(uint64_t);  // A frame's kind and length.

// A socket that fails is noticed when it is read.
void Flush(int socket, std::string& unsent) {
  const ssize_t sent = send(socket, unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent > 0) unsent.erase(0, sent);
}

}  // namespace

ControlChannel::ControlChannel(std::span<const int> sockets, Options options)
    : options_(std::move(options)), wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  for (const int socket : sockets)
    links_.push_back({socket, options_.rank == 0 ? static_cast<int>(links_.size()) + 1 : 0});
  thread_ = std::thread(&ControlChannel::Watch, this);
}

ControlChannel::~ControlChannel() {
  {
    const absl::MutexLock lock(mutex_);
    has_failed_ = true;  // So that nothing is reported any more.
    for (Link& link : links_) Send(link, Kind::kGoodbye, "");
  }
  thread_.join();  // Each peer answers by closing its socket.
  close(wake_);
}

absl::StatusOr<std::vector<std::string>> ControlChannel::AllGather(
    std::string_view own, absl::FunctionRef<absl::Status()> poll) {
  const bool is_hub = options_.rank == 0;
  const absl::MutexLock lock(mutex_);
  if (!status_.ok()) return status_;
  if (!is_hub) Send(links_[0], Kind::kPart, own);

  const auto is_complete = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return std::ranges::all_of(links_, [&](const Link& link) {
      return std::ssize(link.parts) >= (is_hub ? 1 : options_.world);
    });
  };
  const auto is_over = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return is_complete() || !status_.ok();
  };
  while (!mutex_.AwaitWithTimeout(absl::Condition(&is_over), absl::Milliseconds(100))) {
    mutex_.unlock();
    absl::Status status = poll();
    mutex_.lock();
    if (status.ok()) continue;
    End(Kind::kFailure, absl::StrCat("rank ", options_.rank, " gave up: ", status.message()));
    return status;
  }
  if (!is_complete()) return status_;

  std::vector<std::string> parts;
  if (is_hub) parts.emplace_back(own);
  while (std::ssize(parts) < options_.world) {
    std::deque<std::string>& from = links_[is_hub ? parts.size() - 1 : 0].parts;
    parts.push_back(std::move(from.front()));
    from.pop_front();
  }
  for (size_t i = 0; is_hub && i < links_.size(); ++i) {
    for (const std::string& part : parts) Send(links_[i], Kind::kPart, part);
  }
  return parts;
}

void ControlChannel::Fail(std::string_view reason) {
  const absl::MutexLock lock(mutex_);
  End(Kind::kFailure, reason);
}

absl::Status ControlChannel::status() const {
  const absl::MutexLock lock(mutex_);
  return status_;
}

void ControlChannel::Send(Link& link, Kind kind, std::string_view bytes) {
  if (link.socket < 0) return;
  std::array<char, kHeaderBytes> header = {static_cast<char>(kind)};
  const uint64_t length = bytes.size();
  std::memcpy(&header[1], &length, sizeof(length));
  link.unsent.append(header.data(), header.size()).append(bytes);
  Flush(link.socket, link.unsent);
  if (!link.unsent.empty()) eventfd_write(wake_, 1);
}

void ControlChannel::Receive(Link& link) {
  std::array<char, 1 << 16> buffer;
  const ssize_t received = recv(link.socket, buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (received < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (received <= 0) return Lose(link, "has died, or its connection has broken");
  link.silent_beats = 0;
  link.unparsed.append(buffer.data(), received);

  std::string_view rest = link.unparsed;
  while (rest.size() >= kHeaderBytes && link.socket >= 0) {
    uint64_t length = 0;
    std::memcpy(&length, &rest[1], sizeof(length));
    if (rest.size() - kHeaderBytes < length) break;
    const auto kind = static_cast<Kind>(rest[0]);
    const std::string_view bytes = rest.substr(kHeaderBytes, length);
    rest.remove_prefix(kHeaderBytes + length);
    if (kind == Kind::kPart) {
      link.parts.emplace_back(bytes);
    } else if (kind == Kind::kGoodbye) {
      close(std::exchange(link.socket, -1));
      End(Kind::kDeparture, absl::StrCat("rank ", link.peer, " has closed its engine"));
    } else if (kind != Kind::kHeartbeat) {
      End(kind, bytes);
    }
  }
  link.unparsed.erase(0, link.unparsed.size() - rest.size());
}

void ControlChannel::End(Kind kind, std::string_view reason) {
  if (has_failed_ || (kind == Kind::kDeparture && !status_.ok())) return;
  status_.Update(absl::UnavailableError(reason));
  for (Link& link : links_) Send(link, kind, reason);
  if (kind != Kind::kFailure) return;
  has_failed_ = true;
  options_.on_failure();
}

void ControlChannel::Lose(Link& link, std::string_view how) {
  close(std::exchange(link.socket, -1));
  End(Kind::kFailure, absl::StrCat("rank ", link.peer, " ", how));
}

void ControlChannel::Watch() {
  pthread_setname_np(pthread_self(), "control");
  const double period = absl::ToDoubleSeconds(options_.heartbeat);
  double next_beat = Now() + period;
  const absl::MutexLock lock(mutex_);
  while (std::ranges::any_of(links_, [](const Link& link) { return link.socket >= 0; })) {
    std::vector<pollfd> fds;
    fds.reserve(links_.size() + 1);
    for (const Link& link : links_) {
      fds.push_back(
          {link.socket, static_cast<int16_t>(link.unsent.empty() ? POLLIN : POLLIN | POLLOUT)});
    }
    fds.push_back({wake_, POLLIN});
    mutex_.unlock();
    poll(fds.data(), fds.size(), static_cast<int>(1 + 1e3 * std::max(next_beat - Now(), 0.0)));
    if (eventfd_t count = 0; fds.back().revents != 0) eventfd_read(wake_, &count);
    mutex_.lock();

    // Beats are counted, and not timed, so that a job that is suspended as a whole can resume.
    const bool beats = Now() >= next_beat;
    if (beats) next_beat = Now() + period;
    for (size_t i = 0; i < links_.size(); ++i) {
      Link& link = links_[i];
      if ((fds[i].revents & POLLOUT) != 0) Flush(link.socket, link.unsent);
      if ((fds[i].revents & ~POLLOUT) != 0) Receive(link);
      if (!beats || link.socket < 0) continue;
      Send(link, Kind::kHeartbeat, "");
      if (++link.silent_beats > kMostSilentBeats)
        Lose(link, absl::StrCat("has been silent for ", FormatSeconds(kMostSilentBeats * period)));
    }
  }
}

}  // namespace ringfold

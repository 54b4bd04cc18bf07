#include "proto/local.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <fstream>
#include <utility>

#include "absl/strings/str_cat.h"

namespace ringfold {
namespace {

constexpr size_t kLongestText = 512;

// Makes a socket, and calls bind or connect on it.
Descriptor Attach(const std::string& name, int type,
                  int (*attach)(int, const sockaddr*, socklen_t)) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t size = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  Descriptor made(socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
  const timeval patience{.tv_sec = 2};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(made.get(), SOL_SOCKET, option, &patience, sizeof(patience));
  if (!made || attach(made.get(), reinterpret_cast<const sockaddr*>(&address),
                      offsetof(sockaddr_un, sun_path) + 1 + size) != 0)
    return Descriptor();
  return made;
}

// A message's header, with room for exactly one descriptor. The kernel closes any others.
struct Envelope {
  Envelope(const char* text, size_t size) : part{const_cast<char*>(text), size} {}

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_LEN(sizeof(int))> control = {};
  msghdr header{.msg_iov = &part,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

}  // namespace

Descriptor::Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(fd_, other.fd_);
  return *this;
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

std::string BootId() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return boot;
}

std::string HostId() {
  const std::string boot = BootId();
  struct stat network = {};
  if (boot.empty() || stat("/proc/self/ns/net", &network) != 0) return "";
  return absl::StrCat(boot, "/", network.st_ino);
}

Descriptor ListenLocally(const std::string& name, int type) {
  Descriptor bound = Attach(name, type | SOCK_NONBLOCK, bind);
  return bound && listen(bound.get(), SOMAXCONN) == 0 ? std::move(bound) : Descriptor();
}

Descriptor ConnectLocally(const std::string& name, int type) { return Attach(name, type, connect); }

bool SendLocally(const Descriptor& socket, const std::string& text, int fd) {
  Envelope envelope(text.data(), text.size());
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_len = CMSG_LEN(sizeof(fd));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  if (fd < 0) envelope.header.msg_controllen = 0;
  return TEMP_FAILURE_RETRY(sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL)) >= 0;
}

LocalMessage ReceiveLocally(const Descriptor& socket) {
  std::string text(kLongestText, '\0');
  Envelope envelope(text.data(), text.size());
  const ssize_t size =
      TEMP_FAILURE_RETRY(recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC));
  if (size < 0) return {};
  text.resize(size);
  int fd = -1;
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS)
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
  return {std::move(text), Descriptor(fd)};
}

}  // namespace ringfold

#include "engine/transport/listener_guard.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "engine/base/status.h"

namespace ringfold {
namespace {

struct TcpSocket {
  int descriptor = -1;
  ino_t inode = 0;
  bool listens = false;
  IpAddress address;
  std::string port;  // In the network's order.
};

int OptionOf(int socket, int name) {
  int value = 0;
  socklen_t size = sizeof(value);
  return getsockopt(socket, SOL_SOCKET, name, &value, &size) == 0 ? value : 0;
}

std::vector<TcpSocket> OwnTcpSockets() {
  std::vector<TcpSocket> sockets;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", error)) {
    int socket = -1;
    struct stat facts = {};
    sockaddr_in6 name = {};  // The port is at the same place in both families.
    socklen_t size = sizeof(name);
    if (!absl::SimpleAtoi(entry.path().filename().native(), &socket) ||
        OptionOf(socket, SO_PROTOCOL) != IPPROTO_TCP || fstat(socket, &facts) != 0 ||
        getsockname(socket, reinterpret_cast<sockaddr*>(&name), &size) != 0)
      continue;
    sockets.push_back({socket,
                       facts.st_ino,
                       OptionOf(socket, SO_ACCEPTCONN) != 0,
                       AddressIn(reinterpret_cast<sockaddr*>(&name)),
                       {reinterpret_cast<const char*>(&name.sin6_port), sizeof(name.sin6_port)}});
  }
  return sockets;
}

// The kernel's tables also have the connections that are half open, or wait to be accepted.
std::set<IpAddress> PeersAt(const IpAddress& address, const std::string& port) {
  const auto parse = [](std::string_view hex) {  // As 32-bit words in the host's order.
    IpAddress bytes;
    for (uint32_t word = 0; absl::SimpleHexAtoi(hex.substr(0, 8), &word); hex.remove_prefix(8))
      bytes.append(reinterpret_cast<const char*>(&word), sizeof(word));
    return bytes;
  };
  const std::string own_port = absl::AsciiStrToUpper(absl::BytesToHexString(port));
  std::set<IpAddress> peers;
  std::ifstream table(absl::StrCat("/proc/thread-self/net/tcp", address.size() == 4 ? "" : "6"));
  for (std::string line; std::getline(table, line);) {
    // A number, the two ends with their ports, and the state, where 0A listens and 06 is over.
    const std::vector<std::string_view> x =
        absl::StrSplit(line, absl::ByAnyChar(" :"), absl::SkipEmpty());
    if (x.size() > 5 && x[2] == own_port && x[5] != "0A" && x[5] != "06" && parse(x[1]) == address)
      peers.insert(parse(x[3]));
  }
  return peers;
}

absl::Status Intruded() {
  return absl::UnavailableError("a host outside the group connected to the transport");
}

}  // namespace

ListenerGuard::ListenerGuard() {
  for (const TcpSocket& socket : OwnTcpSockets()) earlier_.insert(socket.inode);
}

void ListenerGuard::Take(std::string_view advertisement) {
  for (const TcpSocket& socket : OwnTcpSockets()) {
    // Another thread may have opened one of its own meanwhile.
    if (!socket.listens || earlier_.contains(socket.inode) ||
        !absl::StrContains(advertisement, socket.port))
      continue;
    listeners_.push_back({socket.descriptor, socket.address, socket.port});
    addresses_.merge(AddressesOf(InterfaceWith(socket.address)));
  }
}

absl::Status ListenerGuard::ExpelStrangers(const std::set<IpAddress>& members) const {
  absl::Status status;
  for (const TcpSocket& socket : OwnTcpSockets()) {
    const auto made_it = [&](const Listener& x) {
      return x.port == socket.port && x.address == socket.address;
    };
    if (socket.listens || std::ranges::none_of(listeners_, made_it)) continue;
    // Unlike getpeername, this also tells of a peer that has reset the connection.
    sockaddr_in6 peer = {};
    socklen_t size = socket.address.size() == 4 ? sizeof(sockaddr_in) : sizeof(peer);
    if (getsockopt(socket.descriptor, SOL_SOCKET, SO_PEERNAME, &peer, &size) != 0 ||
        members.contains(AddressIn(reinterpret_cast<sockaddr*>(&peer))))
      continue;
    const sockaddr nobody{.sa_family = AF_UNSPEC};
    if (connect(socket.descriptor, &nobody, sizeof(nobody)) != 0)
      return absl::ErrnoToStatus(errno, "cannot expel a stranger");
    status = Intruded();
  }
  return status;
}

absl::Status ListenerGuard::Seal() const {
  // No packet comes from an interface that does not exist. To close the socket would upset UCX.
  constexpr int kNoInterface = std::numeric_limits<int>::max();
  for (const Listener& listener : listeners_) {
    if (setsockopt(listener.socket, SOL_SOCKET, SO_BINDTOIFINDEX, &kNoInterface,
                   sizeof(kNoInterface)) != 0)
      return absl::ErrnoToStatus(errno,
                                 "cannot close the transport's ports, which needs Linux 5.7");
  }
  return absl::OkStatus();
}

// A connection goes from half open to queued to accepted, so those are looked at in that order.
absl::Status ListenerGuard::CheckSealed(const std::set<IpAddress>& members) const {
  const absl::Time deadline = absl::Now() + absl::Seconds(5);
  for (const Listener& listener : listeners_) {
    if (!std::ranges::includes(members, PeersAt(listener.address, listener.port)))
      return Intruded();
    // One that was reset in the queue is in no table. The library's own thread accepts it.
    for (pollfd queue{listener.socket, POLLIN, 0}; poll(&queue, 1, 0) != 0;) {
      if (absl::Now() > deadline) return Intruded();
      absl::SleepFor(absl::Milliseconds(1));
    }
  }
  return ExpelStrangers(members);
}

}  // namespace ringfold

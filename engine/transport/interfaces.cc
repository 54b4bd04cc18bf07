#include "engine/transport/interfaces.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <map>

#include "absl/cleanup/cleanup.h"
#include "engine/base/status.h"

namespace ringfold {
namespace {

std::map<std::string, std::set<IpAddress>> Interfaces() {
  std::map<std::string, std::set<IpAddress>> interfaces;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const std::string name = entry->ifa_name;  // An alias is written as in eth0:1.
    if (const IpAddress address = AddressIn(entry->ifa_addr); !address.empty())
      interfaces[name.substr(0, name.find(':'))].insert(address);
  }
  freeifaddrs(list);
  return interfaces;
}

template <typename T>
IpAddress BytesIn(const T& address) {
  return {reinterpret_cast<const char*>(&address), sizeof(address)};
}

}  // namespace

IpAddress AddressIn(const sockaddr* name) {
  if (name != nullptr && name->sa_family == AF_INET)
    return BytesIn(reinterpret_cast<const sockaddr_in*>(name)->sin_addr);
  if (name != nullptr && name->sa_family == AF_INET6)
    return BytesIn(reinterpret_cast<const sockaddr_in6*>(name)->sin6_addr);
  return {};
}

std::set<IpAddress> AddressesOf(const std::string& interface) { return Interfaces()[interface]; }

std::string InterfaceWith(const IpAddress& address) {
  for (const auto& [name, addresses] : Interfaces()) {
    if (addresses.contains(address)) return name;
  }
  return "";
}

absl::StatusOr<std::string> InterfaceToward(const std::string& host) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), "9", &hints, &list); error != 0)
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", Quote(host), ": ", gai_strerror(error)));
  const absl::Cleanup release = [list] { freeaddrinfo(list); };
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    // Connecting a datagram socket only chooses its route.
    const int probe = socket(entry->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0) continue;
    const absl::Cleanup shut = [probe] { close(probe); };
    sockaddr_in6 storage = {};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof(storage);
    if (connect(probe, entry->ai_addr, entry->ai_addrlen) != 0 ||
        getsockname(probe, own, &size) != 0)
      continue;
    if (std::string name = InterfaceWith(AddressIn(own)); !name.empty()) return name;
  }
  return absl::UnavailableError(absl::StrCat("no interface leads to ", Quote(host)));
}

}  // namespace ringfold

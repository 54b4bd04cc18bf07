// This host's network interfaces.

#ifndef RINGFOLD_ENGINE_TRANSPORT_INTERFACES_H_
#define RINGFOLD_ENGINE_TRANSPORT_INTERFACES_H_

#include <sys/socket.h>

#include <set>
#include <string>

#include "absl/status/statusor.h"

namespace ringfold {

using IpAddress = std::string;  // 4 or 16 bytes, in the network's order.

// Empty for another family.
IpAddress AddressIn(const sockaddr* name);
std::set<IpAddress> AddressesOf(const std::string& interface);
// Empty if none has it.
std::string InterfaceWith(const IpAddress& address);
// The one whose address this host uses with `host`, which is a name or a number. It sends nothing.
absl::StatusOr<std::string> InterfaceToward(const std::string& host);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_TRANSPORT_INTERFACES_H_

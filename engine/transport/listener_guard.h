// UCX's TCP transport believes whoever connects, down to writing memory where it is told. It has no
// hook for refusing a connection, and socket filters need a privilege. So its listeners are watched
// from outside while the group forms, and are then put out of reach.

#ifndef RINGFOLD_ENGINE_TRANSPORT_LISTENER_GUARD_H_
#define RINGFOLD_ENGINE_TRANSPORT_LISTENER_GUARD_H_

#include <sys/types.h>

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/transport/interfaces.h"

namespace ringfold {

// Make it before a library opens its listeners, and use it only while those are open.
class ListenerGuard {
 public:
  ListenerGuard();

  // Takes the listeners that have been opened since, and whose ports are in `advertisement`.
  void Take(std::string_view advertisement);
  // Those of the listeners' interfaces, from which this process's own connections come.
  const std::set<IpAddress>& addresses() const { return addresses_; }
  // Resets the connections that were accepted from any other host, with what they hold, and fails
  // if there were any.
  absl::Status ExpelStrangers(const std::set<IpAddress>& members) const;
  // From now on every new connection is refused. Those that exist stay.
  absl::Status Seal() const;
  // After that: fails if a stranger's connection was under way, or has been accepted.
  absl::Status CheckSealed(const std::set<IpAddress>& members) const;

 private:
  struct Listener {
    int socket = -1;
    IpAddress address;
    std::string port;
  };

  std::set<ino_t> earlier_;
  std::vector<Listener> listeners_;
  std::set<IpAddress> addresses_;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_TRANSPORT_LISTENER_GUARD_H_

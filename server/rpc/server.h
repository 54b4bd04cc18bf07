#ifndef RINGFOLD_SERVER_RPC_SERVER_H_
#define RINGFOLD_SERVER_RPC_SERVER_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/strategy/hardware.h"
#include "server/common/await.h"
#include "server/rpc/access_options.h"
#include "server/telemetry/tracer.h"

namespace ringfold {

struct ServerOptions {
  int workers = 1;  // That it starts.
  int world = 1;    // The rest join from elsewhere.
  std::string backend;
  // What this program takes in order to run as a worker, but for how to join.
  std::vector<std::string> worker_arguments;

  std::string listen;
  std::string metrics_listen;  // Empty for none.
  AccessOptions access;
  std::string join_listen;  // If workers join from elsewhere.
  std::string join_secret;  // For those, and for other replicas. Empty for none.
  // Where its contexts go when it stops, and where it takes other replicas'. Each is empty for
  // none.
  std::string hand_over_to, state_folder, hand_over_listen;
  bool has_copies = true;  // Whether other hosts keep copies of pages, and the journal.

  Hardware hardware;  // Its memory limit, if any, lowers the workers' own.
  bool measure_hardware = true;
  int max_waiting = 1024;
  double stall_seconds = 60;
  double slow_step_seconds = 0.25;
  Tracer* tracer = nullptr;  // If any. It must outlive the server.
  double silence_seconds = 10;
  double progress_seconds = 12;
  double context_ttl_seconds = 3600;
  std::string advertised_host;  // At which clients reach this very replica. Empty if unknown.
  std::string shared_folder;    // For regions that are files. Empty for none.
  bool borrows = true;          // Whether clients on this host may lend it regions.
};

// A coordinator with its listeners and its local workers. Destroying it fails the calls under way.
class Server {
 public:
  // Returns once the group can serve.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options,
                                                       KeepWaiting keep_waiting);
  virtual ~Server() = default;

  // With the ports that were bound.
  virtual std::string address() const = 0;
  virtual std::string metrics_address() const = 0;

  // Refuses new calls and contexts, and sends its contexts elsewhere if it can. Then it gives the
  // calls under way, and the contexts that are left, the rest of `seconds` to end.
  virtual void Drain(double seconds, KeepWaiting keep_waiting) = 0;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_SERVER_H_

// Starting a group, or finding one, as the flags say.

#ifndef RINGFOLD_APP_GROUPS_H_
#define RINGFOLD_APP_GROUPS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "app/flags.h"
#include "client/client.h"
#include "server/rpc/server.h"

namespace ringfold::cli {

// A built-in profile, or a JSON file.
absl::StatusOr<Hardware> LoadHardware(const std::string& profile);

// The processes to start on this host.
struct LocalWorkers {
  std::string backend;
  int count = 0;
  std::vector<std::string> arguments;  // But for how to join.
};
// `cpu_workers` is the default count on CPUs.
absl::StatusOr<LocalWorkers> ToLocalWorkers(const GroupFlags& flags, const LogOptions& log,
                                            int cpu_workers);

// Everything but the listeners and the timeouts. Starts nothing.
absl::StatusOr<ServerOptions> ToServerOptions(const GroupFlags& flags, const LogOptions& log);

struct Target {
  std::unique_ptr<Server> private_group;  // Null with --server.
  Client client;
  CallOptions call;
};

// A private group measures its rates only if `needs_rates`, since that takes a moment.
absl::StatusOr<Target> OpenTarget(const TargetFlags& flags, bool needs_rates,
                                  const LogOptions& log = {.level = "error"});

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_GROUPS_H_

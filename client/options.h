#ifndef RINGFOLD_CLIENT_OPTIONS_H_
#define RINGFOLD_CLIENT_OPTIONS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/shared_memory.h"
#include "engine/base/index_set.h"

namespace ringfold {

enum class CallPhase : uint8_t { kUpload, kCompute, kDownload };

// How large tensors travel. kAuto is the quickest way that works, and Summary.path says which it
// was.
enum class Path : uint8_t { kAuto, kRouted, kDirect, kShared };

// Certificates and keys are PEM text.
struct TlsOptions {
  std::string ca;           // Empty for the system's roots.
  std::string cert, key;    // For mutual TLS.
  std::string server_name;  // In the server's certificate, if it is not the address's host.
};

struct ClientOptions {
  std::optional<TlsOptions> tls;
  std::string token;  // Empty for none.
};

// Sends q, k, v and the like straight to the workers, and fetches the results from them.
struct DirectOptions {
  // For several producers that share one request: a name that they agree on, how many they are, and
  // which this is. One alone falls back to the routed call if it cannot reach the workers.
  std::string share;
  int producers = 1, producer = 0;
  // The tokens that this producer holds, in each batch element. By default, all. Its sources and
  // its sink have the whole request's shapes, but are asked for, and given, only those.
  std::optional<IndexSet> queries, keys;
};

struct CallOptions {
  absl::Duration timeout = absl::InfiniteDuration();  // For all attempts together.
  // After UNAVAILABLE from every replica, with growing pauses. By default six, and besides those as
  // many as fit in five minutes while a server says that its group is forming.
  std::optional<int> retries;
  bool retries_refusals = true;  // Whether it does so even if nothing listens at the address.
  // Called on the calling thread before each of those pauses.
  std::function<void(const absl::Status&)> on_retry;
  // Called on the calling thread with the fraction of a phase that is done.
  std::function<void(CallPhase, double)> on_progress;

  std::string label, traceparent;  // As in Reporting, and unless empty in place of the options'.

  Path path = Path::kAuto;
  std::optional<DirectOptions> direct;  // It implies Path::kDirect.
  // Has the workers write the results here. The sink is then given spans of it, each a whole
  // tensor.
  const SharedMemory* shared_results = nullptr;
};

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_OPTIONS_H_

// The coordinator's Prometheus metrics. docs/operations.md lists them.

#ifndef RINGFOLD_SERVER_TELEMETRY_METRICS_H_
#define RINGFOLD_SERVER_TELEMETRY_METRICS_H_

#include <array>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "engine/strategy/strategy.h"
#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"

namespace ringfold {

// Every series exists from the start, at zero. Thread-safe.
class Metrics {
 public:
  static constexpr int kCodes = static_cast<int>(absl::StatusCode::kUnauthenticated) + 1;

  struct Method {
    std::array<prometheus::Counter*, kCodes> requests = {};  // By status code.
    prometheus::Histogram* duration = nullptr;
  };
  struct Rank {
    prometheus::Counter &compute, &exposed_communication, &sent_bytes;
    prometheus::Gauge &reserved_bytes, &memory_limit_bytes, &resident_bytes, &context_bytes,
        &vendor_kernel_disabled;
  };

  explicit Metrics(int world);

  // The text format of /metrics.
  std::string Render() const;

 private:
  prometheus::Registry registry_;  // First, since everything below lives in it.

 public:
  // By Problem::Kind, and last the calls that manage contexts.
  static constexpr std::array<std::string_view, 5> kMethodNames = {"attend", "merge", "backward",
                                                                   "step", "context"};
  std::array<Method, kMethodNames.size()> methods;
  prometheus::Family<prometheus::Histogram>& phases;
  prometheus::Histogram &plan, &queue, &upload, &turn, &compute, &download;
  std::array<prometheus::Counter*, Strategy::kPassKeys + 1> strategies = {};  // But for kAuto.
  prometheus::Counter &query_tokens, &key_tokens;
  prometheus::Histogram& request_keys;
  prometheus::Family<prometheus::Counter>& kernel_flops;
  prometheus::Counter &flops, &transport_bytes, &routed_bytes, &restarts;
  prometheus::Counter &contexts_dropped, &contexts_expired, &contexts_lost, &contexts_moved,
      &contexts_recovered, &contexts_received;
  prometheus::Gauge &contexts, &context_tokens;
  prometheus::Gauge &ready, &workers, &running, &waiting;
  std::vector<Rank> ranks;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TELEMETRY_METRICS_H_

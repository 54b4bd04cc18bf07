#include "server/telemetry/metrics.h"

#include "engine/base/util.h"
#include "engine/problem/kernel_traits.h"
#include "prometheus/text_serializer.h"

namespace ringfold {
namespace {

using prometheus::Labels;
using prometheus::Registry;

// Asking again for a name gives the same family.
auto& Counters(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildCounter().Name("ringfold_" + name).Help(help).Register(registry);
}
auto& Gauges(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildGauge().Name("ringfold_" + name).Help(help).Register(registry);
}
auto& Histograms(Registry& registry, const std::string& name, const std::string& help) {
  return prometheus::BuildHistogram().Name("ringfold_" + name).Help(help).Register(registry);
}

std::vector<double> Seconds() {
  return {0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
          0.5,    1,     2.5,    5,     10,   25,    60,   150, 600};
}

std::vector<double> Tokens() {
  std::vector<double> bounds;
  for (int log2 = 6; log2 <= 24; log2 += 2) bounds.push_back(1 << log2);
  return bounds;
}

prometheus::Counter& TokenCounter(Registry& registry, const std::string& kind) {
  return Counters(registry, "tokens_total", "Query and key tokens of successful attention calls.")
      .Add({{"kind", kind}});
}

prometheus::Counter& EndCounter(Registry& registry, const std::string& reason) {
  return Counters(registry, "contexts_ended_total", "Contexts that are gone, by why.")
      .Add({{"reason", reason}});
}

}  // namespace

Metrics::Metrics(int world)
    : phases(Histograms(registry_, "phase_duration_seconds",
                        "Time of calls in each phase that they entered.")),
      plan(phases.Add({{"phase", "plan"}}, Seconds())),
      queue(phases.Add({{"phase", "queue"}}, Seconds())),
      upload(phases.Add({{"phase", "upload"}}, Seconds())),
      turn(phases.Add({{"phase", "turn"}}, Seconds())),
      compute(phases.Add({{"phase", "compute"}}, Seconds())),
      download(phases.Add({{"phase", "download"}}, Seconds())),
      query_tokens(TokenCounter(registry_, "query")),
      key_tokens(TokenCounter(registry_, "key")),
      request_keys(Histograms(registry_, "request_key_tokens",
                              "Key tokens in each successful attention call.")
                       .Add({}, Tokens())),
      kernel_flops(Counters(registry_, "kernel_flops_total",
                            "The same as flops_total, by the kernel that they were given to.")),
      flops(Counters(registry_, "flops_total",
                     "Floating-point operations on visible pairs, in successful calls.")
                .Add({})),
      transport_bytes(
          Counters(registry_, "transport_bytes_total", "Bytes sent between ranks.").Add({})),
      routed_bytes(Counters(registry_, "routed_bytes_total",
                            "Bytes of tensors that passed through the coordinator.")
                       .Add({})),
      restarts(
          Counters(registry_, "group_restarts_total", "Epochs that ended in a fault.").Add({})),
      contexts_dropped(EndCounter(registry_, "dropped")),
      contexts_expired(EndCounter(registry_, "expired")),
      contexts_lost(EndCounter(registry_, "lost")),
      contexts_moved(EndCounter(registry_, "moved")),
      contexts_recovered(Counters(registry_, "contexts_recovered_total",
                                  "Contexts that were carried into a new epoch.")
                             .Add({})),
      contexts_received(
          Counters(registry_, "contexts_received_total",
                   "Contexts that came from another replica, or from the state folder.")
              .Add({})),
      contexts(Gauges(registry_, "contexts", "Contexts that exist.").Add({})),
      context_tokens(Gauges(registry_, "context_tokens", "The sum of their lengths.").Add({})),
      ready(Gauges(registry_, "group_ready", "1 while the group takes calls, and otherwise 0.")
                .Add({})),
      workers(Gauges(registry_, "group_workers", "Workers that have joined.").Add({})),
      running(
          Gauges(registry_, "requests_running", "Calls that hold memory on the workers.").Add({})),
      waiting(Gauges(registry_, "requests_waiting", "Calls that wait for memory on the workers.")
                  .Add({})) {
  Gauges(registry_, "build_info", "Always 1.").Add({{"version", kVersion}}).Set(1);
  Gauges(registry_, "group_world_size", "Workers that the group needs.").Add({}).Set(world);

  for (const std::string_view kernel : kKernelNames)
    kernel_flops.Add({{"kernel", std::string(kernel)}});

  auto& requests =
      Counters(registry_, "requests_total", "Finished calls, by method and gRPC status code.");
  auto& durations = Histograms(registry_, "request_duration_seconds",
                               "Time of whole calls, failed ones included.");
  for (size_t m = 0; m < methods.size(); ++m) {
    const std::string name(kMethodNames[m]);
    methods[m].duration = &durations.Add({{"method", name}}, Seconds());
    for (int code = 0; code < kCodes; ++code) {
      methods[m].requests[code] =
          &requests.Add({{"method", name},
                         {"code", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
    }
  }

  auto& by_strategy = Counters(registry_, "strategy_requests_total",
                               "Successful attention calls, by the strategy that ran.");
  for (size_t kind = Strategy::kRing; kind < strategies.size(); ++kind) {
    strategies[kind] =
        &by_strategy.Add({{"strategy", Strategy{static_cast<Strategy::Kind>(kind)}.Label()}});
  }

  for (int rank = 0; rank < world; ++rank) {
    const Labels labels = {{"rank", std::to_string(rank)}};
    ranks.push_back(
        {Counters(registry_, "rank_compute_seconds_total", "Time in kernels.").Add(labels),
         Counters(registry_, "rank_exposed_communication_seconds_total",
                  "Time spent waiting for other ranks that compute did not hide.")
             .Add(labels),
         Counters(registry_, "rank_sent_bytes_total", "Bytes sent to other ranks.").Add(labels),
         Gauges(registry_, "rank_reserved_bytes", "Workspace of the admitted calls.").Add(labels),
         Gauges(registry_, "rank_memory_limit_bytes", "What may be reserved.").Add(labels),
         Gauges(registry_, "rank_resident_bytes", "Host memory of the worker's process.")
             .Add(labels),
         Gauges(registry_, "rank_context_bytes", "Pages of contexts.").Add(labels),
         Gauges(registry_, "rank_vendor_kernel_disabled",
                "1 if some of cuDNN's graphs failed the self-test and are switched off.")
             .Add(labels)});
  }
}

std::string Metrics::Render() const {
  return prometheus::TextSerializer().Serialize(registry_.Collect());
}

}  // namespace ringfold

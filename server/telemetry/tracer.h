// OpenTelemetry traces, sent by OTLP over gRPC. docs/operations.md lists the variables.

#ifndef RINGFOLD_SERVER_TELEMETRY_TRACER_H_
#define RINGFOLD_SERVER_TELEMETRY_TRACER_H_

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/telemetry/log.h"

namespace ringfold {

struct TraceSpan {
  std::string name;
  double begin = 0, end = 0;  // By Now().
  std::vector<LogField> attributes;
  size_t parent = 0;  // The index of an earlier span.
};

// The caller's span, as W3C's headers name it. With a wrong or empty one, a new trace begins.
struct TraceContext {
  std::string traceparent, tracestate;
};

// Thread-safe. Destroying it sends what it still holds.
class Tracer {
 public:
  // Null if the OTEL_ variables ask for no traces, and INVALID_ARGUMENT if they ask for what it
  // lacks.
  static absl::StatusOr<std::unique_ptr<Tracer>> FromEnvironment();
  virtual ~Tracer() = default;

  // Queues a call that is over, and never waits. The first span is the whole call's.
  virtual void Add(const TraceContext& caller, std::span<const TraceSpan> spans,
                   absl::StatusCode code) = 0;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TELEMETRY_TRACER_H_

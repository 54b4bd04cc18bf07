// What is told of a call once it is over: its metrics, its line in the log, and its trace.

#ifndef RINGFOLD_SERVER_ACCOUNTS_H_
#define RINGFOLD_SERVER_ACCOUNTS_H_

#include <string_view>

#include "server/scheduler/job.h"
#include "server/telemetry/metrics.h"
#include "server/telemetry/tracer.h"

namespace ringfold {

struct Outcome {
  Problem::Kind method;
  std::string_view label;
  const absl::Status& status;
  const JobRecord& record;
  double begin, end;

  double seconds() const { return end - begin; }
  std::string_view method_name() const { return Metrics::kMethodNames[static_cast<int>(method)]; }
  // A merge has no strategy, and of several producers only the first has a record.
  bool attends() const { return record.strategy.kind != Strategy::kAuto; }
};

void Count(const Outcome& call, Metrics& metrics);
void WriteLog(const Outcome& call, double slow_step_seconds);
void Trace(const Outcome& call, const TraceContext& caller, Tracer& tracer);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_ACCOUNTS_H_

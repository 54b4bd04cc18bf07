#ifndef RINGFOLD_SERVER_COORDINATOR_H_
#define RINGFOLD_SERVER_COORDINATOR_H_

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/contexts/contexts.h"
#include "server/group/group.h"
#include "server/scheduler/job.h"
#include "server/scheduler/live_calls.h"
#include "server/scheduler/producers.h"
#include "server/telemetry/metrics.h"
#include "server/telemetry/tracer.h"

namespace ringfold {

struct CoordinatorOptions {
  GroupOptions group;
  int max_waiting = 0;
  Hardware hardware;
  bool measure_hardware = true;  // If so, `hardware` is only a first guess.
  double stall_seconds = 60;
  Contexts::Options contexts;
  double slow_step_seconds = 0;
  Tracer* tracer = nullptr;  // If any. It must outlive the coordinator.
};

// Runs clients' calls on the group, and accounts for them in the log and the metrics. Thread-safe.
class Coordinator {
 public:
  // `regions` must outlive it.
  Coordinator(const CoordinatorOptions& options, const Regions& regions);

  // Blocks until the call is over. `caller` is its credential, and `spec` may be the error with
  // which checking that, or reading the header, failed.
  absl::StatusOr<JobRecord> Serve(Problem::Kind method, const std::string& caller,
                                  absl::StatusOr<rpc::JobSpec> spec, Call& call);
  // Only while the group is ready.
  absl::StatusOr<v1::ContextInfo> CreateContext(const std::string& caller, v1::ContextSpec spec,
                                                KeepWaiting keep_waiting);
  // Accounts for a call that manages contexts.
  void CountContextCall(const absl::Status& status, double seconds);

  bool busy() const { return !calls_.empty(); }
  v1::GetStatusResponse Status() const;
  std::string RenderMetrics();
  LiveCalls& calls() { return calls_; }
  Group& group() { return group_; }
  Contexts& contexts() { return contexts_; }

 private:
  absl::StatusOr<std::shared_ptr<Workload>> StartEpoch(const std::shared_ptr<Epoch>& epoch,
                                                       Capabilities offered);
  std::optional<Hardware> rates() const;
  bool takes_devices() const { return options_.group.backend == "cuda" && regions_.borrows(); }
  absl::Status Run(const std::string& caller, rpc::JobSpec& spec,
                   std::span<const std::string> retry_keys, Call& call, JobRecord& record);

  const CoordinatorOptions options_;
  const Regions& regions_;
  const std::string host_id_;
  mutable absl::Mutex mutex_;
  // Measured once, so that auto's choices hold from one epoch to the next.
  std::optional<Hardware> rates_ ABSL_GUARDED_BY(mutex_);
  Metrics metrics_;
  Admission planning_;
  Contexts contexts_;
  Group group_;  // Its thread starts epochs, with all of the above.
  Producers producers_;
  LiveCalls calls_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_COORDINATOR_H_

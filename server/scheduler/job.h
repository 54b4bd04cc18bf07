// One request, from its header to its last byte.

#ifndef RINGFOLD_SERVER_SCHEDULER_JOB_H_
#define RINGFOLD_SERVER_SCHEDULER_JOB_H_

#include <optional>

#include "server/scheduler/admission.h"
#include "server/scheduler/choice_memo.h"
#include "server/scheduler/sequencer.h"
#include "server/transfer/call.h"
#include "server/transfer/transfers.h"

namespace ringfold {

// What the coordinator may hold in descriptors and plans, for all calls together.
inline constexpr int64_t kPlanningBytes = int64_t{4} << 30;

struct JobContext {
  Epoch& epoch;
  Sequencer& sequencer;
  Admission& planning;  // Of kPlanningBytes, on one "rank".
  Admission& admission;
  const Hardware& hardware;
  SideChannels side_channels;
  ChoiceMemo* choices = nullptr;  // For this epoch and hardware, if any.
  std::optional<int> ranks;       // How many consecutive ranks to use, if not all.
  Growth* growth = nullptr;       // Of a step.
  std::optional<Escort> escort;
};

struct JobRecord {
  // The turns that it waited for are one stretch, before its compute.
  struct Stretch {
    v1::CallPhase phase;
    double begin, end;
  };

  absl::InlinedVector<Stretch, 8> stretches;
  Sequencer::Turns turns;
  v1::Summary summary;  // Phases that the job did not enter are 0.
  Strategy strategy;
  int64_t query_tokens = 0, key_tokens = 0, routed_bytes = 0;
};

// Validates, plans, admits, uploads, runs and downloads, on the calling thread. `record` says how
// far it came, whether or not it succeeded.
absl::Status RunJob(const JobContext& context, const rpc::JobSpec& spec, Call& call,
                    JobRecord& record);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_JOB_H_

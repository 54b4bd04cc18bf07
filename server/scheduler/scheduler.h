#ifndef RINGFOLD_SERVER_SCHEDULER_SCHEDULER_H_
#define RINGFOLD_SERVER_SCHEDULER_SCHEDULER_H_

#include <memory>
#include <string>
#include <vector>

#include "server/group/group.h"
#include "server/scheduler/admission.h"
#include "server/scheduler/choice_memo.h"
#include "server/scheduler/sequencer.h"

namespace ringfold {

// What the jobs of one epoch share: its workers' time and memory. Thread-safe.
struct Scheduler final : Workload {
  Scheduler(std::shared_ptr<Epoch> epoch, std::shared_ptr<Sequencer> sequencer, Hardware hardware,
            std::vector<std::string> shard_addresses, int max_waiting);

  // For a group whose workloads are schedulers. Fails as Group::Acquire does.
  static absl::StatusOr<std::shared_ptr<Scheduler>> Of(const Group& group, bool while_draining);

  void Describe(v1::GetStatusResponse& status) const override;
  bool HasPages() const override;

  const std::shared_ptr<Epoch> epoch;
  const std::shared_ptr<Sequencer> sequencer;
  const Hardware hardware;                         // With the least of the workers' memory limits.
  const std::vector<std::string> shard_addresses;  // By rank, if every worker has one.
  Admission admission;
  ChoiceMemo choices;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_SCHEDULER_H_

#include "server/scheduler/scheduler.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "server/common/hardware_messages.h"

namespace ringfold {

Scheduler::Scheduler(std::shared_ptr<Epoch> epoch, std::shared_ptr<Sequencer> sequencer,
                     Hardware hardware, std::vector<std::string> shard_addresses, int max_waiting)
    : epoch(std::move(epoch)),
      sequencer(std::move(sequencer)),
      hardware(std::move(hardware)),
      shard_addresses(std::move(shard_addresses)),
      admission(this->epoch->world(), this->hardware.memory_bytes, max_waiting) {}

absl::StatusOr<std::shared_ptr<Scheduler>> Scheduler::Of(const Group& group, bool while_draining) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Workload> workload, group.Acquire(while_draining));
  return std::static_pointer_cast<Scheduler>(workload);
}

bool Scheduler::HasPages() const { return std::ranges::max(admission.load().kept) > 0; }

void Scheduler::Describe(v1::GetStatusResponse& status) const {
  const Admission::Load load = admission.load();
  *status.mutable_hardware() = ToMessage(hardware);
  status.set_direct(!shard_addresses.empty());
  status.set_running_requests(load.running);
  status.set_waiting_requests(load.waiting);
  for (v1::WorkerStatus& worker : *status.mutable_workers()) {
    worker.set_memory_limit_bytes(hardware.memory_bytes);
    worker.set_reserved_bytes(load.reserved[worker.rank()]);
    worker.set_context_bytes(load.kept[worker.rank()]);
  }
}

}  // namespace ringfold

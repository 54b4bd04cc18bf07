#ifndef RINGFOLD_SERVER_WORKER_STEP_PAGES_H_
#define RINGFOLD_SERVER_WORKER_STEP_PAGES_H_

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "engine/runtime/backend.h"
#include "server/common/messages.h"

namespace ringfold {

// One rank's pages in a step. The coordinator gives a range to another page as soon as a step is
// dropped, which may be while its job is still being opened. So only its slices change the slab.
class StepPages {
 public:
  absl::StatusOr<PageMemory> Locate(const rpc::StepSpec& step, int rank, Slab& slab);
  // Before its first slice, and after its last.
  absl::Status Begin(Slab& slab);
  void Keep(Slab& slab);

 private:
  struct Copy {
    Slab::Memory from, to;
    int64_t bytes = 0;
  };

  std::vector<std::pair<Range, Slab::Memory>> made_;
  std::vector<Copy> copies_;
};

// Gives what it reads.
absl::StatusOr<absl::Cord> Obey(const rpc::PageAccess& order, Backend& backend);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_STEP_PAGES_H_

#ifndef RINGFOLD_SERVER_CONTEXTS_HOLDER_H_
#define RINGFOLD_SERVER_CONTEXTS_HOLDER_H_

#include <string>
#include <vector>

#include "server/common/vault.h"
#include "server/contexts/free_ranges.h"

namespace ringfold {

// Where a holder is in one epoch: with a rank, in the state folder, or nowhere since it is gone.
struct Site {
  int rank = -1;
  const Vault* folder = nullptr;

  explicit operator bool() const { return rank >= 0 || folder != nullptr; }
  bool operator==(const Site&) const = default;
};

// What a supervisor keeps for one worker, a slab and a vault, or else the state folder's vault.
struct Holder {
  struct Space {
    FreeRanges free{0};
    std::vector<Range> released;  // Not free until Slabs::Flush.
  };

  std::string name;
  Site site;
  // The holders of one supervisor end together.
  std::string host;
  int supervisor = 0;
  bool is_remote = false;  // Whether it is a worker's that outlives the coordinator.

  // Its vault has a random stamp, which every epoch replaces before it serves. So one that has the
  // stamp that is expected, or the next, has been in no epoch since.
  std::string stamp, next_stamp;
  bool is_own = false;  // Whether this coordinator accounts for all that it holds.

  Space slab, vault;
  // Whether copies count against its rank's memory. If not, the vault's size is their limit.
  bool admits_copies = false;
  int64_t kept_bytes = 0, released_bytes = 0;  // Of what counts.

  bool EndsWith(const Holder& other) const {
    return host == other.host && supervisor == other.supervisor;
  }
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_HOLDER_H_

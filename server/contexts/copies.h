// Keeps the copies of pages as their homes are, and makes anew whichever of them are gone.

#ifndef RINGFOLD_SERVER_CONTEXTS_COPIES_H_
#define RINGFOLD_SERVER_CONTEXTS_COPIES_H_

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "server/contexts/page_table.h"

namespace ringfold {

// Copies what a step appends to `tables`. Like the append itself, that touches only bytes beyond
// their old lengths, so it may be done before the step is known to succeed.
class Mirror {
 public:
  // The tables are those after the step, with their new pages not yet kept.
  Mirror(std::span<const PageTable> tables, const rpc::StepSpec& step);

  // An Escort. It makes what copies it can from the inputs, which saves them two round trips.
  void Ride(std::span<const absl::Cord> inputs, std::span<rpc::RunSlice> orders);
  // Once the step has run: reads the others from their homes.
  absl::Status Finish(Epoch& epoch) &&;

 private:
  struct Due {
    std::shared_ptr<Slabs::Page> page;
    Range bytes;
    // Among the step's. None if the page begins with those of a shared one.
    std::optional<int64_t> first_token;
    std::optional<absl::Cord> made;  // By Ride.
  };

  const KvFormat format_;
  std::vector<Due> due_;
};

// Gives each page a place for `role`, if it lacks one, filled from one that it has. Returns for how
// many there was no room.
absl::StatusOr<int64_t> Mend(std::span<const PageTable* const> tables, Slabs::Role role,
                             Slabs& slabs, Scheduler& scheduler);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_COPIES_H_

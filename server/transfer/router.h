#ifndef RINGFOLD_SERVER_TRANSFER_ROUTER_H_
#define RINGFOLD_SERVER_TRANSFER_ROUTER_H_

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/cord.h"
#include "engine/schedule/wire_cursor.h"
#include "server/common/await.h"
#include "server/group/epoch.h"

namespace ringfold {

// What an output holds where no rank does: -inf for an lse's padding, and zero for the gradient of
// a key that no query sees.
float GapOf(const Problem& problem);

// Carries one job's tensors between the client's order and the ranks that own them, a chunk at a
// time. Every call blocks, so a slow end slows the other instead of filling memory.
// Call Start, Route or Share for the inputs, Seal, and, once the job has run, Collect or Share.
// Destroying it frees the job on the workers.
class Router {
 public:
  // All the arguments must outlive it. The schedules are those of the ranks from `first_rank`, and
  // here a rank is an index into them. A *small* job goes whole, with its first slice, and
  // its outputs come back with the last. It may only Route and Collect.
  Router(Epoch& epoch, const Problem& problem, std::span<const Schedule> schedules, int first_rank,
         bool is_small);
  ~Router();

  absl::Status Start(const rpc::StartJob& start);
  // Takes the next bytes of one of the problem's inputs.
  absl::Status Route(int input, int64_t offset, const absl::Cord& bytes);
  // Has the ranks copy a whole tensor from or to shared memory.
  absl::Status Share(rpc::Share order, KeepWaiting keep_waiting);
  // The sum of the ranks' tallies.
  absl::StatusOr<rpc::Tally> Ask();
  absl::Status Seal();

  SmallJobPayload payload() { return {small_, received_}; }
  // Gives `write` some of the problem's outputs, in order.
  absl::Status Collect(std::span<const int> wanted,
                       absl::FunctionRef<absl::Status(v1::Chunk)> write);

 private:
  struct Holder {
    int rank;
    WireCursor cursor;
  };

  int subgroup_size() const { return static_cast<int>(schedules_.size()); }
  std::vector<std::vector<Holder>> FindHolders(std::span<const WireTensor> tensors,
                                               std::vector<Port> Schedule::* ports) const;
  absl::Status Broadcast(rpc::RunJobRequest message);
  absl::StatusOr<rpc::Tally> Poll(rpc::RunJobRequest question);
  absl::StatusOr<absl::Cord> Receive(int rank, int64_t size);
  absl::Status Explain(int rank, const absl::Status& status);

  Epoch& epoch_;
  const Problem& problem_;
  const std::span<const Schedule> schedules_;
  const int first_rank_;
  std::vector<std::vector<Holder>> inputs_;  // By tensor.
  std::vector<std::unique_ptr<JobStream>> streams_;
  std::vector<rpc::SmallJob> small_;  // By rank, in the place of the streams.
  std::optional<int64_t> to_drop_;    // A small job, from Seal until Collect.
  std::vector<absl::Cord> received_;  // By rank: what has come and is not yet passed on.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TRANSFER_ROUTER_H_

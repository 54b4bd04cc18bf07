#ifndef RINGFOLD_SERVER_TRANSFER_ROUTER_H_
#define RINGFOLD_SERVER_TRANSFER_ROUTER_H_

#include <deque>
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

// Gives a job's orders to its ranks, and carries its tensors between the client's order and theirs.
// Every call may block, so a slow end slows the other instead of filling memory. Call Route or
// Share for the inputs, Seal, and, once the job has run, Share or Collect. Destroying it frees the
// job on the workers.
class Router {
 public:
  // All the references must outlive it. The schedules are those of the ranks from the start's
  // first, and here a rank is an index into them. The orders of a job that `rides` are held back,
  // and go with its first slice. It may only Route and Collect.
  Router(Epoch& epoch, const Problem& problem, std::span<const Schedule> schedules,
         const rpc::StartJob& start, bool rides);
  ~Router();

  // Takes the next bytes of one of the problem's inputs.
  absl::Status Route(int input, int64_t offset, const absl::Cord& bytes);
  // Has the ranks copy the next bytes of a tensor from or to shared memory.
  absl::Status Share(const rpc::Share& order);
  // The sum of the ranks' answers, once they have caught up.
  absl::StatusOr<rpc::Answer> Ask();
  // `outputs` are those to collect. With `only_those`, the job has no other use once it has run.
  absl::Status Seal(std::span<const int> outputs, bool only_those, KeepWaiting keep_waiting);

  Riders riders(const std::optional<Escort>& escort);
  // Gives `write` those outputs, in order.
  absl::Status Collect(absl::FunctionRef<absl::Status(v1::Chunk)> write);

 private:
  struct Holder {
    int rank;
    WireCursor cursor;
  };
  using Holders = std::vector<std::vector<Holder>>;  // By tensor.

  struct Link {
    rpc::JobOrder next;
    int64_t next_bytes = 0, unasked_bytes = 0;  // In `next`, and sent since the last question.
    std::deque<Epoch::Question> questions;
    std::deque<rpc::Read> unread;  // What is yet to be asked for.
    bool drops_itself = false;
  };

  int size() const { return static_cast<int>(links_.size()); }
  static Holders FindHolders(std::span<const WireTensor> tensors,
                             std::span<const Schedule> schedules,
                             std::vector<Port> Schedule::* ports);
  void Send(int rank, bool asks);
  // Waits until the rank owes at most so many answers, and adds them to `sum`.
  absl::Status Hear(int rank, size_t owed, rpc::Answer* sum = nullptr);
  static void AddReads(Link& link, rpc::JobOrder& order);
  void RequestOutputs(int rank);
  absl::StatusOr<absl::Cord> Receive(int rank, int64_t size);

  Epoch& epoch_;
  const Problem& problem_;
  const int64_t job_;
  const int first_rank_;
  const bool rides_;
  Holders inputs_, outputs_;
  std::vector<absl::Cord> whole_inputs_;  // Of a step that rides.
  std::vector<int> collected_;
  bool has_run_ = false;
  // By rank.
  std::vector<Link> links_;
  std::vector<rpc::RunSlice> riders_;
  std::vector<absl::Cord> received_;  // What has come and is not yet passed on.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TRANSFER_ROUTER_H_

#ifndef RINGFOLD_SERVER_TRANSFER_CALL_H_
#define RINGFOLD_SERVER_TRANSFER_CALL_H_

#include <optional>

#include "absl/status/statusor.h"
#include "ringfold/v1/attention.pb.h"
#include "server/common/await.h"

namespace ringfold {

// Where a job's tensors come from and its results go: a stream, a unary call, or the coordinator
// itself. One thread uses it.
class Call {
 public:
  virtual ~Call() = default;

  // Fails once the client has cancelled, or its deadline has passed.
  virtual absl::Status Check() const = 0;

  // Told of each phase as it begins, with the size of the inputs.
  virtual void Enter(v1::CallPhase /*phase*/, int64_t /*bytes*/) {}

  // Gives nothing at the end of the input, and at each `done`.
  virtual absl::StatusOr<std::optional<v1::Chunk>> Read(KeepWaiting keep_waiting) = 0;

  // Told of the results as soon as they are known, so that it can refuse them before any work.
  virtual absl::Status Expect(const v1::ResultHeader& header) = 0;
  // Never waits: a report that cannot be sent now is dropped.
  virtual void Report(double fraction) = 0;
  virtual absl::Status Write(v1::Chunk chunk, KeepWaiting keep_waiting) = 0;

  // The rest are for side channels, which only streams ask for.
  // Whether Read has met the end of the input.
  virtual bool has_ended() const { return false; }
  virtual absl::Status FreeSlot(KeepWaiting) { return absl::OkStatus(); }
  virtual absl::Status Place(const v1::Placement&, KeepWaiting) { return absl::OkStatus(); }
  // Sends the header, and whatever else is held back, now.
  virtual absl::Status Flush(KeepWaiting) { return absl::OkStatus(); }
  // Tells it of bytes that the client has moved elsewhere, so that it is not taken to have stalled.
  virtual void NoteMoved(int64_t /*bytes*/) {}
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TRANSFER_CALL_H_

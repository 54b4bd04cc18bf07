#ifndef RINGFOLD_SERVER_RPC_MESSAGE_STREAM_H_
#define RINGFOLD_SERVER_RPC_MESSAGE_STREAM_H_

#include <algorithm>
#include <cstdint>
#include <list>
#include <utility>

#include "absl/status/statusor.h"
#include "server/common/await.h"

namespace ringfold {

enum class Priority : uint8_t {
  kNormal,
  kUrgent,  // It overtakes the normal messages that are not yet on their way.
};

// One end of a stream, by gRPC or on a local socket: a client's call or a worker's membership. A
// thread that waits on it can give up, and still tell the peer why. Writes never block. One thread
// reads, checks and ends it, and any may write and cancel.
template <typename In, typename Out>
class MessageStream {
 public:
  virtual ~MessageStream() = default;

  // Waits for the next message, and leaves it there. False if the input has ended.
  virtual absl::StatusOr<bool> AwaitInput(KeepWaiting keep_waiting) = 0;
  // Call it once AwaitInput has given true.
  virtual In Take() = 0;

  // False if the peer has gone.
  virtual bool Write(Out message, Priority priority) = 0;
  virtual bool is_writing() = 0;
  virtual absl::Status AwaitWrites(KeepWaiting keep_waiting) = 0;

  // Fails once it has been cut off, from either end.
  virtual absl::Status Check() const = 0;
  // It may come after End.
  virtual void Cancel() = 0;
  // The status follows the write under way. Later ones may be dropped.
  virtual void End(const absl::Status& status) = 0;
};

// Messages that wait to be sent. The first is on its way, so it stays first, and at its address.
template <typename Message>
class Outbox {
 public:
  Message& Add(Message message, Priority priority) {
    auto before = queue_.end();
    if (priority == Priority::kUrgent && !queue_.empty())
      before =
          std::ranges::find(++queue_.begin(), queue_.end(), Priority::kNormal, &Entry::priority);
    return queue_.insert(before, {std::move(message), priority})->message;
  }
  Message& front() { return queue_.front().message; }
  void Pop() { queue_.pop_front(); }
  void Clear() { queue_.clear(); }
  bool empty() const { return queue_.empty(); }

 private:
  struct Entry {
    Message message;
    Priority priority;
  };
  std::list<Entry> queue_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_MESSAGE_STREAM_H_

// Ordered, asynchronous queues of work, with the meaning that they have in CUDA.

#ifndef RINGFOLD_ENGINE_RUNTIME_STREAM_H_
#define RINGFOLD_ENGINE_RUNTIME_STREAM_H_

#include <future>
#include <memory>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"

namespace ringfold {

// A point in a stream. Thread-safe.
class Event {
 public:
  virtual ~Event() = default;

  virtual bool reached() const = 0;
  // When it was reached, in seconds on a clock that all of a backend's streams share.
  virtual double time() const = 0;
};

// Every method returns at once, and all are thread-safe. After a failure a stream skips its work
// for good, but still reaches its events and calls its observers, so that nobody waits for ever.
// Destroying a stream waits for what is queued.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual std::shared_ptr<const Event> Record() = 0;
  // Holds later work back until `event`, of the same backend, is reached. If the event's stream
  // had failed by then, so does this one.
  virtual void Wait(std::shared_ptr<const Event> event) = 0;
  // Queues work that runs on the host.
  virtual void Launch(absl::AnyInvocable<absl::Status() &&> work) = 0;
  // Calls `observer` with the stream's status once earlier work is over. It must be quick.
  virtual void Notify(absl::AnyInvocable<void(const absl::Status&) &&> observer) = 0;
  // Fails the stream now, ahead of what is queued.
  virtual void Fail(absl::Status reason) = 0;

  // A caller's stream has no thread of ours behind it. Its Launch runs the work at once, its Notify
  // blocks, and it is for one thread at a time.
  virtual bool is_callers() const { return false; }
  // The failure so far, if that is known without waiting.
  virtual absl::Status Check() { return absl::OkStatus(); }
  // The stream for the transfers that go with this one's work, if it is not the backend's.
  virtual Stream* side() { return nullptr; }

  // A stream may start no further work between these, so that its thread is woken once for all
  // that is queued meanwhile. The caller must not wait for it then.
  virtual void BeginBatch() {}
  virtual void EndBatch() {}

  // Waits for all that is queued.
  absl::Status Finish() {
    std::promise<absl::Status> promise;
    std::future<absl::Status> finished = promise.get_future();
    Notify([promise = std::move(promise)](const absl::Status& status) mutable {
      promise.set_value(status);
    });
    return finished.get();
  }
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_RUNTIME_STREAM_H_

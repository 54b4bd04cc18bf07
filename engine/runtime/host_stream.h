#ifndef RINGFOLD_ENGINE_RUNTIME_HOST_STREAM_H_
#define RINGFOLD_ENGINE_RUNTIME_HOST_STREAM_H_

#include <deque>
#include <memory>
#include <thread>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "engine/runtime/stream.h"

namespace ringfold {

// What streams of host work have in common. Their events are of one kind.
class HostWork : public Stream {
 public:
  std::shared_ptr<const Event> Record() final;
  void Wait(std::shared_ptr<const Event> event) final;
  void Launch(absl::AnyInvocable<absl::Status() &&> work) final;
};

// A stream that is the calling thread, which saves a short run two wake-ups.
class InlineStream final : public HostWork {
 public:
  // `side` takes the transfers.
  explicit InlineStream(Stream& side) : side_(side) {}

  void Notify(absl::AnyInvocable<void(const absl::Status&) &&> observer) override {
    std::move(observer)(status_);
  }
  void Fail(absl::Status reason) override { status_.Update(std::move(reason)); }
  bool is_callers() const override { return true; }
  absl::Status Check() override { return status_; }
  Stream* side() override { return &side_; }

 private:
  Stream& side_;
  absl::Status status_;
};

// A stream that is one thread, which sleeps while there is nothing to do.
class HostStream final : public HostWork {
 public:
  // `name` is its thread's, for debuggers and profilers.
  explicit HostStream(const char* name = "stream");
  ~HostStream() override;

  void Notify(absl::AnyInvocable<void(const absl::Status&) &&> observer) override;
  void Fail(absl::Status reason) override;
  void BeginBatch() override;
  void EndBatch() override;

 private:
  void Run();

  absl::Mutex mutex_;
  std::deque<absl::AnyInvocable<void(const absl::Status&) &&>> queue_ ABSL_GUARDED_BY(mutex_);
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  int batches_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_RUNTIME_HOST_STREAM_H_

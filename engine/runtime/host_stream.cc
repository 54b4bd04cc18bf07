#include "engine/runtime/host_stream.h"

#include <utility>

#include "absl/synchronization/notification.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

class HostEvent final : public Event {
 public:
  bool reached() const override { return reached_.HasBeenNotified(); }
  double time() const override { return time_; }

  void Reach(const absl::Status& status) {
    status_ = status;
    time_ = Now();
    reached_.Notify();
  }
  absl::Status Await() const {
    reached_.WaitForNotification();
    return status_;
  }

 private:
  absl::Notification reached_;
  absl::Status status_;
  double time_ = 0;
};

}  // namespace

HostStream::HostStream(const char* name) : thread_(&HostStream::Run, this) {
  pthread_setname_np(thread_.native_handle(), name);
}

HostStream::~HostStream() {
  {
    const absl::MutexLock lock(mutex_);
    closing_ = true;
  }
  thread_.join();
}

std::shared_ptr<const Event> HostWork::Record() {
  auto event = std::make_shared<HostEvent>();
  Notify([event](const absl::Status& status) { event->Reach(status); });
  return event;
}

void HostWork::Wait(std::shared_ptr<const Event> event) {
  Launch([event = std::move(event)] { return static_cast<const HostEvent&>(*event).Await(); });
}

void HostWork::Launch(absl::AnyInvocable<absl::Status() &&> work) {
  Notify([this, work = std::move(work)](const absl::Status& status) mutable {
    if (!status.ok()) return;
    if (absl::Status result = std::move(work)(); !result.ok()) Fail(std::move(result));
  });
}

void HostStream::Notify(absl::AnyInvocable<void(const absl::Status&) &&> observer) {
  const absl::MutexLock lock(mutex_);
  queue_.push_back(std::move(observer));
}

void HostStream::Fail(absl::Status reason) {
  const absl::MutexLock lock(mutex_);
  status_.Update(std::move(reason));
}

void HostStream::BeginBatch() {
  const absl::MutexLock lock(mutex_);
  ++batches_;
}

void HostStream::EndBatch() {
  const absl::MutexLock lock(mutex_);
  --batches_;
}

void HostStream::Run() {
  const auto has_event = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return closing_ || (!queue_.empty() && batches_ == 0);
  };
  while (true) {
    absl::AnyInvocable<void(const absl::Status&) &&> task;
    absl::Status status;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&has_event));
      if (queue_.empty()) return;
      task = std::move(queue_.front());
      queue_.pop_front();
      status = status_;
    }
    std::move(task)(status);
  }
}

}  // namespace ringfold

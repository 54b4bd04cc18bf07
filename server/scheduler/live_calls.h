// The calls that are under way, for whoever wants to see or end them.

#ifndef RINGFOLD_SERVER_SCHEDULER_LIVE_CALLS_H_
#define RINGFOLD_SERVER_SCHEDULER_LIVE_CALLS_H_

#include <atomic>
#include <list>
#include <string>
#include <string_view>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "server/transfer/call.h"

namespace ringfold {

// An operator sees and ends every call, and any other only those of its credential.
struct Viewer {
  std::string credential;
  bool is_operator = false;
};

// Thread-safe.
class LiveCalls {
 public:
  // Stands for a call, which is listed for as long as this lives.
  class Entry final : public Call {
   public:
    // All these must outlive it.
    struct Names {
      std::string_view id, method, label, credential;
    };
    Entry(LiveCalls& all, Call& call, Names names);
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() override;

    absl::Status Check() const override;
    void Enter(v1::CallPhase phase, int64_t bytes) override {
      phase_.store(phase, std::memory_order_relaxed);
      bytes_.store(bytes, std::memory_order_relaxed);
    }

    absl::StatusOr<std::optional<v1::Chunk>> Read(KeepWaiting k) override;
    absl::Status Write(v1::Chunk chunk, KeepWaiting k) override;
    absl::Status Expect(const v1::ResultHeader& header) override { return call_.Expect(header); }
    void Report(double fraction) override { call_.Report(fraction); }
    bool has_ended() const override { return call_.has_ended(); }
    absl::Status FreeSlot(KeepWaiting k) override { return call_.FreeSlot(k); }
    absl::Status Place(const v1::Placement& placement, KeepWaiting k) override {
      return call_.Place(placement, k);
    }
    absl::Status Flush(KeepWaiting k) override { return call_.Flush(k); }
    void NoteMoved(int64_t bytes) override { call_.NoteMoved(bytes); }

   private:
    friend class LiveCalls;

    bool IsSeenBy(const Viewer& viewer) const {
      return viewer.is_operator || viewer.credential == names_.credential;
    }

    LiveCalls& all_;
    Call& call_;
    const Names names_;
    const double start_;
    std::list<Entry*>::iterator place_;
    std::atomic<v1::CallPhase> phase_ = v1::CALL_PHASE_PLAN;
    std::atomic<int64_t> bytes_ = 0;
    std::atomic<bool> is_cancelled_ = false;
  };

  bool empty() const;
  // Oldest first.
  void Describe(const Viewer& viewer, v1::GetStatusResponse& status) const;
  // Does not wait for the call to end. Another's call is NOT_FOUND, like one that is over.
  absl::Status Cancel(const Viewer& viewer, std::string_view id);

 private:
  mutable absl::Mutex mutex_;
  std::list<Entry*> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_LIVE_CALLS_H_

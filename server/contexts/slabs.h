#ifndef RINGFOLD_SERVER_CONTEXTS_SLABS_H_
#define RINGFOLD_SERVER_CONTEXTS_SLABS_H_

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "server/contexts/free_ranges.h"
#include "server/scheduler/scheduler.h"

namespace ringfold {

// What lies where in the workers' slabs. The workers keep no account of their own, so one that
// comes back with its slab, under any rank, has all its pages again. Thread-safe.
class Slabs {
  struct Space;

 public:
  // It holds its range until it is destroyed, and Flush is called.
  class Page {
   public:
    Page(Slabs& slabs, std::shared_ptr<Space> space, Range range, int64_t bytes)
        : slabs_(slabs),
          space_(std::move(space)),
          range_(range),
          bytes_(bytes),
          serial_(slabs.serials_++) {}
    Page(const Page&) = delete;
    Page& operator=(const Page&) = delete;
    ~Page();

    // In the present epoch. It is -1 once the slab is gone.
    int rank() const;
    // As in ContextPages.
    int64_t Id(int world) const;
    int64_t offset() const { return range_.begin; }
    int64_t bytes() const { return bytes_; }
    // No other page has had it.
    int64_t serial() const { return serial_; }

    // Call it before some of its bytes are written. They must not leave a gap.
    void NoteWrite(Range written) {
      if (written.begin < std::exchange(filled_, written.end)) ++rewrites_;
    }
    int64_t filled() const { return filled_; }
    // While this stays the same, so do the bytes that have been written.
    int64_t rewrites() const { return rewrites_; }

    bool is_kept() const { return is_kept_; }
    // Call it once admission has kept its bytes. They are given back when it is destroyed.
    void Keep();

   private:
    Slabs& slabs_;
    const std::shared_ptr<Space> space_;
    const Range range_;
    const int64_t bytes_, serial_;
    int64_t filled_ = 0;
    std::atomic<int64_t> rewrites_ = 0;
    bool is_kept_ = false;
  };

  // Call it for each epoch, while no step is under way. Returns whether a slab has gone.
  bool Adopt(const std::shared_ptr<Scheduler>& scheduler);

  absl::StatusOr<std::shared_ptr<Page>> NewPage(int rank, int64_t bytes);
  // Frees the pages that were destroyed. Each worker hears of its own in one message.
  void Flush();

 private:
  struct Space {
    Space(std::string name, int64_t bytes) : name(std::move(name)), free(bytes) {}

    const std::string name;
    std::atomic<int> rank = -1;
    // The mutex guards the rest.
    FreeRanges free;
    int64_t kept_bytes = 0;
    std::vector<Range> released;
    int64_t released_bytes = 0;
  };

  std::atomic<int64_t> serials_ = 0;
  absl::Mutex mutex_;
  std::weak_ptr<Scheduler> scheduler_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Space>> by_rank_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Space>> unflushed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_SLABS_H_

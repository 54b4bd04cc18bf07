#ifndef RINGFOLD_SERVER_SCHEDULER_ADMISSION_H_
#define RINGFOLD_SERVER_SCHEDULER_ADMISSION_H_

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/common/await.h"

namespace ringfold {

// Admits requests by the bytes that they need on each rank, in the order that they come. A request
// may pass the first that waits only in room which that one will not need. So a large request
// behind a slow one holds up no small ones, and they cannot starve it. Thread-safe.
class Admission {
  struct Entry;

 public:
  struct Load {
    int running = 0;
    int waiting = 0;
    std::vector<int64_t> reserved, kept;  // By rank.
  };

  // Holds its bytes until it is destroyed, which must be before the Admission is.
  using Reservation = std::shared_ptr<Entry>;

  // `limit` is in bytes, for each rank.
  Admission(int world, int64_t limit, int max_waiting)
      : limit_(limit), max_waiting_(max_waiting), reserved_(world), pledged_(world), kept_(world) {}

  // Waits until `bytes`, by rank, can be reserved, and `pages` more, which are for contexts. Fails
  // with RESOURCE_EXHAUSTED if the queue is full, or if they do not fit beside what is kept.
  absl::StatusOr<Reservation> Reserve(std::vector<int64_t> bytes, KeepWaiting keep_waiting,
                                      std::vector<int64_t> pages = {});
  // Refuses early what Reserve would. Contexts leave a tenth of the limit to the requests.
  absl::Status CheckPages(int rank, int64_t bytes) const;

  // Makes a reservation's pages outlast it, until they are given back. So only a step that has
  // succeeded can cause another request to be refused.
  void Keep(const Reservation& reservation);
  // Counts pages of an earlier epoch as kept.
  void Inherit(int rank, int64_t bytes) { GiveBack(rank, -bytes); }
  void GiveBack(int rank, int64_t bytes);

  Load load() const;

 private:
  struct Entry {
    std::vector<int64_t> bytes, pages;  // The first include the second.
    bool admitted = false;
  };

  void Remove(std::list<Entry>::iterator entry);
  // Whether `wanted` fits beside `taken`, and what is kept.
  bool Fits(const std::vector<int64_t>& wanted, const std::vector<int64_t>& taken) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  bool PagesFit(const std::vector<int64_t>& wanted, const std::vector<int64_t>& taken) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  int64_t RoomForPages(size_t rank) const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return limit_ - limit_ / 10 - kept_[rank];
  }
  void AdmitWhatFits() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t limit_;
  const int max_waiting_;
  mutable absl::Mutex mutex_;
  std::list<Entry> entries_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  std::vector<int64_t> reserved_ ABSL_GUARDED_BY(mutex_);
  std::vector<int64_t> pledged_ ABSL_GUARDED_BY(mutex_);  // The pages among those.
  std::vector<int64_t> kept_ ABSL_GUARDED_BY(mutex_);
  int waiting_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A step's new pages.
struct Growth {
  std::vector<int64_t> bytes;          // By rank.
  Admission::Reservation reservation;  // Once the step is admitted.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_ADMISSION_H_

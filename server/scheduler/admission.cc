#include "server/scheduler/admission.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

void Add(const std::vector<int64_t>& bytes, int sign, std::vector<int64_t>& sum) {
  for (size_t rank = 0; rank < bytes.size(); ++rank) sum[rank] += sign * bytes[rank];
}

absl::Status Full(int64_t limit) {
  return absl::ResourceExhaustedError(absl::StrCat(
      "the memory for contexts is full: a worker may hold ", FormatBytes(limit - limit / 10),
      ", and this would take one past that. Nothing was appended or evicted"));
}

}  // namespace

absl::StatusOr<Admission::Reservation> Admission::Reserve(std::vector<int64_t> bytes,
                                                          KeepWaiting keep_waiting,
                                                          std::vector<int64_t> pages) {
  Add(pages, 1, bytes);
  Reservation reservation;  // Before the lock, which its destructor takes.
  const absl::MutexLock lock(mutex_);
  const auto entry = entries_.insert(entries_.end(), {std::move(bytes), std::move(pages)});
  ++waiting_;
  reservation.reset(&*entry, [this, entry](Entry*) { Remove(entry); });
  AdmitWhatFits();
  if (!entry->admitted && waiting_ > max_waiting_) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the queue is full: ", max_waiting_, " requests are waiting for memory"));
  }
  const std::vector<int64_t> nothing(reserved_.size());
  const auto is_decided = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return entry->admitted || !Fits(entry->bytes, nothing) || !PagesFit(entry->pages, nothing);
  };
  RETURN_IF_ERROR(Await(mutex_, is_decided, keep_waiting));
  if (entry->admitted) return reservation;
  if (!PagesFit(entry->pages, nothing)) return Full(limit_);
  return absl::ResourceExhaustedError(
      absl::StrCat("the request needs up to ", FormatBytes(std::ranges::max(entry->bytes)),
                   " on a worker, and contexts hold up to ", FormatBytes(std::ranges::max(kept_)),
                   " of the limit of ", FormatBytes(limit_)));
}

absl::Status Admission::CheckPages(int rank, int64_t bytes) const {
  const absl::MutexLock lock(mutex_);
  return bytes <= RoomForPages(rank) ? absl::OkStatus() : Full(limit_);
}

void Admission::Keep(const Reservation& reservation) {
  const absl::MutexLock lock(mutex_);
  const std::vector<int64_t> pages = std::exchange(reservation->pages, {});
  for (std::vector<int64_t>* from : {&reservation->bytes, &reserved_, &pledged_})
    Add(pages, -1, *from);
  Add(pages, 1, kept_);
}

void Admission::GiveBack(int rank, int64_t bytes) {
  const absl::MutexLock lock(mutex_);
  kept_[rank] -= bytes;
  AdmitWhatFits();
}

bool Admission::Fits(const std::vector<int64_t>& wanted, const std::vector<int64_t>& taken) const {
  for (size_t rank = 0; rank < wanted.size(); ++rank) {
    if (wanted[rank] > limit_ - kept_[rank] - taken[rank]) return false;
  }
  return true;
}

bool Admission::PagesFit(const std::vector<int64_t>& wanted,
                         const std::vector<int64_t>& taken) const {
  for (size_t rank = 0; rank < wanted.size(); ++rank) {
    if (wanted[rank] > RoomForPages(rank) - taken[rank]) return false;
  }
  return true;
}

Admission::Load Admission::load() const {
  const absl::MutexLock lock(mutex_);
  return {static_cast<int>(entries_.size()) - waiting_, waiting_, reserved_, kept_};
}

void Admission::Remove(std::list<Entry>::iterator entry) {
  const absl::MutexLock lock(mutex_);
  if (entry->admitted) {
    Add(entry->bytes, -1, reserved_);
    Add(entry->pages, -1, pledged_);
  } else {
    --waiting_;
  }
  entries_.erase(entry);
  AdmitWhatFits();
}

void Admission::AdmitWhatFits() {
  // What will be reserved once the first that waits is let in, at the latest: its own bytes, and
  // those of the requests that passed it.
  std::vector<int64_t> promised;
  for (auto entry = entries_.begin(); entry != entries_.end() && waiting_ > 0; ++entry) {
    if (entry->admitted) continue;
    if (Fits(entry->bytes, reserved_) && PagesFit(entry->pages, pledged_) &&
        (promised.empty() || Fits(entry->bytes, promised))) {
      entry->admitted = true;
      --waiting_;
      Add(entry->bytes, 1, reserved_);
      Add(entry->pages, 1, pledged_);
      if (!promised.empty()) Add(entry->bytes, 1, promised);
    } else if (promised.empty()) {
      promised = entry->bytes;
      for (auto later = std::next(entry); later != entries_.end(); ++later) {
        if (later->admitted) Add(later->bytes, 1, promised);
      }
    }
  }
}

}  // namespace ringfold

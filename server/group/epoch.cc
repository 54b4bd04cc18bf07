#include "server/group/epoch.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace ringfold {

void Epoch::Observe(const std::shared_ptr<Observer>& observer) {
  absl::ReleasableMutexLock lock(mutex_);
  observer_ = observer;
  const absl::Status status = status_;
  lock.Release();
  if (!status.ok()) observer->Abort(status);
}

void Epoch::OnSliceDone(int rank, const rpc::SliceDone& done) {
  absl::ReleasableMutexLock lock(mutex_);
  const std::shared_ptr<Observer> observer = observer_;
  lock.Release();
  if (observer) observer->OnSliceDone(rank, done);
}

int Epoch::RankOf(const Member& member) const {
  for (int rank = 0; rank < world(); ++rank) {
    if (members_[rank].get() == &member) return rank;
  }
  return -1;
}

absl::Status Epoch::Abort(const absl::Status& reason) {
  absl::ReleasableMutexLock lock(mutex_);
  if (!status_.ok()) return status_;
  status_ = reason;
  const std::shared_ptr<Observer> observer = observer_;
  lock.Release();
  if (observer) observer->Abort(reason);
  for (const auto& member : members_) member->Dismiss();
  return reason;
}

absl::Status Epoch::Blame(const std::vector<int>& ranks, std::string_view what) {
  return Abort(absl::UnavailableError(absl::StrCat(Name(ranks), " ", what)));
}

std::string Epoch::Name(const std::vector<int>& ranks) const {
  constexpr size_t kMostNamed = 8;
  std::string names;
  for (size_t i = 0; i < std::min(ranks.size(), kMostNamed); ++i) {
    const rpc::Hello& hello = member(ranks[i]).hello();
    absl::StrAppend(&names, i > 0 ? ", " : "", "rank ", ranks[i], " (", hello.host(), ", pid ",
                    hello.pid(), ")");
  }
  if (ranks.size() > kMostNamed)
    absl::StrAppend(&names, " and ", ranks.size() - kMostNamed, " more");
  return names;
}

absl::Status Epoch::status() const {
  const absl::MutexLock lock(mutex_);
  return status_;
}

}  // namespace ringfold

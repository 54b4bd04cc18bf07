#include "server/group/progress_watch.h"

namespace ringfold {

void ProgressWatch::Hear(int rank, int64_t activity, std::optional<int64_t> slice, double now) {
  const Rank event{activity, slice};
  if (event != ranks_[rank]) last_progress_ = now;
  ranks_[rank] = event;
}

std::vector<int> ProgressWatch::StuckSince(double time) const {
  std::vector<int> stuck;
  for (int rank = 0; rank < std::ssize(ranks_) && last_progress_ < time; ++rank) {
    const std::optional<int64_t>& slice = ranks_[rank].slice;
    if (!slice) continue;
    if (!stuck.empty() && slice < ranks_[stuck.front()].slice) stuck.clear();
    if (stuck.empty() || slice == ranks_[stuck.front()].slice) stuck.push_back(rank);
  }
  return stuck;
}

}  // namespace ringfold

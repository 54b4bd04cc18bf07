#include "server/coordinator/epoch.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"

namespace ringfold {

Epoch::Epoch(int64_t id, std::vector<std::shared_ptr<Member>> members)
    : id_(id),
      members_(std::move(members)),
      sequencer_(world(), [this](int rank, rpc::RunSlice slice) {
        rpc::JoinResponse order;
        order.set_epoch(id_);
        *order.mutable_run_slice() = std::move(slice);
        member(rank).Send(std::move(order));
      }) {}

int Epoch::RankOf(const Member& member) const {
  for (int rank = 0; rank < world(); ++rank) {
    if (members_[rank].get() == &member) return rank;
  }
  return -1;
}

absl::Status Epoch::Abort(const absl::Status& reason) {
  {
    const absl::MutexLock lock(mutex_);
    if (!status_.ok()) return status_;
    status_ = reason;
  }
  sequencer_.Abort(reason);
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

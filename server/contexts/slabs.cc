#include "server/contexts/slabs.h"

#include <algorithm>

#include "engine/base/util.h"
#include "engine/runtime/slab.h"

namespace ringfold {
namespace {

void Add(Range gap, rpc::JoinResponse& order) {
  order.mutable_unused()->add_bounds(gap.begin);
  order.mutable_unused()->add_bounds(gap.end);
}

void Send(const Scheduler& scheduler, int rank, rpc::JoinResponse order) {
  order.set_epoch(scheduler.epoch->id());
  if (order.has_unused()) scheduler.epoch->member(rank).Send(std::move(order));
}

}  // namespace

Slabs::Page::~Page() {
  const absl::MutexLock lock(slabs_.mutex_);
  if (space_->released.empty()) slabs_.unflushed_.push_back(space_);
  space_->released.push_back(range_);
  if (is_kept_) space_->released_bytes += bytes_;
}

int Slabs::Page::rank() const { return space_->rank; }

int64_t Slabs::Page::Id(int world) const {
  return range_.begin / Slab::kAlignment * world + rank();
}

void Slabs::Page::Keep() {
  const absl::MutexLock lock(slabs_.mutex_);
  space_->kept_bytes += bytes_;
  is_kept_ = true;
}

bool Slabs::Adopt(const std::shared_ptr<Scheduler>& scheduler) {
  const absl::MutexLock lock(mutex_);
  scheduler_ = scheduler;
  std::vector<std::shared_ptr<Space>> former = std::exchange(by_rank_, {});
  for (int rank = 0; rank < scheduler->epoch->world(); ++rank) {
    const rpc::Hello& hello = scheduler->epoch->member(rank).hello();
    const auto known = std::ranges::find_if(former, [&](const std::shared_ptr<Space>& space) {
      return space && !space->name.empty() && space->name == hello.slab();
    });
    Space& space = *by_rank_.emplace_back(
        known != former.end()
            ? std::exchange(*known, nullptr)
            : std::make_shared<Space>(hello.slab(), Slab::SpaceFor(hello.memory_bytes())));
    space.rank = rank;
    scheduler->admission.Inherit(rank, space.kept_bytes);
    // It may hold what was freed between the epochs, or the pages of another coordinator.
    rpc::JoinResponse order;
    for (const auto [begin, end] : space.free.gaps()) Add({begin, end}, order);
    Send(*scheduler, rank, std::move(order));
  }
  std::erase(former, nullptr);
  for (const std::shared_ptr<Space>& gone : former) gone->rank = -1;
  return !former.empty();
}

absl::StatusOr<std::shared_ptr<Slabs::Page>> Slabs::NewPage(int rank, int64_t bytes) {
  const absl::MutexLock lock(mutex_);
  const std::optional<Range> range = by_rank_[rank]->free.Take(RoundUp(bytes, Slab::kAlignment));
  if (range) return std::make_shared<Page>(*this, by_rank_[rank], *range, bytes);
  return absl::ResourceExhaustedError(
      absl::StrCat("the memory for contexts is full: rank ", rank, " has no gap of ",
                   FormatBytes(bytes), " between its pages. Nothing was appended or evicted"));
}

// A worker must hear that a range is unused before a slice uses it again, hence the one lock.
void Slabs::Flush() {
  const absl::MutexLock lock(mutex_);
  const std::shared_ptr<Scheduler> scheduler = unflushed_.empty() ? nullptr : scheduler_.lock();
  for (const std::shared_ptr<Space>& space : std::exchange(unflushed_, {})) {
    std::vector<Range> released = std::exchange(space->released, {});
    const int64_t bytes = std::exchange(space->released_bytes, 0);
    std::ranges::sort(released, {}, &Range::begin);
    for (const Range range : released) space->free.Give(range);
    space->kept_bytes -= bytes;
    if (!scheduler || space->rank < 0) continue;
    rpc::JoinResponse order;
    Range gap;
    for (const Range range : released) {
      if (!gap.Contains(range)) Add(gap = space->free.GapAt(range.begin), order);
    }
    Send(*scheduler, space->rank, std::move(order));
    scheduler->admission.GiveBack(space->rank, bytes);
  }
}

}  // namespace ringfold

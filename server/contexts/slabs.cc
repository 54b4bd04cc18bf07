#include "server/contexts/slabs.h"

#include <algorithm>
#include <optional>
#include <tuple>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/runtime/slab.h"
#include "server/common/secrets.h"

namespace ringfold {
namespace {

constexpr int64_t kVaultBytes = int64_t{1} << 60;  // Its files are sparse.

Holder::Space& SpaceOf(Holder& holder, Slabs::Role role) {
  return role == Slabs::kHome ? holder.slab : holder.vault;
}

bool Counts(const Holder& holder, Slabs::Role role) {
  return role == Slabs::kHome || holder.admits_copies;
}

void TellUnused(const Epoch& epoch, const Site& site, Slabs::Role role,
                std::span<const Range> gaps) {
  if (gaps.empty()) return;
  rpc::JoinResponse order;
  order.set_epoch(epoch.id());
  rpc::Unused& unused = *order.mutable_unused();
  unused.set_is_in_vault(role != Slabs::kHome);
  for (const Range gap : gaps) {
    unused.add_bounds(gap.begin);
    unused.add_bounds(gap.end);
  }
  if (site.folder != nullptr) return site.folder->Free(unused);
  epoch.member(site.rank).Send(std::move(order));
}

}  // namespace

Slabs::Page::~Page() {
  const absl::MutexLock lock(slabs_.mutex_);
  for (const Role role : kRoles) {
    if (!Has(role)) continue;
    SpaceOf(*holders_[role], role).released.push_back(RangeAt(offsets_[role]));
    if (is_kept_ && Counts(*holders_[role], role)) holders_[role]->released_bytes += bytes_;
    slabs_.has_released_ = true;
  }
}

Range Slabs::Page::RangeAt(int64_t offset) const {
  return {offset, offset + RoundUp(bytes_, Slab::kAlignment)};
}

int64_t Slabs::Page::Id(int world) const {
  return offsets_[kHome] / Slab::kAlignment * world + rank();
}

std::array<Slabs::Place, Slabs::kRoles.size()> Slabs::Page::Locate() const {
  const absl::MutexLock lock(slabs_.mutex_);
  std::array<Place, kRoles.size()> places;
  for (const Role role : kRoles) {
    if (Has(role)) places[role] = {holders_[role]->site, offsets_[role]};
  }
  return places;
}

void Slabs::Page::Keep() {
  const absl::MutexLock lock(slabs_.mutex_);
  for (const Role role : kRoles) {
    if (Has(role) && Counts(*holders_[role], role)) holders_[role]->kept_bytes += bytes_;
  }
  is_kept_ = true;
}

bool Slabs::Page::Claim(Role role, Holder& holder, int64_t offset) {
  const absl::MutexLock lock(slabs_.mutex_);
  if (Has(role) || offset < 0 || offset > kVaultBytes ||
      !SpaceOf(holder, role).free.TakeAt(RangeAt(offset)))
    return false;
  holders_[role] = &holder;
  offsets_[role] = offset;
  return true;
}

void Slabs::Page::Exchange(Role role, Page& twin) {
  const absl::MutexLock lock(slabs_.mutex_);
  std::swap(holders_[role], twin.holders_[role]);
  std::swap(offsets_[role], twin.offsets_[role]);
}

Holder& Slabs::Choose(Role role, const Holder* other, int64_t bytes, const Admission& admission,
                      const Growth& growth) const {
  return **std::ranges::min_element(
      std::span(holders_).first(growth.bytes.size()), {}, [&](const Holder* holder) {
        const int64_t pending = growth.bytes[holder->site.rank];
        const bool counts = Counts(*holder, role);
        const bool has_room = counts ? admission.CheckPages(holder->site.rank, pending + bytes).ok()
                                     : holder->vault.free.CanTake(bytes);
        return std::tuple(other != nullptr && holder->EndsWith(*other), !has_room,
                          other != nullptr && holder->host == other->host,
                          counts ? holder->kept_bytes + pending : -holder->vault.free.size());
      });
}

absl::Status Slabs::Put(Page& page, Role role, Holder& holder, const Admission& admission,
                        Growth& growth) {
  const int rank = holder.site.rank;
  if (Counts(holder, role))
    RETURN_IF_ERROR(admission.CheckPages(rank, growth.bytes[rank] += page.bytes()));
  const std::optional<Range> range = SpaceOf(holder, role).free.Take(page.RangeAt(0).size());
  if (!range) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the memory for contexts is full: rank ", rank, " has no gap of ",
                     FormatBytes(page.bytes()),
                     role == kHome ? " between its pages" : " in its host's RAM for a copy",
                     ". Nothing was appended or evicted"));
  }
  page.holders_[role] = &holder;
  page.offsets_[role] = range->begin;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Slabs::Page>> Slabs::NewPage(int rank, int64_t bytes,
                                                            const Admission& admission,
                                                            Growth& growth) {
  auto page = std::make_shared<Page>(*this, bytes);  // Before the lock, which its destructor takes.
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(Put(*page, kHome, *holders_[rank], admission, growth));
  if (Wants(kPeer)) {
    Holder& peer = Choose(kPeer, holders_[rank], bytes, admission, growth);
    RETURN_IF_ERROR(Put(*page, kPeer, peer, admission, growth));
  }
  if (Wants(kFolder)) RETURN_IF_ERROR(Put(*page, kFolder, *holders_.back(), admission, growth));
  return page;
}

absl::StatusOr<std::shared_ptr<Slabs::Page>> Slabs::NewTwin(const Page& page, Role role,
                                                            Admission& admission) {
  auto twin = std::make_shared<Page>(*this, page.bytes());
  Growth growth{std::vector<int64_t>(holders_.size() - (Wants(kFolder) ? 1 : 0))};
  if (const absl::MutexLock lock(mutex_); role == kFolder) {
    RETURN_IF_ERROR(Put(*twin, role, *holders_.back(), admission, growth));
  } else {
    const Role other = role == kHome ? kPeer : kHome;
    Holder& holder = Choose(role, page.Has(other) ? page.holders_[other] : nullptr, page.bytes(),
                            admission, growth);
    RETURN_IF_ERROR(Put(*twin, role, holder, admission, growth));
    if (Counts(holder, role)) admission.Inherit(holder.site.rank, page.bytes());
  }
  twin->Keep();
  return twin;
}

// A worker must hear that a range is unused before a slice uses it again, hence the one lock.
void Slabs::Flush() {
  const absl::MutexLock lock(mutex_);
  const std::shared_ptr<Scheduler> scheduler = has_released_ ? settled_.lock() : nullptr;
  if (!scheduler || !scheduler->epoch->status().ok()) return;
  has_released_ = false;
  for (Holder* holder : holders_) {
    for (const Role role : {kHome, kPeer}) {
      Holder::Space& space = SpaceOf(*holder, role);
      std::vector<Range> released = std::exchange(space.released, {}), gaps;
      std::ranges::sort(released, {}, &Range::begin);
      for (const Range range : released) space.free.Give(range);
      for (const Range range : released) {
        if (gaps.empty() || !gaps.back().Contains(range))
          gaps.push_back(space.free.GapAt(range.begin));
      }
      TellUnused(*scheduler->epoch, holder->site, role, gaps);
    }
    const int64_t bytes = std::exchange(holder->released_bytes, 0);
    holder->kept_bytes -= bytes;
    if (bytes > 0) scheduler->admission.GiveBack(holder->site.rank, bytes);
  }
}

std::vector<Site> Slabs::SitesIn(const Epoch& epoch) const {
  std::vector<Site> sites(epoch.world());
  for (int rank = 0; rank < epoch.world(); ++rank) sites[rank].rank = rank;
  if (Wants(kFolder)) sites.push_back({.folder = options_.folder});
  return sites;
}

bool Slabs::Enrol(const Epoch& epoch, std::span<const std::string> stamps) {
  const absl::MutexLock lock(mutex_);
  settled_.reset();
  std::vector<Holder*> former = std::exchange(holders_, {});
  for (const Site& site : SitesIn(epoch)) {
    const Member* member = site.rank < 0 ? nullptr : &epoch.member(site.rank);
    const std::string &name = member != nullptr ? member->hello().slab() : options_.folder_name,
                      &stamp = stamps[holders_.size()];
    const auto known = std::ranges::find_if(former, [&](const Holder* x) {
      return x != nullptr && !name.empty() && x->name == name &&
             (x->stamp == stamp || x->next_stamp == stamp);
    });
    Holder& holder = *holders_.emplace_back(
        known != former.end()
            ? std::exchange(*known, nullptr)
            : &all_.emplace_back(Holder{.name = name, .vault = {FreeRanges(kVaultBytes)}}));
    if (known == former.end() && member != nullptr) {
      holder.host = member->hello().host();
      holder.supervisor = member->hello().supervisor_pid();
      holder.is_remote = !member->is_local();
      holder.slab.free = FreeRanges(Slab::SpaceFor(member->hello().memory_bytes()));
      holder.admits_copies = member->hello().copy_bytes() == 0;
      if (!holder.admits_copies) holder.vault.free = FreeRanges(member->hello().copy_bytes());
    }
    holder.site = site;
    holder.stamp = stamp;
    holder.next_stamp = RandomHex(16);
  }
  has_peers_ = options_.has_copies &&
               !std::ranges::all_of(std::span(holders_).first(epoch.world()),
                                    [&](const Holder* x) { return x->EndsWith(*holders_[0]); });
  std::erase(former, nullptr);
  for (Holder* gone : former) *gone = Holder();
  return !std::ranges::all_of(holders_, &Holder::is_own);
}

std::vector<Site> Slabs::Keepers() const {
  const auto local =
      std::ranges::find_if(holders_, [](const Holder* holder) { return !holder->is_remote; });
  const Holder* furthest = std::ranges::max(holders_, {}, [&](const Holder* holder) {
    return std::pair(holder->is_remote, local != holders_.end() && holder->host != (*local)->host);
  });
  std::vector<Site> keepers;
  if (options_.has_copies && furthest->is_remote) keepers.push_back(furthest->site);
  if (Wants(kFolder)) keepers.push_back(holders_.back()->site);
  return keepers;
}

// A holder may have what was freed between the epochs, or the pages of another coordinator.
void Slabs::Announce(Scheduler& scheduler) {
  const absl::MutexLock lock(mutex_);
  for (Holder* holder : holders_) {
    if (holder->site.rank >= 0) scheduler.admission.Inherit(holder->site.rank, holder->kept_bytes);
    for (const Role role : {kHome, kPeer}) {
      std::vector<Range> gaps;
      for (const auto [begin, end] : SpaceOf(*holder, role).free.gaps())
        gaps.push_back({begin, end});
      TellUnused(*scheduler.epoch, holder->site, role, gaps);
    }
  }
}

bool Slabs::Wants(Role role) const {
  return role == kHome || (role == kPeer ? has_peers_ : options_.folder != nullptr);
}

void Slabs::Settle(const std::shared_ptr<Scheduler>& scheduler) {
  {
    const absl::MutexLock lock(mutex_);
    settled_ = scheduler;
  }
  Flush();
}

}  // namespace ringfold

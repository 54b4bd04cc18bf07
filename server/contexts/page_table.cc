#include "server/contexts/page_table.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {

// The pages that no table has any more. Each worker hears of its own in one message. Thread-safe.
class PageTable::Releases {
 public:
  explicit Releases(const std::shared_ptr<Scheduler>& scheduler) : scheduler_(scheduler) {}

  void Add(int rank, int64_t id, int64_t kept_bytes) {
    const absl::MutexLock lock(mutex_);
    auto& [order, bytes] = by_rank_[rank];
    order.mutable_free_pages()->add_ids(id);
    bytes += kept_bytes;
  }

  void Flush() {
    const absl::MutexLock lock(mutex_);
    const std::shared_ptr<Scheduler> scheduler = by_rank_.empty() ? nullptr : scheduler_.lock();
    for (auto& [rank, released] : std::exchange(by_rank_, {})) {
      if (!scheduler) return;  // They went with their epoch.
      released.first.set_epoch(scheduler->epoch->id());
      scheduler->epoch->member(rank).Send(std::move(released.first));
      scheduler->admission.GiveBack(rank, released.second);
    }
  }

 private:
  const std::weak_ptr<Scheduler> scheduler_;
  absl::Mutex mutex_;
  std::map<int, std::pair<rpc::JoinResponse, int64_t>> by_rank_ ABSL_GUARDED_BY(mutex_);
};

struct PageTable::Page {
  Page(Releases& releases, int rank, int world)
      : releases(releases), id(NextSerial() * world + rank), rank(rank) {}
  Page(const Page&) = delete;
  Page& operator=(const Page&) = delete;
  ~Page() { releases.Add(rank, id, kept_bytes); }

  static int64_t NextSerial() {
    static std::atomic<int64_t> serial = 0;
    return serial++;
  }

  Releases& releases;
  const int64_t id;
  const int rank;
  int64_t kept_bytes = 0;
};

PageTable::PageTable(const std::shared_ptr<Scheduler>& scheduler, int64_t page_tokens,
                     int64_t token_bytes)
    : releases_(std::make_shared<Releases>(scheduler)),
      page_tokens_(page_tokens),
      page_bytes_(page_tokens * token_bytes) {}

PageTable::~PageTable() {
  leaves_.clear();
  if (releases_) releases_->Flush();
}

int64_t PageTable::end_page() const { return CeilDiv(length_, page_tokens_); }

int64_t PageTable::bytes() const { return (end_page() - first_page_) * page_bytes_; }

const std::shared_ptr<PageTable::Page>& PageTable::At(int64_t page) const {
  return (*leaves_[LeafOf(page)])[page % kLeafPages];
}

PageTable::Leaf& PageTable::OwnLeaf(int64_t page) {
  if (LeafOf(page) == std::ssize(leaves_))
    leaves_.push_back(std::make_shared<Leaf>(page % kLeafPages));
  std::shared_ptr<Leaf>& leaf = leaves_[LeafOf(page)];
  if (leaf.use_count() > 1) leaf = std::make_shared<Leaf>(*leaf);
  return *leaf;
}

PageTable PageTable::Prefix(int64_t length) const {
  PageTable prefix = *this;
  prefix.length_ = length;
  if (length == 0) prefix.first_page_ = 0;
  const int64_t last = prefix.end_page() - 1;
  prefix.leaves_.resize(last < prefix.first_page_ ? 0 : LeafOf(last) + 1);
  if (!prefix.leaves_.empty() && last + 1 < end_page())
    prefix.OwnLeaf(last).resize(last % kLeafPages + 1);
  return prefix;
}

// Each turn of as many pages as there are ranks goes to all of them, so that the context's work is
// even, and to the emptiest first.
int PageTable::RankFor(int64_t page, const std::vector<int64_t>& kept, const Growth& growth) const {
  std::vector<std::pair<bool, int64_t>> loads;
  loads.reserve(kept.size());
  for (const int64_t bytes : kept) loads.emplace_back(false, bytes + growth.bytes[loads.size()]);
  for (int64_t i = std::max(first_page_, page - page % std::ssize(kept)); i < page; ++i)
    loads[At(i)->rank].first = true;
  return static_cast<int>(std::ranges::min_element(loads) - loads.begin());
}

absl::StatusOr<PageTable> PageTable::Extended(int64_t length, int64_t appended, int64_t first_used,
                                              Scheduler& scheduler, Growth& growth,
                                              rpc::ContextPages& order) const {
  const int64_t last = length / page_tokens_, end = CeilDiv(length + appended, page_tokens_);
  if (end - first_page_ > kMostPages)
    return Invalid("the context would have ", end - first_page_, " pages of ", page_tokens_,
                   " tokens; the limit is ", kMostPages);
  // A page that is partly filled and shared is the only thing that an append ever copies.
  const bool copies = appended > 0 && length % page_tokens_ != 0 &&
                      (leaves_[LeafOf(last)].use_count() > 1 || At(last).use_count() > 1);
  PageTable next = Prefix(length);
  const int64_t first_new = copies ? last : next.end_page();
  const std::vector<int64_t> kept =
      first_new < end ? scheduler.admission.load().kept : std::vector<int64_t>();
  for (int64_t page = first_new; page < end; ++page) {
    const int rank = copies && page == last ? At(last)->rank : next.RankFor(page, kept, growth);
    RETURN_IF_ERROR(scheduler.admission.CheckPages(rank, growth.bytes[rank] += page_bytes_));
    Leaf& leaf = next.OwnLeaf(page);
    leaf.resize(page % kLeafPages);
    leaf.push_back(std::make_shared<Page>(*releases_, rank, scheduler.epoch->world()));
  }
  next.length_ += appended;

  order.set_length(length);
  order.set_page_tokens(page_tokens_);
  order.set_skipped(first_used < next.length_ ? first_used / page_tokens_ : end);
  order.set_first_new(first_new - order.skipped());
  if (copies) order.set_copy_of(At(last)->id);
  for (int64_t page = order.skipped(); page < end; ++page) order.add_pages(next.At(page)->id);
  return next;
}

void PageTable::KeepNewPages() {
  for (int64_t page = end_page() - 1; page >= first_page_ && At(page)->kept_bytes == 0; --page)
    At(page)->kept_bytes = page_bytes_;
}

void PageTable::EvictBefore(int64_t token) {
  const int64_t first = token / page_tokens_;
  if (first <= first_page_) return;
  leaves_.erase(leaves_.begin(),
                first < end_page() ? leaves_.begin() + LeafOf(first) : leaves_.end());
  first_page_ = first;
  if (!leaves_.empty()) std::fill_n(OwnLeaf(first).begin(), first % kLeafPages, nullptr);
}

}  // namespace ringfold

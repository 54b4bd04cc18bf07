#include "server/contexts/page_table.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {

class PageTable::Page {
 public:
  Page(const std::shared_ptr<Scheduler>& scheduler, int rank, int64_t bytes)
      : id(NextSerial() * scheduler->epoch->world() + rank),
        rank(rank),
        bytes_(bytes),
        scheduler_(scheduler) {}
  Page(const Page&) = delete;
  Page& operator=(const Page&) = delete;

  ~Page() {
    const std::shared_ptr<Scheduler> scheduler = scheduler_.lock();
    if (!scheduler) return;  // It went with its epoch.
    rpc::JoinResponse order;
    order.set_epoch(scheduler->epoch->id());
    order.set_free_page(id);
    scheduler->epoch->member(rank).Send(std::move(order));
    if (is_kept) scheduler->admission.GiveBack(rank, bytes_);
  }

  const int64_t id;
  const int rank;
  bool is_kept = false;

 private:
  static int64_t NextSerial() {
    static std::atomic<int64_t> serial = 0;
    return serial++;
  }

  const int64_t bytes_;
  const std::weak_ptr<Scheduler> scheduler_;
};

PageTable PageTable::Prefix(int64_t length) const {
  PageTable prefix = *this;
  prefix.length_ = length;
  prefix.pages_.resize(CeilDiv(length, page_tokens_));
  return prefix;
}

absl::StatusOr<PageTable> PageTable::Extended(int64_t length, int64_t appended,
                                              const std::shared_ptr<Scheduler>& scheduler,
                                              Growth& growth, rpc::ContextPages& order) const {
  const auto new_page = [&](int rank) -> absl::StatusOr<std::shared_ptr<Page>> {
    RETURN_IF_ERROR(scheduler->admission.CheckPages(rank, growth.bytes[rank] += page_bytes_));
    return std::make_shared<Page>(scheduler, rank, page_bytes_);
  };
  const int64_t count = CeilDiv(length + appended, page_tokens_);
  if (count > kMostPages)
    return Invalid("the context would have ", count, " pages of ", page_tokens_,
                   " tokens; the limit is ", kMostPages);
  // A page that is partly filled and shared is the only thing that an append ever copies.
  const bool copies =
      appended > 0 && length % page_tokens_ != 0 && pages_[length / page_tokens_].use_count() > 1;
  PageTable next = Prefix(length);
  order.set_length(length);
  order.set_page_tokens(page_tokens_);
  order.set_first_new(std::ssize(next.pages_) - (copies ? 1 : 0));
  if (copies) {
    order.set_copy_of(next.pages_.back()->id);
    ASSIGN_OR_RETURN(next.pages_.back(), new_page(next.pages_.back()->rank));
  }

  if (std::ssize(next.pages_) < count) {
    // A new page goes where this context has the fewest, so that its work is even, and among those
    // ranks to the emptiest.
    std::vector<std::pair<int64_t, int64_t>> loads;
    for (const int64_t kept : scheduler->admission.load().kept)
      loads.emplace_back(0, kept + growth.bytes[loads.size()]);
    for (const auto& page : next.pages_) ++loads[page->rank].first;
    while (std::ssize(next.pages_) < count) {
      const auto least = std::ranges::min_element(loads);
      ASSIGN_OR_RETURN(auto page, new_page(static_cast<int>(least - loads.begin())));
      next.pages_.push_back(std::move(page));
      *least = {least->first + 1, least->second + page_bytes_};
    }
  }
  next.length_ += appended;
  for (const auto& page : next.pages_) order.add_pages(page->id);
  return next;
}

void PageTable::KeepNewPages() {
  for (auto page = pages_.rbegin(); page != pages_.rend() && !(*page)->is_kept; ++page)
    (*page)->is_kept = true;
}

}  // namespace ringfold

#include "server/contexts/page_table.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {

PageTable::PageTable(Slabs& slabs, int64_t page_tokens, int64_t token_bytes)
    : slabs_(&slabs), page_tokens_(page_tokens), page_bytes_(page_tokens * token_bytes) {}

PageTable::~PageTable() {
  leaves_.clear();
  slabs_->Flush();
}

int64_t PageTable::end_page() const { return CeilDiv(length_, page_tokens_); }

int64_t PageTable::bytes() const { return (end_page() - first_page_) * page_bytes_; }

bool PageTable::HasPageThat(absl::FunctionRef<bool(const Page&)> test) const {
  for (int64_t page = first_page_; page < end_page(); ++page) {
    if (test(*At(page))) return true;
  }
  return false;
}

bool PageTable::HasLostPages() const {
  return HasPageThat([](const Page& page) { return !page.Has(Slabs::kHome); });
}

void PageTable::ForEachPage(absl::FunctionRef<void(const std::shared_ptr<Page>&, int64_t)> visit,
                            int64_t skipped) const {
  for (int64_t page = first_page_ + skipped; page < end_page(); ++page)
    visit(At(page), BytesIn(page, {0, length_}).end);
}

int64_t PageTable::PagesSharedWith(const PageTable& base) const {
  const int64_t end = std::min(end_page(), base.end_page());
  if (base.first_page_ > first_page_ || end <= first_page_) return 0;
  int64_t page = first_page_;
  while (page < end && At(page) == base.At(page)) {
    const bool shares_leaf = leaves_[LeafOf(page)] == base.leaves_[base.LeafOf(page)];
    page = shares_leaf ? RoundUp(page + 1, kLeafPages) : page + 1;
  }
  return std::min(page, end) - first_page_;
}

bool PageTable::CanLend(const PageTable& like, int64_t token, int64_t pages) const {
  return page_tokens_ == like.page_tokens_ && page_bytes_ == like.page_bytes_ &&
         (pages == 0 || (token >= evicted() && token / page_tokens_ + pages <= end_page()));
}

PageTable PageTable::Spliced(Range tokens, std::span<const std::shared_ptr<Page>> pages) const {
  const int64_t first = tokens.begin / page_tokens_,
                first_own = CeilDiv(tokens.end, page_tokens_) - std::ssize(pages);
  PageTable table = Prefix(first_own == first ? 0 : std::min(length_, first_own * page_tokens_));
  table.EvictBefore(tokens.begin);
  table.length_ = tokens.end;
  for (int64_t i = 0; i < std::ssize(pages); ++i) table.OwnLeaf(first_own + i).push_back(pages[i]);
  return table;
}

Range PageTable::BytesIn(int64_t page, Range tokens) const {
  const Range own = Intersect({0, page_tokens_}, tokens.Shifted(-page * page_tokens_));
  const int64_t token_bytes = page_bytes_ / page_tokens_;
  return {own.begin * token_bytes, own.end * token_bytes};
}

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
    loads[At(i)->rank()].first = true;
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
    const int rank = copies && page == last ? At(last)->rank() : next.RankFor(page, kept, growth);
    ASSIGN_OR_RETURN(std::shared_ptr<Page> made,
                     slabs_->NewPage(rank, page_bytes_, scheduler.admission, growth));
    Leaf& leaf = next.OwnLeaf(page);
    leaf.resize(page % kLeafPages);
    leaf.push_back(std::move(made));
  }
  next.length_ += appended;
  for (int64_t page = last; appended > 0 && page < end; ++page)
    next.At(page)->NoteWrite(BytesIn(page, {length, next.length_}));

  const int world = scheduler.epoch->world();
  order.set_length(length);
  order.set_page_tokens(page_tokens_);
  order.set_skipped(first_used < next.length_ ? first_used / page_tokens_ : end);
  order.set_first_new(first_new - order.skipped());
  if (copies) order.set_copy_of(At(last)->Id(world));
  for (int64_t page = order.skipped(); page < end; ++page)
    order.add_pages(next.At(page)->Id(world));
  return next;
}

void PageTable::KeepNewPages() {
  for (int64_t page = end_page() - 1; page >= first_page_ && !At(page)->is_kept(); --page)
    At(page)->Keep();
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

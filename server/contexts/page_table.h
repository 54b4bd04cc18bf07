#ifndef RINGFOLD_SERVER_CONTEXTS_PAGE_TABLE_H_
#define RINGFOLD_SERVER_CONTEXTS_PAGE_TABLE_H_

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "server/contexts/slabs.h"

namespace ringfold {

// Where a context's tokens are. A copy shares the pages, and a page is freed on its worker when the
// last table lets go of it. Workers know only pages: which context has them, and how far they are
// filled, is known here alone. So a step takes effect by replacing a table, wholly or not at all.
//
// Copies also share the list of pages, in leaves that are copied before they change. So a fork or a
// step costs next to nothing for the pages that it does not touch.
class PageTable {
 public:
  static constexpr int64_t kMostPages = 1 << 18;

  // `slabs` must outlive it.
  PageTable(Slabs& slabs, int64_t page_tokens, int64_t token_bytes);
  PageTable(const PageTable&) = default;
  PageTable(PageTable&&) = default;
  PageTable& operator=(PageTable&&) = default;  // Only to one that has been moved from.
  ~PageTable();

  int64_t length() const { return length_; }
  // How many of the first tokens it no longer has.
  int64_t evicted() const { return first_page_ * page_tokens_; }
  int64_t bytes() const;
  bool HasPageThat(absl::FunctionRef<bool(const Slabs::Page&)> test) const;
  bool HasLostPages() const;
  // With how many of each one's bytes are this table's tokens.
  void ForEachPage(absl::FunctionRef<void(const std::shared_ptr<Slabs::Page>&, int64_t)> visit,
                   int64_t skipped = 0) const;

  // How many of its first pages `base` has too.
  int64_t PagesSharedWith(const PageTable& base) const;
  // An order in which tables that share many are neighbours.
  bool Precedes(const PageTable& other) const { return leaves_ < other.leaves_; }
  // Whether it has so many pages from a token on, and of the size of those of `like`.
  bool CanLend(const PageTable& like, int64_t token, int64_t pages) const;
  // A table of `tokens`, with the earlier ones evicted. It ends with `pages`, and has this table's
  // before those.
  PageTable Spliced(Range tokens, std::span<const std::shared_ptr<Slabs::Page>> pages) const;

  // `length` is 0, or from evicted() to length().
  PageTable Prefix(int64_t length) const;
  // The table once `appended` tokens follow the first `length`. Adds its new pages to `growth`, and
  // tells `order` of the pages from that of the token `first_used`, which it must still have. This
  // table must not be copied until the step is over.
  absl::StatusOr<PageTable> Extended(int64_t length, int64_t appended, int64_t first_used,
                                     Scheduler& scheduler, Growth& growth,
                                     rpc::ContextPages& order) const;
  // Once that growth is kept: each new page will give its bytes back when it is freed.
  void KeepNewPages();
  // Lets go of the pages that lie wholly before a token.
  void EvictBefore(int64_t token);

 private:
  using Page = Slabs::Page;
  using Leaf = std::vector<std::shared_ptr<Page>>;  // An evicted page is null.
  static constexpr int64_t kLeafPages = 256;

  int64_t end_page() const;
  Range BytesIn(int64_t page, Range tokens) const;
  int64_t LeafOf(int64_t page) const { return page / kLeafPages - first_page_ / kLeafPages; }
  const std::shared_ptr<Page>& At(int64_t page) const;
  // The page's leaf, which no other table then has.
  Leaf& OwnLeaf(int64_t page);
  int RankFor(int64_t page, const std::vector<int64_t>& kept, const Growth& growth) const;

  Slabs* slabs_;
  int64_t page_tokens_, page_bytes_;
  int64_t length_ = 0, first_page_ = 0;
  std::vector<std::shared_ptr<Leaf>> leaves_;  // From that of the first page.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_PAGE_TABLE_H_

#ifndef RINGFOLD_SERVER_CONTEXTS_PAGE_TABLE_H_
#define RINGFOLD_SERVER_CONTEXTS_PAGE_TABLE_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "server/scheduler/scheduler.h"

namespace ringfold {

// Where a context's tokens are. A copy shares the pages, and a page is freed on its worker when the
// last table lets go of it. Workers know only pages: which context has them, and how far they are
// filled, is known here alone. So a step takes effect by replacing a table, wholly or not at all.
class PageTable {
 public:
  static constexpr int64_t kMostPages = 1 << 18;

  PageTable(int64_t page_tokens, int64_t token_bytes)
      : page_tokens_(page_tokens), page_bytes_(page_tokens * token_bytes) {}

  int64_t length() const { return length_; }
  int64_t bytes() const { return std::ssize(pages_) * page_bytes_; }

  PageTable Prefix(int64_t length) const;

  // The table once `appended` tokens follow the first `length`. Adds its new pages to `growth`, and
  // tells the workers' side of it in `order`. This table must not be copied until the step is over.
  absl::StatusOr<PageTable> Extended(int64_t length, int64_t appended,
                                     const std::shared_ptr<Scheduler>& scheduler, Growth& growth,
                                     rpc::ContextPages& order) const;
  // Once that growth is kept: each new page will give its bytes back when it is freed.
  void KeepNewPages();

 private:
  class Page;

  int64_t page_tokens_, page_bytes_;
  int64_t length_ = 0;
  std::vector<std::shared_ptr<Page>> pages_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_PAGE_TABLE_H_

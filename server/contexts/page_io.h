#ifndef RINGFOLD_SERVER_CONTEXTS_PAGE_IO_H_
#define RINGFOLD_SERVER_CONTEXTS_PAGE_IO_H_

#include <deque>
#include <functional>
#include <memory>

#include "server/contexts/slabs.h"

namespace ringfold {

// Reads and writes pages on the workers of one epoch, with a few MiB under way at a time. A call
// may report the failure of an earlier one.
class PageIo {
 public:
  using Page = std::shared_ptr<Slabs::Page>;
  // Is given the bytes of a page from `begin` on.
  using Take = std::function<absl::Status(int64_t begin, absl::Cord bytes)>;

  explicit PageIo(Epoch& epoch) : epoch_(epoch) {}
  // No page may be freed while a worker has yet to write it.
  ~PageIo();

  // `take` is called in order, by this or a later call.
  absl::Status Read(const Page& page, Range bytes, const Take& take);
  // A page's first write must begin at 0, and later ones must leave no gap.
  absl::Status Write(const Page& page, int64_t begin, const absl::Cord& bytes);
  absl::Status Finish() { return AwaitAllBut(0); }

 private:
  struct Access {
    Page page;
    Epoch::Question question;
    int64_t begin = 0;
    Take take;
  };

  absl::Status Send(const Page& page, rpc::PageAccess access, Take take);
  absl::Status AwaitAllBut(size_t count);

  Epoch& epoch_;
  std::deque<Access> under_way_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_PAGE_IO_H_

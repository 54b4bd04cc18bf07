#ifndef RINGFOLD_SERVER_CONTEXTS_PAGE_IO_H_
#define RINGFOLD_SERVER_CONTEXTS_PAGE_IO_H_

#include <deque>
#include <functional>
#include <memory>

#include "server/contexts/slabs.h"

namespace ringfold {

// Reads and writes pages and vaults in one epoch, with a few MiB under way at a time. A call may
// report the failure of an earlier one.
class PageIo {
 public:
  using Page = std::shared_ptr<Slabs::Page>;
  // Is given the bytes of a page from `begin` on.
  using Take = std::function<absl::Status(int64_t begin, absl::Cord bytes)>;

  explicit PageIo(Epoch& epoch) : epoch_(epoch) {}
  // No page may be freed while a worker has yet to write it.
  ~PageIo();

  // From the first of its places. `take` is called in order, by this or a later call.
  absl::Status Read(const Page& page, Range bytes, const Take& take);
  // To all its places. A page's first write must begin at 0, and later ones must leave no gap.
  absl::Status Write(const Page& page, int64_t begin, const absl::Cord& bytes);
  // To all but its home.
  absl::Status WriteCopies(const Page& page, int64_t begin, const absl::Cord& bytes);

  // The whole of it.
  absl::StatusOr<std::string> ReadFile(const Site& site, rpc::VaultFile file);
  absl::Status WriteFile(const Site& site, rpc::VaultFile file, int64_t begin,
                         const absl::Cord& bytes, const Page& owner = nullptr);
  absl::Status ClearFile(const Site& site, rpc::VaultFile file);

  absl::Status Finish() { return AwaitAllBut(0); }

 private:
  struct Access {
    Page page;
    Epoch::Question question;
    int64_t begin = 0, weight = 0;
    Take take;
  };

  absl::Status Send(const Site& site, rpc::PageAccess access, const Page& page, Take take);
  absl::Status AwaitAllBut(int64_t weight);

  Epoch& epoch_;
  std::deque<Access> under_way_;
  int64_t weight_ = 0;  // Of all those.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_PAGE_IO_H_

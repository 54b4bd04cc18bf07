#include "server/worker/page_store.h"

#include <vector>

#include "engine/base/status.h"

namespace ringfold {

absl::StatusOr<PageMemory> PageStore::For(const rpc::StepSpec& step, Pages& made) {
  if (step.contexts().empty()) return PageMemory();
  const int64_t token_bytes = ShapeOf(step.shape()).token_bytes();
  PageMemory memory;
  for (const rpc::ContextPages& context : step.contexts()) {
    for (int index = 0; index < context.pages_size(); ++index) {
      const int64_t id = context.pages(index);
      std::shared_ptr<std::byte>& page = memory.emplace_back();
      if (id % step.world() != rank_) continue;
      if (index < context.first_new()) {
        ASSIGN_OR_RETURN(page, Find(id));
        continue;
      }
      std::shared_ptr<std::byte> source;
      if (index == context.first_new() && context.has_copy_of()) {
        ASSIGN_OR_RETURN(source, Find(context.copy_of()));
      }
      const size_t copied = source ? context.length() % context.page_tokens() * token_bytes : 0;
      ASSIGN_OR_RETURN(
          page, backend_.NewPage(context.page_tokens() * token_bytes, {source.get(), copied}));
      made[id] = page;
    }
  }
  return memory;
}

absl::StatusOr<std::shared_ptr<std::byte>> PageStore::Find(int64_t id) {
  const absl::MutexLock lock(mutex_);
  const auto found = pages_.find(id);
  if (found == pages_.end()) return absl::InternalError(absl::StrCat("page ", id, " is not here"));
  return found->second;
}

void PageStore::Keep(Pages pages) {
  const absl::MutexLock lock(mutex_);
  pages_.merge(pages);
}

void PageStore::Free(std::span<const int64_t> ids) {
  std::vector<Pages::node_type> pages;  // Freed once the lock is let go.
  const absl::MutexLock lock(mutex_);
  for (const int64_t id : ids) pages.push_back(pages_.extract(id));
}

}  // namespace ringfold

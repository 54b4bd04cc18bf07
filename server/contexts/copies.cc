#include "server/contexts/copies.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/base/status.h"
#include "server/contexts/page_io.h"

namespace ringfold {
namespace {

struct PageCopy {
  PageIo::Page from, to;  // If they are the same, it goes from its home to its other places.
  Range bytes;
};

absl::Status Make(std::span<const PageCopy> copies, Epoch& epoch) {
  if (copies.empty()) return absl::OkStatus();
  PageIo writes(epoch), reads(epoch);
  for (const PageCopy& copy : copies) {
    RETURN_IF_ERROR(reads.Read(copy.from, copy.bytes, [&](int64_t begin, const absl::Cord& bytes) {
      return copy.to == copy.from ? writes.WriteCopies(copy.to, begin, bytes)
                                  : writes.Write(copy.to, begin, bytes);
    }));
  }
  RETURN_IF_ERROR(reads.Finish());
  return writes.Finish();
}

}  // namespace

absl::Status Mirror(std::span<const PageTable> tables, const rpc::StepSpec& step, Epoch& epoch) {
  const int64_t token_bytes = ShapeOf(step.shape()).token_bytes();
  std::vector<PageCopy> copies;
  for (int i = 0; i < step.contexts_size(); ++i) {
    const int64_t length = step.contexts(i).length(), page_tokens = step.contexts(i).page_tokens();
    if (length == tables[i].length()) continue;
    tables[i].ForEachPage(
        [&](const PageIo::Page& page, int64_t bytes) {
          const int64_t begin = page->is_kept() ? length % page_tokens * token_bytes : 0;
          if (page->Has(Slabs::kPeer) || page->Has(Slabs::kFolder))
            copies.push_back({page, page, {begin, bytes}});
        },
        /*skipped=*/(length - tables[i].evicted()) / page_tokens);
  }
  return Make(copies, epoch);
}

absl::StatusOr<int64_t> Mend(std::span<const PageTable* const> tables, Slabs::Role role,
                             Slabs& slabs, Scheduler& scheduler) {
  if (!slabs.Wants(role)) return 0;
  std::vector<PageCopy> copies;
  absl::flat_hash_map<const Slabs::Page*, size_t> indices;
  for (const PageTable* table : tables) {
    table->ForEachPage([&](const PageIo::Page& page, int64_t bytes) {
      if (page->Has(role)) return;
      const auto [index, is_new] = indices.try_emplace(page.get(), copies.size());
      if (is_new)
        copies.push_back({page, slabs.NewTwin(*page, role, scheduler.admission).value_or(nullptr)});
      int64_t& end = copies[index->second].bytes.end;
      end = std::max(end, bytes);
    });
  }
  const size_t without_room = std::erase_if(copies, [](const PageCopy& copy) { return !copy.to; });
  RETURN_IF_ERROR(Make(copies, *scheduler.epoch));
  for (const PageCopy& copy : copies) copy.from->Exchange(role, *copy.to);
  return static_cast<int64_t>(without_room);
}

}  // namespace ringfold

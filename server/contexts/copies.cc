#include "server/contexts/copies.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "engine/base/status.h"
#include "proto/cords.h"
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

// Each head's key and then its value, for some tokens.
absl::Cord AsInPage(const KvFormat& format, std::span<const absl::Cord> inputs, Range tokens) {
  const int64_t key_bytes = format.Stored(format.head_dim), head_bytes = format.head_bytes();
  const Range heads{tokens.begin * format.heads, tokens.end * format.heads};
  std::vector<Fragment> fragments;
  for (const auto& [input, columns] :
       {std::pair{kKeyInput, Range{0, key_bytes}}, {kValueInput, {key_bytes, head_bytes}}}) {
    if (columns.empty()) continue;
    Fragment& fragment = fragments.emplace_back(
        inputs[input].Subcord(heads.begin * columns.size(), heads.size() * columns.size()));
    for (int64_t head = 0; head < heads.size(); ++head)
      fragment.ranges.push_back(columns.Shifted(head * head_bytes));
  }
  return Assemble({0, heads.size() * head_bytes}, fragments, /*gap=*/0);
}

}  // namespace

Mirror::Mirror(std::span<const PageTable> tables, const rpc::StepSpec& step)
    : format_(ShapeOf(step.shape()).format()) {
  const int64_t token_bytes = format_.token_bytes();
  int64_t token = 0;
  for (int i = 0; i < step.contexts_size(); ++i) {
    const int64_t length = step.contexts(i).length(), page_tokens = step.contexts(i).page_tokens();
    if (length == tables[i].length()) continue;
    int64_t old_bytes = length % page_tokens * token_bytes;
    tables[i].ForEachPage(
        [&](const PageIo::Page& page, int64_t bytes) {
          const int64_t begin = page->is_kept() ? old_bytes : 0;
          if (page->Has(Slabs::kPeer) || page->Has(Slabs::kFolder))
            due_.push_back(
                {page, {begin, bytes}, begin == old_bytes ? std::optional(token) : std::nullopt});
          token += (bytes - std::exchange(old_bytes, 0)) / token_bytes;
        },
        /*skipped=*/(length - tables[i].evicted()) / page_tokens);
  }
}

void Mirror::Ride(std::span<const absl::Cord> inputs, std::span<rpc::RunSlice> orders) {
  if (format_.is_float8) return;  // Only kernels encode that.
  for (auto& [page, bytes, first_token, made] : due_) {
    if (!first_token) continue;
    const Range tokens = Range{0, bytes.size() / format_.token_bytes()}.Shifted(*first_token);
    const absl::Cord& data = made.emplace(AsInPage(format_, inputs, tokens));
    const Slabs::Place peer = page->Locate()[Slabs::kPeer];
    if (!peer.site) continue;
    rpc::PageAccess& copy = *orders[peer.site.rank].add_copies();
    copy.set_vault_file(rpc::VAULT_FILE_COPIES);
    copy.set_begin(peer.offset + bytes.begin);
    copy.set_data(data);
  }
}

absl::Status Mirror::Finish(Epoch& epoch) && {
  std::vector<PageCopy> copies;
  PageIo io(epoch);
  for (const auto& [page, bytes, first_token, made] : std::exchange(due_, {})) {
    if (!made) {
      copies.push_back({page, page, bytes});
    } else if (const auto [site, offset] = page->Locate()[Slabs::kFolder]; site) {
      RETURN_IF_ERROR(io.WriteFile(site, rpc::VAULT_FILE_COPIES, offset + bytes.begin, *made));
    }
  }
  RETURN_IF_ERROR(io.Finish());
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

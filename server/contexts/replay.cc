#include "server/contexts/replay.h"

#include <algorithm>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace ringfold {
namespace {

// Places are used again, so only the pages that last to the end claim theirs.
struct NamedPage {
  std::weak_ptr<Slabs::Page> page;
  const state::v1::Page* record = nullptr;
};

absl::Status ClaimPlaces(Slabs::Page& page, const state::v1::Page& record,
                         std::span<Holder* const> holders) {
  if (record.places_size() != std::ssize(Slabs::kRoles)) return Invalid("a page has no places");
  for (const Slabs::Role role : Slabs::kRoles) {
    const state::v1::Place& place = record.places(role);
    if (!place.has_offset()) continue;
    const size_t index = role == Slabs::kFolder ? holders.size() - 1 : place.rank();
    if (index >= holders.size()) return Invalid("a page is with an unknown worker");
    if (holders[index] != nullptr && !page.Claim(role, *holders[index], place.offset()))
      return Invalid("two pages have one place");
  }
  page.Keep();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<ContextState>> Replay(std::span<const state::v1::Entry> entries,
                                                 double longest_ttl, Slabs& slabs) {
  std::map<std::string, ContextState> contexts;
  absl::flat_hash_map<int64_t, NamedPage> pages;
  const auto find_base = [&](const std::string& id) {
    const auto found = contexts.find(id);
    return found == contexts.end() ? nullptr : &found->second.table;
  };
  const auto find_page = [&](int64_t name, int64_t bytes) {
    const auto found = pages.find(name);
    std::shared_ptr<Slabs::Page> page = found == pages.end() ? nullptr : found->second.page.lock();
    if (found != pages.end() && !page)
      found->second.page = page = std::make_shared<Slabs::Page>(slabs, bytes);
    return page;
  };
  for (const state::v1::Entry& entry : entries) {
    for (const state::v1::Page& page : entry.pages()) pages[page.name()].record = &page;
    for (const state::v1::Context& record : entry.contexts()) {
      ASSIGN_OR_RETURN(ContextState context,
                       FromRecord(record, longest_ttl, slabs, {find_base, find_page}));
      contexts.erase(record.id());
      contexts.emplace(record.id(), std::move(context));
    }
    for (const std::string& id : entry.ended()) contexts.erase(id);
  }

  std::vector<Holder*> holders;  // In the journal's order. Those that are gone are null.
  for (const state::v1::Holder& named : entries.front().snapshot().holders()) {
    const auto found = std::ranges::find(slabs.holders(), named.name(), &Holder::name);
    holders.push_back(found == slabs.holders().end() || named.name().empty() ? nullptr : *found);
  }
  for (const auto& [name, named] : pages) {
    if (const std::shared_ptr<Slabs::Page> page = named.page.lock())
      RETURN_IF_ERROR(ClaimPlaces(*page, *named.record, holders));
  }
  std::vector<ContextState> replayed;
  replayed.reserve(contexts.size());
  for (auto& [id, context] : contexts) {
    context.table.ForEachPage([](const std::shared_ptr<Slabs::Page>& page, int64_t bytes) {
      if (bytes > page->filled()) page->NoteWrite({page->filled(), bytes});
    });
    replayed.push_back(std::move(context));
  }
  return replayed;
}

}  // namespace ringfold

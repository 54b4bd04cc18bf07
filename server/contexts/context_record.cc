#include "server/contexts/context_record.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "engine/base/util.h"

namespace ringfold {

std::vector<Delta> Chain(std::vector<const ContextState*> contexts) {
  std::ranges::sort(contexts, [](const ContextState* a, const ContextState* b) {
    return a->table.Precedes(b->table);
  });
  std::vector<Delta> deltas;
  deltas.reserve(contexts.size());
  for (const ContextState* context : contexts) {
    const ContextState* base = deltas.empty() ? nullptr : deltas.back().context;
    deltas.push_back(base != nullptr ? Delta{context, base->id, &base->table} : Delta{context});
  }
  return deltas;
}

state::v1::Context ToRecord(const Delta& delta) {
  const ContextState& from = *delta.context;
  state::v1::Context to;
  to.set_id(from.id);
  to.set_owner(from.owner);
  *to.mutable_spec() = from.spec;
  to.set_length(from.table.length());
  to.set_evicted(from.table.evicted());
  if (delta.base != nullptr) to.set_shared_pages(from.table.PagesSharedWith(*delta.base));
  if (to.shared_pages() > 0) to.set_base(delta.base_id);
  from.table.ForEachPage(
      [&](const std::shared_ptr<Slabs::Page>& page, int64_t) { to.add_pages(page->serial()); },
      to.shared_pages());
  to.set_version(from.version);
  to.set_kept_length(from.kept_length);
  to.mutable_retry_keys()->Assign(from.retry_keys.begin(), from.retry_keys.end());
  to.set_retry_length(from.retry_length);
  return to;
}

absl::StatusOr<ContextState> FromRecord(const state::v1::Context& record, double longest_ttl,
                                        Slabs& slabs, RecordLookup lookup) {
  v1::ContextSpec spec = record.spec();
  spec.set_ttl_seconds(std::min(spec.ttl_seconds(), longest_ttl));
  RETURN_IF_ERROR(CompleteSpec(spec, longest_ttl));
  const int64_t page_tokens = spec.page_tokens(), token_bytes = ShapeOf(spec).token_bytes();
  const Range tokens{record.evicted(), record.length()};
  if (tokens.begin < 0 || tokens.begin > tokens.end || tokens.end > kMaxTokens ||
      tokens.begin % page_tokens != 0 || record.shared_pages() < 0 ||
      record.shared_pages() != CeilDiv(tokens.size(), page_tokens) - record.pages_size())
    return Invalid("a context's pages do not match its length");
  std::vector<std::shared_ptr<Slabs::Page>> pages;
  for (const int64_t name : record.pages()) {
    const auto& page = pages.emplace_back(lookup.page(name, page_tokens * token_bytes));
    if (!page || page->bytes() != page_tokens * token_bytes)
      return Invalid("some of a context's tokens did not come");
  }
  PageTable table(slabs, page_tokens, token_bytes);
  const PageTable* base = record.shared_pages() > 0 ? lookup.base(record.base()) : &table;
  if (base == nullptr || !base->CanLend(table, tokens.begin, record.shared_pages()))
    return Invalid("a context shares pages that its base does not have");
  return ContextState{record.id(),
                      record.owner(),
                      spec,
                      base->Spliced(tokens, pages),
                      record.version(),
                      record.kept_length(),
                      {record.retry_keys().begin(), record.retry_keys().end()},
                      record.retry_length()};
}

}  // namespace ringfold

#include "engine/schedule/addresses.h"

#include <numeric>

namespace ringfold {

const RowView* Addresses::ViewOf(BufferId id, int64_t column) const {
  if (!buffer(id).bound) return nullptr;
  for (const auto* ports : {&schedule_.inputs, &schedule_.outputs}) {
    for (const Port& port : *ports) {
      if (port.buffer == id && port.column == column && port.view) return &*port.view;
    }
  }
  return nullptr;
}

Strided Addresses::StridesOf(BufferId id, int64_t column) const {
  if (const RowView* view = ViewOf(id, column))
    return {nullptr, view->token_stride, view->head_stride};
  if (buffer(id).resident) return {nullptr, format_.token_bytes(), format_.head_bytes()};
  return {nullptr, buffer(id).token_bytes(), buffer(id).row_bytes};
}

Strided Addresses::At(BufferId id, int64_t token, int64_t head, int64_t column) const {
  const Buffer& held = buffer(id);
  Strided rows = StridesOf(id, column);
  if (const RowView* view = ViewOf(id, column)) {
    const int64_t offset = view->tokens.OffsetOf(token);
    rows.data = bases_.arguments[view->argument] + offset / view->batch_tokens * view->batch_stride;
    rows.data = rows.At(offset % view->batch_tokens, head);
  } else if (held.resident) {
    const int64_t page = problem_.PageOf(token);
    rows.data = pages_[page].get() + (column == 0 ? 0 : format_.value_column());
    rows.data = rows.At(token - problem_.pages[page].keys.begin, head);
  } else {
    rows.data = bases_.workspace + held.RowOf(token, head) + column;
  }
  return rows;
}

Strided Addresses::ScalesAt(BufferId id, int64_t token, int64_t head, int64_t column) const {
  if (!format_.is_float8 || !buffer(id).resident) return {};
  return {
      At(id, token, head, column).data + format_.ToScale(static_cast<int32_t>(head), column != 0),
      format_.token_bytes(), 2};
}

std::byte* Addresses::Start(BufferId id, int64_t offset) const {
  const Buffer& held = buffer(id);
  return (held.bound ? Row(id, held.tokens.runs()[0].begin, held.heads.begin)
                     : bases_.workspace + held.offset) +
         offset * held.token_bytes();
}

void Addresses::ForEachCopy(Copy::Move move, const IndexSet& tokens,
                            absl::FunctionRef<void(const Rows&)> visit) const {
  const bool is_paged = buffer(move.from).resident || buffer(move.to).resident;
  const auto copy = [&](int64_t column, const RowView* view) {
    for (Range run : tokens.runs()) {
      while (!run.empty()) {
        Range even =
            is_paged ? Intersect(run, problem_.pages[problem_.PageOf(run.begin)].keys) : run;
        if (view != nullptr) {
          const int64_t left =
              view->batch_tokens - view->tokens.OffsetOf(run.begin) % view->batch_tokens;
          even = Intersect(even, {run.begin, run.begin + left});
        }
        CopyColumn(move, even, column, view, visit);
        run.begin = even.end;
      }
    }
  };
  if (!buffer(move.from).bound && !buffer(move.to).bound) {
    copy(0, nullptr);
    if (is_paged && format_.is_float8 && !format_.is_latent) copy(problem_.value_column(), nullptr);
    return;
  }
  for (const Port& port : buffer(move.from).bound ? schedule_.inputs : schedule_.outputs) {
    if (port.view && (port.buffer == move.from || port.buffer == move.to))
      copy(port.column, &*port.view);
  }
}

void Addresses::CopyColumn(Copy::Move move, Range tokens, int64_t column, const RowView* view,
                           absl::FunctionRef<void(const Rows&)> visit) const {
  const Range heads = Intersect(buffer(move.from).heads, buffer(move.to).heads);
  if (heads.empty()) return;
  const Strided from = At(move.from, tokens.begin, heads.begin, column),
                to = At(move.to, tokens.begin, heads.begin, column);
  const bool encodes = buffer(move.to).resident;
  const Strided scales = ScalesAt(encodes ? move.to : move.from, tokens.begin, heads.begin, column);
  if (scales.data != nullptr) {
    const int64_t size = column == 0 ? format_.head_dim : format_.value_dim;
    return visit({from, to, tokens.size(), heads.size(), size * format_.element_bytes,
                  format_.element_bytes, scales, encodes});
  }
  const int64_t bytes = view != nullptr ? view->row_bytes : buffer(move.to).row_bytes;
  int64_t alignment = view != nullptr ? view->alignment : 0;
  for (const int64_t size : {bytes, column, from.head_stride, to.head_stride})
    alignment = std::gcd(alignment, size);

  const bool are_adjacent = from.head_stride == bytes && to.head_stride == bytes;
  visit({from, to, tokens.size(), are_adjacent ? 1 : heads.size(),
         are_adjacent ? heads.size() * bytes : bytes, alignment});
}

}  // namespace ringfold

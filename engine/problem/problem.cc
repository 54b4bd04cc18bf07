#include "engine/problem/problem.h"

#include <algorithm>

#include "engine/base/util.h"

namespace ringfold {

IndexSet DenseMask::TokensOf(const IndexSet& query_set) const {
  std::vector<Range> tokens;
  for (const Range run : query_set.runs()) {
    const int64_t first = TokenOf(run.begin), last = TokenOf(run.end - 1);
    // Where all rows share one mask, a run that crosses into the next row wraps round.
    if (rows == 1 && run.size() >= queries_per_row) return IndexSet({0, queries});
    if (first <= last) {
      tokens.push_back({first, last + 1});
    } else {
      tokens.push_back({first, queries});
      tokens.push_back({0, last + 1});
    }
  }
  return IndexSet::Of(std::move(tokens));
}

Range Problem::KvHeadsOf(Range query_heads) const {
  if (query_heads.empty()) return {};
  return {query_heads.begin / group(), CeilDiv(query_heads.end, group())};
}

int64_t Problem::BookkeepingBytes() const {
  int64_t bytes = sequence_bytes + std::ssize(pages) * Page::kBookkeepingBytes;
  for (const auto* tensors : {&inputs, &outputs}) {
    for (const WireTensor& tensor : *tensors)
      bytes += 2 * std::ssize(tensor.segments) * int64_t{sizeof(Range)};
  }
  return bytes;
}

QueryRow Problem::query_row() const {
  QueryRow row{.dout = head_dim * SizeOf(dtype)};
  if (!is_backward()) return {.bytes = row.dout};
  row.out = RoundUp(row.dout + value_dim * SizeOf(dtype), 4);
  row.lse = RoundUp(row.out + value_dim * SizeOf(out_dtype), 4);
  row.bytes = RoundUp(row.lse + 4, 16);
  return row;
}

KvFormat ContextShape::format() const {
  const auto small = [](int64_t value) { return static_cast<int32_t>(value); };
  return {small(SizeOf(dtype)), small(kv_heads), small(head_dim),
          small(value_dim),     is_latent,       is_float8};
}

KvFormat Problem::kv_format() const {
  return ContextShape{dtype, kv_heads, head_dim, value_dim, is_latent, is_float8}.format();
}

int64_t Problem::PageOf(int64_t key) const {
  return std::ranges::upper_bound(pages, key, {}, [](const Page& p) { return p.keys.end; }) -
         pages.begin();
}

const float* Problem::SlopesOf(const Sequence& sequence) const {
  if (alibi_slopes.empty()) return nullptr;
  return alibi_slopes.data() + (std::ssize(alibi_slopes) > heads ? sequence.row * heads : 0);
}

}  // namespace ringfold

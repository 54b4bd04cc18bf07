// A step on a paged cache whose lengths and block table are in the device's memory. Only the
// kernels read those, so one step, or a CUDA graph of it, serves while the sequences grow.
//
// It is plain data that the host and the GPU share. Addresses are the device's, and strides are in
// bytes. A `Memory` is a type with a static Read<T>(address).

#ifndef RINGFOLD_ENGINE_PROBLEM_CACHE_STEP_H_
#define RINGFOLD_ENGINE_PROBLEM_CACHE_STEP_H_

#include <cstdint>

#include "engine/problem/kv_format.h"

namespace ringfold {

RINGFOLD_EVERYWHERE inline int64_t Clamped(int64_t value, int64_t least, int64_t most) {
  return value < least ? least : (value > most ? most : value);
}

// A vector or a matrix of int32 or int64. It is absent if `data` is 0.
struct Integers {
  uint64_t data = 0;
  int64_t row_stride = 0, column_stride = 0;
  bool is_wide = false;

  template <typename Memory>
  RINGFOLD_EVERYWHERE int64_t At(int64_t row, int64_t column = 0) const {
    const uint64_t address = data + row * row_stride + column * column_stride;
    if (is_wide) return Memory::template Read<int64_t>(address);
    return Memory::template Read<int32_t>(address);
  }
};

// Vectors as [sequences or pages, tokens, heads].
struct Vectors {
  uint64_t data = 0;
  int64_t outer = 0, token = 0, head = 0;
};

// One sequence's tokens, counted among those of all the step's sequences.
struct TokenSpan {
  int64_t first = 0, count = 0;
};

// How the queries, or the appended tokens, divide among the sequences.
struct TokenSplit {
  Integers boundaries;  // Without them, each sequence has `most`.
  int64_t most = 0, total = 0;

  template <typename Memory>
  RINGFOLD_EVERYWHERE TokenSpan Of(int64_t sequence) const {
    if (boundaries.data == 0) return {sequence * most, most};
    const int64_t first = Clamped(boundaries.At<Memory>(sequence), 0, total);
    return {first, Clamped(boundaries.At<Memory>(sequence + 1), first, total) - first};
  }
  RINGFOLD_EVERYWHERE uint64_t Find(const Vectors& vectors, int64_t token, int64_t head) const {
    const int64_t outer = boundaries.data == 0 ? token / most : 0;
    return vectors.data + outer * vectors.outer + (token - outer * most) * vectors.token +
           head * vectors.head;
  }
};

// Page p of a sequence is on rank p % world, in column p / world of that rank's table. A key's
// *position* counts in its sequence, and its *slot* among the keys that its rank has of that.
struct Paging {
  Integers table;  // Without it, sequence i has only the page i.
  int32_t page_tokens = 1, rank = 0, world = 1;
  int64_t columns = 0;
  int64_t first_page = 0, end_page = 0;  // What an entry may be.

  RINGFOLD_EVERYWHERE int32_t PositionOf(int32_t slot) const {
    return world == 1 ? slot : slot + (slot / page_tokens * (world - 1) + rank) * page_tokens;
  }
  RINGFOLD_EVERYWHERE int32_t SlotsBefore(int32_t position) const {
    if (world == 1 || position <= 0) return position < 0 ? 0 : position;
    const int32_t turns = position / page_tokens / world;
    return turns * page_tokens +
           static_cast<int32_t>(
               Clamped(position - (int64_t{turns} * world + rank) * page_tokens, 0, page_tokens));
  }
  RINGFOLD_EVERYWHERE bool Holds(int32_t position) const {
    return position / page_tokens % world == rank;
  }

  template <typename Memory>
  RINGFOLD_EVERYWHERE int64_t PageOf(int64_t sequence, int32_t slot) const {
    return table.data == 0 ? sequence : table.At<Memory>(sequence, slot / page_tokens);
  }
  RINGFOLD_EVERYWHERE bool IsPage(int64_t page) const {
    return first_page <= page && page < end_page;
  }
  RINGFOLD_EVERYWHERE uint64_t Find(const Vectors& cache, int64_t page, int32_t slot,
                                    int64_t head) const {
    return cache.data + page * cache.outer + slot % page_tokens * cache.token + head * cache.head;
  }
};

// What a step finds out about one of its sequences.
struct CachedSequence {
  TokenSpan queries, appended;
  bool fits = false;   // Whether its length is one that the table has room for, and so on.
  int32_t length = 0;  // Before the step.
  // Query i sees position j if lowest <= j - i <= highest, and is j - (i + shift) behind it.
  int64_t shift = 0;
  int32_t lowest = 0, highest = 0;
  int32_t first_slot = 0, end_slot = 0;  // Those that some query sees.
};

// Float32 results over disjoint keys, one after another. Each is the lse of all the rows, and then
// their out. A row is a head of a query.
struct Partials {
  uint64_t data = 0;
  int64_t count = 0, rows = 0, dim = 0;

  RINGFOLD_EVERYWHERE int64_t lse_bytes() const { return (rows + 3) / 4 * 16; }
  RINGFOLD_EVERYWHERE int64_t bytes_each() const { return lse_bytes() * (1 + dim); }
  RINGFOLD_EVERYWHERE uint64_t Lse(int64_t index, int64_t row = 0) const {
    return data + index * bytes_each() + 4 * row;
  }
  RINGFOLD_EVERYWHERE uint64_t Out(int64_t index, int64_t row = 0) const {
    return Lse(index) + lse_bytes() + 4 * row * dim;
  }
};

// Where the merge of some Partials goes.
struct StepResult {
  uint64_t out = 0;  // Dense.
  uint8_t dtype = 0;
  Vectors lse;
  bool lse_base2 = false;
  uint64_t sinks = 0;  // Float32, by head, or 0.
};

struct CacheStep {
  static constexpr int64_t kLongest = int64_t{1} << 30;

  KvFormat format;
  uint8_t dtype = 0;  // The number of a DType.
  int32_t sequences = 0, heads = 0;
  TokenSplit queries, appended;
  Vectors q, k, v;

  Vectors k_cache, v_cache;
  Paging paging;
  Integers lengths;     // Before the step.
  Integers first_keys;  // Earlier ones are padding.

  float scale = 1, softcap = 0;
  int64_t left = 0, right = 0;  // As in Window.
  bool is_from_end = true;      // Whether the last query's diagonal meets the last key.
  int64_t diagonal = 0;         // Or else, where the first query's is.
  uint64_t slopes = 0;          // Float32, by head, with `slope_stride` to the next sequence's.
  int64_t slope_stride = 0;
  uint64_t tree_mask = 0;  // As in Problem.
  int32_t tree_width = 0;
  uint64_t key_indices = 0;  // As in Sparsity, if there are any.
  int32_t index_width = 0;

  RINGFOLD_EVERYWHERE int64_t rows() const { return queries.total * heads; }
  // The most slots that one sequence's queries can see.
  RINGFOLD_EVERYWHERE int64_t most_seen() const {
    return Clamped(left + (is_from_end ? 0 : right) + queries.most, 0,
                   paging.columns * paging.page_tokens);
  }

  template <typename Memory>
  RINGFOLD_EVERYWHERE CachedSequence Read(int64_t sequence) const {
    CachedSequence s{queries.Of<Memory>(sequence), appended.Of<Memory>(sequence)};
    const int64_t length = lengths.At<Memory>(sequence);
    if (length < 0 || length > kLongest - s.appended.count || s.queries.count > queries.most ||
        s.appended.count > appended.most)
      return s;
    const auto total = static_cast<int32_t>(length + s.appended.count);
    if (paging.SlotsBefore(total) > paging.columns * paging.page_tokens) return s;
    s.fits = true;
    s.length = static_cast<int32_t>(length);
    s.shift = is_from_end ? total - s.queries.count : diagonal;
    s.lowest = static_cast<int32_t>(Clamped(s.shift - left, -s.queries.count, total));
    s.highest = static_cast<int32_t>(Clamped(s.shift + right, -s.queries.count, total));
    const int64_t unpadded = first_keys.data == 0 ? 0 : first_keys.At<Memory>(sequence);
    const int64_t first = Clamped(unpadded, Clamped(s.lowest, 0, total), total);
    const int64_t end =
        s.queries.count == 0 ? first : Clamped(s.queries.count + s.highest, first, total);
    s.first_slot = paging.SlotsBefore(static_cast<int32_t>(first));
    s.end_slot = paging.SlotsBefore(static_cast<int32_t>(end));
    return s;
  }
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_CACHE_STEP_H_

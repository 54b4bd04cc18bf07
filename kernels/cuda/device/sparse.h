// Reads a problem's Sparsity. Tokens count from the first of their sequence in the request.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_SPARSE_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_SPARSE_H_

#include "kernels/cuda/device/common.h"

namespace ringfold::cuda {

// Some consecutive queries, heads or keys. It is never empty.
struct Extent {
  int first, count;
};

struct Coverage {
  bool any = true, all = true;
};

// Tokens are never negative, and an unsigned division takes fewer instructions and registers.
RINGFOLD_DEVICE int BlockOf(int token, int size) {
  return static_cast<int>(static_cast<uint32_t>(token) / static_cast<uint32_t>(size));
}

RINGFOLD_DEVICE int64_t LineOf(const SparseParams& mask, int64_t sequence, int head, int block) {
  return sequence * mask.sequence_words + head * mask.head_words + int64_t{block} * mask.line_words;
}

RINGFOLD_DEVICE bool IsOffBlocks(const SparseParams& mask, int64_t sequence, int head, int query,
                                 int key) {
  if (mask.seen == 0) return false;
  const int query_block = BlockOf(query, mask.block_queries),
            key_block = BlockOf(key, mask.block_keys);
  const int64_t bit = 64 * LineOf(mask, sequence, head, query_block) + key_block;
  if ((Load<uint8_t>(mask.seen + (bit >> 3)) >> (bit & 7) & 1) == 0) return true;
  const int64_t id = mask.pattern_ids == 0 ? -1 : Load<int32_t>(mask.pattern_ids + 4 * bit);
  return id >= 0 && Load<uint8_t>(mask.patterns +
                                  (id * mask.block_keys + (key - key_block * mask.block_keys)) *
                                      mask.block_queries +
                                  (query - query_block * mask.block_queries)) == 0;
}

// How much of some pairs the block mask leaves.
RINGFOLD_DEVICE Coverage CoverageOf(const SparseParams& mask, int64_t sequence, Extent heads,
                                    Extent queries, Extent keys) {
  Coverage coverage{.any = false};
  const int first = BlockOf(keys.first, mask.block_keys),
            last = BlockOf(keys.first + keys.count - 1, mask.block_keys);
  const int last_head = heads.first + (mask.head_words == 0 ? 0 : heads.count - 1),
            last_block = BlockOf(queries.first + queries.count - 1, mask.block_queries);
  RINGFOLD_UNROLL_BY(1)
  for (int head = heads.first; head <= last_head; ++head) {
    RINGFOLD_UNROLL_BY(1)
    for (int block = BlockOf(queries.first, mask.block_queries); block <= last_block; ++block) {
      RINGFOLD_UNROLL_BY(1)
      for (int word = first >> 5; word <= last >> 5; ++word) {
        const uint32_t wanted =
            ~0U << Max(0, first - 32 * word) & ~0U >> Max(0, 32 * word + 31 - last);
        const int64_t at = 8 * LineOf(mask, sequence, head, block) + 4 * int64_t{word};
        coverage.any |= (Load<uint32_t>(mask.seen + at) & wanted) != 0;
        coverage.all &= (Load<uint32_t>(mask.whole + at) & wanted) == wanted;
      }
    }
  }
  return coverage;
}

// The keys of one query, or the queries of one key, in rising order.
struct Picks {
  Address list = 0;
  int count = 0;
  int origin = 0;  // What the list has for the token that counts as 0.

  RINGFOLD_DEVICE int At(int index) const {
    return Load<int32_t>(list + 4 * int64_t{index}) - origin;
  }
  // The index of the first from `token` on.
  RINGFOLD_DEVICE int Find(int token) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      const bool is_before = At(middle) < token;
      low = is_before ? middle + 1 : low;
      high = is_before ? high : middle;
    }
    return low;
  }
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_SPARSE_H_

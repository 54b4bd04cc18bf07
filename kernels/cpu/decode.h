// Attention for a few queries against many keys, on one thread.

#ifndef RINGFOLD_KERNELS_CPU_DECODE_H_
#define RINGFOLD_KERNELS_CPU_DECODE_H_

#include <span>

#include "kernels/cpu/tile.h"

namespace ringfold::cpu {

// Whether DecodeTiles takes a tile, and is faster on it than AttendTile.
inline bool SuitsDecoding(const Tile& tile) {
  return tile.tokens * tile.heads <= 8 && tile.key_mask == nullptr && tile.mask.data == nullptr &&
         !tile.dropout.is_on();
}

// Does what AttendTile would for each, in one pass over the keys. They must differ only in their
// heads: each has the KV head after the one before. `later_keys` is null, or what the thread will
// probably read next, which is only prefetched.
void DecodeTiles(std::span<const Tile> tiles, const std::byte* later_keys);

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_DECODE_H_

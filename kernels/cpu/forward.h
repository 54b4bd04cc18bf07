// Gives forward tiles to the kernel that suits them, however their keys are stored.

#ifndef RINGFOLD_KERNELS_CPU_FORWARD_H_
#define RINGFOLD_KERNELS_CPU_FORWARD_H_

#include <span>

#include "kernels/cpu/tile.h"

namespace ringfold::cpu {

// Tiles for one KV head after another, as DecodeTiles takes them.
void AttendHeads(std::span<const Tile> tiles, const std::byte* later_keys);

// As AttendTile, for tiles that differ only in where their keys are, and in how many. Those count
// on from the first's. Several pieces, or keys in 8 bits, are first gathered into the thread's own
// memory, which costs little beside the work of many rows.
void AttendPieces(std::span<const Tile> pieces);

// As AttendTile, for a tile with picks that are all in the band of some of its tokens. Those are
// first gathered if they are in 8 bits, or if it has only a few rows.
void AttendPicks(const Tile& tile);

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_FORWARD_H_

// Flash attention for one tile, on one thread, with the merge fused in.

#ifndef RINGFOLD_KERNELS_CPU_ATTENTION_H_
#define RINGFOLD_KERNELS_CPU_ATTENTION_H_

#include "kernels/cpu/tile.h"

namespace ringfold::cpu {

// Uses the best instruction set of this processor.
void AttendTile(const Tile& tile);

// That set's name.
const char* InstructionSet();

// Whether it is AMX, which small tiles still do without.
bool UsesAmx();

// How many tiles with the same keys it is best given as one.
int64_t MostStackedTiles();

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_ATTENTION_H_

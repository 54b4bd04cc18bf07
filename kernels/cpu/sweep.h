#ifndef RINGFOLD_KERNELS_CPU_SWEEP_H_
#define RINGFOLD_KERNELS_CPU_SWEEP_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/cpu/tiling.h"

namespace ringfold::cpu {

// Runs an Attend step, portion by portion. Its tiles grow with the square of its tokens, so they
// are made a *window* at a time: a *slab* of the queries against a stretch of the keys that they
// see. Windows depend on neither threads nor portions.
class Sweep {
 public:
  // Both arguments must outlive it.
  Sweep(const Addresses& addresses, const Attend& attend);

  // The portions must come in order.
  void Run(Portion portion, Team& team);

 private:
  // The slab that begins at this offset among the queries.
  IndexSet SlabAt(int64_t offset) const;
  // Returns false after the last.
  bool OpenNextWindow();

  const Addresses& at_;
  const Attend& attend_;
  const IndexSet &queries_, &keys_;
  TileSize size_;
  int64_t group_ = 0;
  double work_ = 0;  // Of the whole step.

  int64_t next_query_ = 0, next_stretch_ = 0;
  std::vector<Block> slab_;
  std::optional<Tiling> window_;
  double work_before_ = 0, window_work_ = 0;
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_SWEEP_H_

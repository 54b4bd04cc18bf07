#ifndef RINGFOLD_KERNELS_CPU_PICK_LIST_H_
#define RINGFOLD_KERNELS_CPU_PICK_LIST_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/cpu/tile.h"

namespace ringfold::cpu {

// Collects the keys of a tile that are not consecutive. One list serves every KV head.
class PickList {
 public:
  // Of one KV head. A forward pass has no gradient.
  struct Rows {
    const std::byte *key = nullptr, *value = nullptr, *gradient = nullptr;
  };

  // For a tile with so many rows. Few are worth only keys that stay in the cache once gathered.
  explicit PickList(int64_t rows) : most_(rows <= 32 ? 512 : 4096) { picks_.reserve(most_); }

  bool empty() const { return picks_.empty(); }
  int64_t first_position() const { return first_position_; }
  // Kernels hold positions in float32.
  bool HasRoomFor(int64_t position) const {
    return empty() || (std::ssize(picks_) < most_ && position - first_position_ < 1 << 22);
  }

  void Add(int64_t position, Rows rows, const uint8_t* pattern = nullptr) {
    if (empty()) {
      first_position_ = position;
      first_ = rows;
    }
    picks_.push_back({position - first_position_, rows.key - first_.key, rows.value - first_.value,
                      rows.gradient - first_.gradient, pattern});
    has_patterns_ |= pattern != nullptr;
  }

  // `tile` must begin at the first position.
  Tile Of(Tile tile) const {
    tile.keys = std::ssize(picks_);
    tile.picks = picks_.data();
    tile.has_patterns = has_patterns_;
    return tile;
  }

  void Clear() {
    picks_.clear();
    has_patterns_ = false;
  }

 private:
  const int64_t most_;
  std::vector<Pick> picks_;
  int64_t first_position_ = 0;
  Rows first_;
  bool has_patterns_ = false;
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_PICK_LIST_H_

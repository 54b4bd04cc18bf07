#ifndef RINGFOLD_KERNELS_CPU_TILE_H_
#define RINGFOLD_KERNELS_CPU_TILE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "engine/base/tensor.h"
#include "engine/problem/visibility.h"
#include "engine/schedule/addresses.h"

namespace ringfold::cpu {

// A key of a tile whose keys are not consecutive. The offsets are from the first's rows.
struct Pick {
  int64_t position = 0;
  int64_t key = 0, value = 0, gradient = 0;
  const uint8_t* pattern = nullptr;  // By token: whether it sees the key. Null if they all do.
};

// Consecutive query tokens with some heads that share a KV head, against some keys. Tokens and keys
// count from 0 within the tile. The band and the masks go by a key's *position*, which is the same
// unless the keys are picked. Strides are in bytes. The kernels trust all of it.
struct Tile {
  DType dtype = DType::kFloat32;
  int64_t head_dim = 0, value_dim = 0;
  int64_t tokens = 0, heads = 0, keys = 0;

  const Pick* picks = nullptr;  // In rising order.
  bool has_patterns = false;

  Strided queries, key_rows, value_rows;
  Strided key_scales, value_scales;  // If those are in 8 bits, which AttendTile does not take.
  Strided douts, lses;  // In a backward pass: the gradient of out, and the forward pass's lse.

  // The state that the tile is folded into, of `state_heads` rows to a token.
  float* out = nullptr;
  float* lse = nullptr;
  int64_t state_heads = 0;

  // In a backward pass: the keys' gradients, and the factor that makes the given lse natural.
  float* gradients = nullptr;
  int64_t gradient_stride = 0;  // In floats.
  float lse_unit = 1;

  float scale = 1, softcap = 0;
  Band band;
  const float* slopes = nullptr;  // By head. ALiBi subtracts slope * |key - (token + shift)|.
  int64_t shift = 0;
  const uint8_t* key_mask = nullptr;  // Key j is visible if bit first_key + j is set.
  Dropout dropout;
  int64_t sequence = 0, first_head = 0, first_query = 0, first_key = 0;  // In the request.

  struct Mask {
    DType dtype = DType::kBool;
    const std::byte* data = nullptr;
    int64_t token_stride = 0, head_stride = 0, key_stride = 0;  // 0 broadcasts.
    const RowBias* biases = nullptr;  // If it is floating, `bias_heads` to a token.
    int64_t bias_heads = 0;

    RowBias BiasOf(int64_t token, int64_t head) const {
      return biases == nullptr ? RowBias()
                               : biases[token * bias_heads + (bias_heads > 1 ? head : 0)];
    }
  } mask;

  int64_t PositionOf(int64_t key) const { return picks != nullptr ? picks[key].position : key; }
  // From the first of some keys to the last.
  Range PositionsOf(Range some) const {
    return {PositionOf(some.begin), PositionOf(some.end - 1) + 1};
  }
  // Those of them that are in the band of some of the tokens.
  Range KeysSeen(Range by, Range some) const {
    const Range seen = band.KeysSeen(by, PositionsOf(some));
    if (picks == nullptr) return seen;
    const auto find = [&](int64_t position) {
      return std::ranges::lower_bound(picks + some.begin, picks + some.end, position, {},
                                      &Pick::position) -
             picks;
    };
    return {find(seen.begin), find(seen.end)};
  }
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_TILE_H_

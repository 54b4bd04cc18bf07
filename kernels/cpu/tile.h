#ifndef RINGFOLD_KERNELS_CPU_TILE_H_
#define RINGFOLD_KERNELS_CPU_TILE_H_

#include <cstddef>
#include <cstdint>

#include "engine/base/tensor.h"
#include "engine/problem/visibility.h"
#include "engine/schedule/addresses.h"

namespace ringfold::cpu {

// Consecutive query tokens with some heads that share a KV head, against consecutive keys. Tokens
// and keys count from 0 within the tile. Strides are in bytes. The kernels trust all of it.
struct Tile {
  DType dtype = DType::kFloat32;
  int64_t head_dim = 0, value_dim = 0;
  int64_t tokens = 0, heads = 0, keys = 0;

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
                               : biases[token * bias_heads + (head_stride != 0 ? head : 0)];
    }
  } mask;
};

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_TILE_H_

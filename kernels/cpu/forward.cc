#include "kernels/cpu/forward.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/copy.h"
#include "kernels/cpu/decode.h"
#include "kernels/cpu/float8.h"

namespace ringfold::cpu {
namespace {

void Gather(const Tile& piece, const Strided& from, const Strided& scales, int64_t size,
            const Strided& to) {
  if (scales.data != nullptr)
    return DecodeRows({piece.dtype, to, from, scales, piece.keys, 1, size});
  CopyRows(to.data, to.token_stride, from.data, from.token_stride, piece.keys,
           size * SizeOf(piece.dtype));
}

}  // namespace

void AttendHeads(std::span<const Tile> tiles, const std::byte* later_keys) {
  if (std::ranges::all_of(tiles, SuitsDecoding)) return DecodeTiles(tiles, later_keys);
  for (const Tile& tile : tiles) AttendPieces({&tile, 1});
}

void AttendPieces(std::span<const Tile> pieces) {
  if (pieces.size() == 1 && pieces[0].key_scales.data == nullptr) return AttendTile(pieces[0]);
  Tile whole = pieces[0];
  const bool is_latent = whole.value_rows.data == whole.key_rows.data &&
                         whole.value_rows.token_stride == whole.key_rows.token_stride &&
                         whole.value_dim <= whole.head_dim;
  const int64_t value_column = is_latent ? 0 : whole.head_dim * SizeOf(whole.dtype),
                stride = (whole.head_dim + (is_latent ? 0 : whole.value_dim)) * SizeOf(whole.dtype);
  whole.keys = 0;
  for (const Tile& piece : pieces) whole.keys += piece.keys;
  thread_local std::vector<std::byte> gathered;
  gathered.resize(std::max<size_t>(gathered.size(), whole.keys * stride));
  whole.key_rows = {gathered.data(), stride};
  whole.value_rows = {gathered.data() + value_column, stride};
  whole.key_scales = whole.value_scales = {};

  std::byte* next = gathered.data();
  for (const Tile& piece : pieces) {
    Gather(piece, piece.key_rows, piece.key_scales, piece.head_dim, {next, stride});
    if (!is_latent)
      Gather(piece, piece.value_rows, piece.value_scales, piece.value_dim,
             {next + value_column, stride});
    next += piece.keys * stride;
  }
  AttendTile(whole);
}

}  // namespace ringfold::cpu

#include "kernels/cpu/forward.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/copy.h"
#include "kernels/cpu/decode.h"
#include "kernels/cpu/float8.h"

namespace ringfold::cpu {
namespace {

// Keys and their values side by side, in the tile's own type and the thread's own memory.
class Gathered {
 public:
  Gathered(const Tile& like, int64_t keys)
      : like_(like),
        is_latent_(like.value_rows.data == like.key_rows.data &&
                   like.value_rows.token_stride == like.key_rows.token_stride &&
                   like.value_dim <= like.head_dim),
        element_bytes_(SizeOf(like.dtype)),
        value_column_(is_latent_ ? 0 : like.head_dim * element_bytes_),
        stride_((like.head_dim + (is_latent_ ? 0 : like.value_dim)) * element_bytes_) {
    thread_local std::vector<std::byte> memory;
    memory.resize(std::max<size_t>(memory.size(), keys * stride_));
    next_ = first_ = memory.data();
  }

  int64_t stride() const { return stride_; }

  // Some consecutive keys of a tile, from so many bytes past its first.
  void Add(const Tile& from, int64_t count, int64_t to_key = 0, int64_t to_value = 0) {
    Copy(from.key_rows, from.key_scales, to_key, count, like_.head_dim, next_);
    if (!is_latent_)
      Copy(from.value_rows, from.value_scales, to_value, count, like_.value_dim,
           next_ + value_column_);
    next_ += count * stride_;
  }

  void Prefetch(const Pick& pick) const {
    const int64_t element = like_.key_scales.data != nullptr ? 1 : element_bytes_;
    for (int64_t at = 0; at < like_.head_dim * element; at += 64)
      __builtin_prefetch(like_.key_rows.data + pick.key + at);
    for (int64_t at = 0; !is_latent_ && at < like_.value_dim * element; at += 64)
      __builtin_prefetch(like_.value_rows.data + pick.value + at);
  }

  Tile tile() const {
    Tile whole = like_;
    whole.keys = (next_ - first_) / stride_;
    whole.key_rows = {first_, stride_};
    whole.value_rows = {first_ + value_column_, stride_};
    whole.key_scales = whole.value_scales = {};
    return whole;
  }

 private:
  void Copy(Strided from, Strided scales, int64_t offset, int64_t count, int64_t size,
            std::byte* to) const {
    from.data += offset;
    if (scales.data != nullptr) {
      scales.data += offset;
      DecodeRows({like_.dtype, {to, stride_}, from, scales, count, 1, size});
    } else if (count == 1) {
      std::memcpy(to, from.data, size * element_bytes_);
    } else {
      CopyRows(to, stride_, from.data, from.token_stride, count, size * element_bytes_);
    }
  }

  const Tile& like_;
  const bool is_latent_;
  const int64_t element_bytes_, value_column_, stride_;
  std::byte *first_, *next_;
};

}  // namespace

void AttendHeads(std::span<const Tile> tiles, const std::byte* later_keys) {
  if (std::ranges::all_of(tiles, SuitsDecoding)) return DecodeTiles(tiles, later_keys);
  for (const Tile& tile : tiles) AttendPieces({&tile, 1});
}

void AttendPieces(std::span<const Tile> pieces) {
  if (pieces.size() == 1 && pieces[0].key_scales.data == nullptr) return AttendTile(pieces[0]);
  int64_t keys = 0;
  for (const Tile& piece : pieces) keys += piece.keys;
  Gathered gathered(pieces[0], keys);
  for (const Tile& piece : pieces) gathered.Add(piece, piece.keys);
  AttendTile(gathered.tile());
}

void AttendPicks(const Tile& tile) {
  constexpr int64_t kPicksAhead = 6;
  // Then no rule is left that goes by a key's position.
  const bool decodes =
      tile.tokens == 1 && tile.slopes == nullptr && !tile.has_patterns && SuitsDecoding(tile);
  if (!decodes && tile.key_scales.data == nullptr) return AttendTile(tile);
  Gathered gathered(tile, tile.keys);
  for (int64_t j = 0; j < tile.keys; ++j) {
    if (j + kPicksAhead < tile.keys) gathered.Prefetch(tile.picks[j + kPicksAhead]);
    gathered.Add(tile, 1, tile.picks[j].key, tile.picks[j].value);
  }
  Tile whole = gathered.tile();
  if (decodes) {
    whole.picks = nullptr;
    whole.band = Band::Of({}, {});
    return DecodeTiles({&whole, 1}, /*later_keys=*/nullptr);
  }
  std::vector<Pick> picks(tile.picks, tile.picks + tile.keys);
  for (int64_t j = 0; j < tile.keys; ++j) picks[j].key = picks[j].value = j * gathered.stride();
  whole.picks = picks.data();
  AttendTile(whole);
}

}  // namespace ringfold::cpu

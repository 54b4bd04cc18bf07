// One block's work in a backward kernel. With weights P = exp(score - lse), after dropout P',
//
//     score = Q K^T      dP = dout V^T      dS = scale * (P' * dP - P * dot(dout, out))
//     dq += dS K         dk += dS^T Q       dv += P'^T dout
//
// One launch gathers dq with queries as rows, and another dk and dv with keys as rows. Both compute
// the first line. That is seven products instead of five, but every sum then has one owner and one
// order, so there are no atomics and the bits never vary.
//
// The two are mirror images. A token has two *operands*, q and dout or k and v: the product of a
// row's and a column's first operands is the score, and that of the second ones is dP.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_GRADIENT_TILE_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_GRADIENT_TILE_H_

#include "kernels/cuda/device/patch_view.h"

namespace ringfold::cuda {

// What a query brings besides its operands, as the request gave and as Reset left it.
struct alignas(8) QueryStats {
  float lse, dot;
};

struct PairGradient {
  float weight = 0, slope = 0;  // P' and dS.
};

template <bool kOfKeys>
class GradientTile {
 public:
  RINGFOLD_DEVICE GradientTile(const AttendParams& params, int rows, int parts)
      : params_(params),
        patch_(params, Index(params)),
        part_(BlockIndex() % parts),
        own_head_(BlockIndex() % params.blocks_per_tile / parts) {
    const Patch patch = patch_.get();
    first_ = static_cast<int>(Index(params) - patch.first_tile) * rows;
    band_ = kOfKeys ? TileBand(first_, Min(rows, patch.key_count - first_), patch.query_count,
                               -patch.highest, -patch.lowest)
                    : TileBand(first_, Min(rows, patch.query_count - first_), patch.key_count,
                               patch.lowest, patch.highest);
  }

  RINGFOLD_DEVICE const TileBand& band() const { return band_; }
  RINGFOLD_DEVICE bool HasWork() const { return !band_.empty() && !patch_.IsDone(); }
  RINGFOLD_DEVICE int part() const { return part_; }
  // The query heads to go through.
  RINGFOLD_DEVICE int first_head() const {
    return kOfKeys ? patch_.FirstHeadOf(own_head_) : own_head_;
  }
  RINGFOLD_DEVICE int end_head() const {
    return kOfKeys ? patch_.FirstHeadOf(own_head_ + 1) : own_head_ + 1;
  }

  // Some columns of one head.
  struct Cursor {
    int head, column;
  };
  // From one on, the next `count` of which the masks leave some, or else end_head(). All the
  // block's threads must call it.
  RINGFOLD_DEVICE Cursor Seek(Cursor at, int count) const {
    while (at.head < end_head()) {
      const int left = Min(count, band_.end - at.column);
      if (left <= 0) {
        at = {at.head + 1, band_.begin};
      } else if (!Covered(at, left).any) {
        at.column = patch_.EndOfBlock(at.column + left - 1, !kOfKeys);
      } else if (params_.has_mask && !AnyInBlock(ShowsSome(at, left))) {
        at.column += count;
      } else {
        break;
      }
    }
    return at;
  }
  RINGFOLD_DEVICE bool Covers(Cursor at, int count) const {
    return band_.Covers(at.column, count) && Covered(at, count).all;
  }
  RINGFOLD_DEVICE Picks PicksOf(int row) const {
    return kOfKeys ? patch_.QueriesOf(first_ + row) : patch_.KeysOf(first_ + row);
  }

  RINGFOLD_DEVICE int SizeOf(int operand) const {
    return operand == 0 ? params_.head_dim : params_.value_dim;
  }
  RINGFOLD_DEVICE Address Row(int row, int operand) const {
    return kOfKeys ? Key(first_ + row, own_head_, operand)
                   : Query(first_ + row, own_head_, operand);
  }
  RINGFOLD_DEVICE Address Column(int column, int head, int operand) const {
    return kOfKeys ? Query(column, head, operand) : Key(column, patch_.KvHeadOf(head), operand);
  }
  RINGFOLD_DEVICE int64_t RowStride(int operand) const {
    return kOfKeys ? KeyStride(operand) : QueryStride(operand);
  }
  RINGFOLD_DEVICE int64_t ColumnStride(int operand) const {
    return kOfKeys ? QueryStride(operand) : KeyStride(operand);
  }
  // Of the row's operand, in float32.
  RINGFOLD_DEVICE Address Gradient(int row, int operand) const {
    if (!kOfKeys) return patch_.Sums(first_ + row, own_head_);
    return operand == 0 ? patch_.KeyGradient(first_ + row, own_head_)
                        : patch_.ValueGradient(first_ + row, own_head_);
  }

  // Where the QueryStats of a pair are.
  RINGFOLD_DEVICE Address Lse(int row, int column, int head) const {
    return patch_.GivenLse(QueryOf(row, column), head);
  }
  RINGFOLD_DEVICE Address Dot(int row, int column, int head) const {
    return patch_.Stats(QueryOf(row, column), head);
  }

  RINGFOLD_DEVICE bool Drops(int row, int column, int head) const {
    return patch_.Drops(QueryOf(row, column), head, KeyOf(row, column));
  }

  // With every rule. A hidden pair gets zeros, whatever the arguments hold.
  RINGFOLD_DEVICE PairGradient Differentiate(float dot, float dp, QueryStats stats, bool is_dropped,
                                             int row, int column, int head) const {
    if (!band_.Holds(row, column) || IsInfinite(stats.lse)) return {};
    const int query = QueryOf(row, column), key = KeyOf(row, column);
    const float capped = patch_.Capped(dot), score = patch_.Masked(capped, query, head, key);
    const float weight = expf(score - patch_.RelativeLse(stats.lse, query, head));
    if (score == kNegativeInfinity || weight == 0) return {};
    const float draw = is_dropped ? 0 : params_.dropout.boost;
    const float tanh = params_.softcap > 0 ? capped / params_.softcap : 0;
    // A dout that is not finite must reach dv, even if the kernel has cleared it.
    return {weight * draw + 0 * stats.dot,
            weight * params_.scale * (1 - tanh * tanh) * (dp * draw - stats.dot)};
  }

 private:
  // The tiles with the most causal work start first.
  static RINGFOLD_DEVICE int64_t Index(const AttendParams& params) {
    const int64_t index = BlockIndex() / params.blocks_per_tile;
    return kOfKeys ? index : params.tiles - 1 - index;
  }

  RINGFOLD_DEVICE Coverage Covered(Cursor at, int count) const {
    const Extent rows{first_, band_.tokens}, columns{at.column, count};
    return patch_.Covered({at.head, 1}, kOfKeys ? columns : rows, kOfKeys ? rows : columns);
  }
  // Of this thread's share of the pairs.
  RINGFOLD_DEVICE bool ShowsSome(Cursor at, int count) const {
    RINGFOLD_UNROLL_BY(1)
    for (int i = ThreadIndex(); i < band_.tokens * count; i += kThreads) {
      const int row = i / count, column = at.column + i % count;
      if (patch_.IsShown(QueryOf(row, column), at.head, KeyOf(row, column))) return true;
    }
    return false;
  }

  RINGFOLD_DEVICE int QueryOf(int row, int column) const { return kOfKeys ? column : first_ + row; }
  RINGFOLD_DEVICE int KeyOf(int row, int column) const { return kOfKeys ? first_ + row : column; }
  RINGFOLD_DEVICE Address Query(int query, int head, int operand) const {
    return operand == 0 ? patch_.Query(query, head) : patch_.Dout(query, head);
  }
  RINGFOLD_DEVICE Address Key(int key, int kv_head, int operand) const {
    return operand == 0 ? patch_.Key(key, kv_head) : patch_.Value(key, kv_head);
  }
  RINGFOLD_DEVICE int64_t QueryStride(int operand) const {
    return operand == 0 ? params_.strides.q.token : params_.strides.dout.token;
  }
  RINGFOLD_DEVICE int64_t KeyStride(int operand) const {
    return operand == 0 ? params_.strides.k.token : params_.strides.v.token;
  }

  const AttendParams& params_;
  const PatchView patch_;
  const int part_, own_head_;
  int first_;
  TileBand band_;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_GRADIENT_TILE_H_

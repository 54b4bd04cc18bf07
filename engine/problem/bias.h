// How a floating mask is added to the scores, on every backend.
//
// A row whose keys all have a bias of -1e9 has an lse near -1e9, where float32 cannot tell one key
// from a thousand, so its partial results could not be weighed. Therefore a *survey* first finds
// each row's largest visible bias. Scores and partial lse are kept relative to that *offset*, which
// is the same in every plan, and only the final lse has it added again.

#ifndef RINGFOLD_ENGINE_PROBLEM_BIAS_H_
#define RINGFOLD_ENGINE_PROBLEM_BIAS_H_

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "engine/base/everywhere.h"

namespace ringfold {

// Rounds to float32, but what is finite stays so.
RINGFOLD_EVERYWHERE inline float Saturated(double x) {
  if (fabs(x) > FLT_MAX && fabs(x) < INFINITY) return x < 0 ? -FLT_MAX : FLT_MAX;
  return static_cast<float>(x);
}

// An lse in another base. One near float32's limit must not come to look empty.
RINGFOLD_EVERYWHERE inline float Rebased(float lse, float factor) {
  const float product = lse * factor;
  if (fabsf(product) == INFINITY && fabsf(lse) < INFINITY) return lse < 0 ? -FLT_MAX : FLT_MAX;
  return product;
}

// The largest bias among some of a row's keys, and how many have it.
struct alignas(8) RowBias {
  float top = -INFINITY;
  int32_t ties = 0;

  RINGFOLD_EVERYWHERE void Join(RowBias other) {
    if (other.top >= top) *this = {other.top, other.ties + (other.top == top ? ties : 0)};
  }

  RINGFOLD_EVERYWHERE float offset() const { return fabsf(top) < INFINITY ? top : 0; }

  // A score is (dot + (bias - early())) - late(). A huge bias is added whole, so that it absorbs
  // the dot product as it does in PyTorch's float32.
  RINGFOLD_EVERYWHERE float late() const { return fabsf(offset()) < 0x1p24f ? 0 : top; }
  RINGFOLD_EVERYWHERE float early() const { return offset() - late(); }

  // A bias this low leaves its key no weight beside the top, so the key is skipped as a hidden one
  // is. That takes in the lowest value of each type.
  RINGFOLD_EVERYWHERE float Floor(bool is_float16) const {
    const float floor = is_float16 ? -65504.0f : -0x1p100f;
    return top > floor / 2 ? floor : -INFINITY;
  }

  // A finished lse, which times `unit` is natural, relative to the offset again. If the top has
  // absorbed the lse too, the keys that tie share the weight.
  RINGFOLD_EVERYWHERE float Relative(float lse, float unit) const {
    const float slack = unit == 1 ? 0 : 0x1p-22f * fabsf(lse);
    if (late() != 0 && fabsf(lse - Rebased(top, 1 / unit)) <= slack)
      return logf(static_cast<float>(ties));
    return lse * unit - offset();
  }
};

// Consecutive queries that read the same row of the mask, or whose rows have one element. Counting
// both from 0, query i sees those of the keys with lowest <= key - i <= highest. There are at most
// highest - lowest + 1 queries.
struct BiasGroup {
  int64_t queries = 0, keys = 0, lowest = 0, highest = 0;

  // Takes time for queries plus keys. The first query's last key is a pivot that no query's keys
  // begin after, so one pass gathers what lies before it and another what lies behind. `rows` has:
  //   Scan(begin, end)       the RowBias of some keys, with zeros if a row has one element
  //   OwnBias(i)             that one element, and otherwise 0
  //   Get(i), Set(i, bias)   the results
  template <typename Rows>
  RINGFOLD_EVERYWHERE void Survey(const Rows& rows) const {
    const int64_t pivot = Clamped(highest + 1);
    RowBias before, behind;
    for (int64_t i = queries - 1, end = pivot; i >= 0; end = Clamped(i-- + lowest)) {
      before.Join(rows.Scan(Clamped(i + lowest), end));
      rows.Set(i, before);
    }
    for (int64_t i = 0, begin = pivot; i < queries; begin = Clamped(++i + highest)) {
      behind.Join(rows.Scan(begin, Clamped(i + highest + 1)));
      RowBias all = rows.Get(i);
      all.Join(behind);
      all.top += rows.OwnBias(i);
      rows.Set(i, all);
    }
  }

  RINGFOLD_EVERYWHERE int64_t Clamped(int64_t key) const {
    return key < 0 ? 0 : (key < keys ? key : keys);
  }
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_BIAS_H_

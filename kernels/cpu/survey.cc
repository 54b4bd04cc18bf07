#include "kernels/cpu/survey.h"

#include <algorithm>

#include "engine/base/util.h"
#include "engine/problem/visibility.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/survey.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/mask-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {
namespace {

// What BiasGroup::Survey works on.
struct Rows {
  const DenseMask& mask;
  const std::vector<uint8_t>& key_mask;
  int64_t first_key;
  const std::byte* elements;  // Of the first query and key.
  std::byte* biases;
  int64_t element_stride, bias_stride;  // From one query to the next.

  // If there is one, the group is one query.
  const Sparsity* sparsity;
  int64_t row, head, query;

  RowBias Scan(int64_t begin, int64_t end) const {
    if (sparsity == nullptr) return ScanRun(begin, end, nullptr);
    RowBias all;
    sparsity->ForEachRun(row, head, query, Range{begin, std::max(begin, end)}.Shifted(first_key),
                         [&](Range run, const uint8_t* pattern) HWY_ATTR {
                           all.Join(ScanRun(run.begin - first_key, run.end - first_key, pattern));
                         });
    return all;
  }

  RowBias ScanRun(int64_t begin, int64_t end, const uint8_t* pattern) const {
    constexpr int64_t kChunk = 1024;
    const int64_t first = begin;
    RowBias all;
    for (; begin < end; begin += kChunk) {
      const int64_t count = std::min(kChunk, end - begin), padded = RoundUp(count, kLanes);
      HWY_ALIGN float chunk[kChunk];
      if (mask.keys == 1) {
        std::fill_n(chunk, count, 0.0f);
      } else {
        ReadBiases(mask.dtype, elements + begin * SizeOf(mask.dtype), count,
                   [&](int64_t j, Vector bias) HWY_ATTR { hn::Store(bias, kFloats, chunk + j); });
      }
      std::fill(chunk + count, chunk + padded, kMinusInfinity);
      for (int64_t j = 0, bit = first_key + begin; j < count && !key_mask.empty(); ++j, ++bit) {
        if ((key_mask[bit / 8] >> (bit % 8) & 1) == 0) chunk[j] = kMinusInfinity;
      }
      for (int64_t j = 0; j < count && pattern != nullptr && sparsity->blocks; ++j) {
        if (pattern[(begin - first + j) * sparsity->blocks->block_queries] == 0)
          chunk[j] = kMinusInfinity;
      }
      Vector top = hn::Set(kFloats, kMinusInfinity);
      for (int64_t j = 0; j < padded; j += kLanes) top = hn::Max(top, hn::Load(kFloats, chunk + j));
      top = hn::MaxOfLanes(kFloats, top);
      size_t ties = 0;
      for (int64_t j = 0; j < padded; j += kLanes)
        ties += hn::CountTrue(kFloats, hn::Eq(top, hn::Load(kFloats, chunk + j)));
      if (hn::GetLane(top) > kMinusInfinity)
        all.Join({hn::GetLane(top), static_cast<int32_t>(ties)});
    }
    return all;
  }

  float OwnBias(int64_t i) const {
    float own = 0;
    ReadBiases(mask.dtype, elements + i * element_stride, mask.keys == 1 ? 1 : 0,
               [&](int64_t, Vector bias) HWY_ATTR { own = hn::GetLane(bias); });
    return own;
  }

  RowBias& Get(int64_t i) const { return *reinterpret_cast<RowBias*>(biases + i * bias_stride); }
  void Set(int64_t i, RowBias bias) const { Get(i) = bias; }
};

}  // namespace

void SurveyBiases(const Addresses& at, const Reset& reset, const IndexSet& queries) {
  const Problem& problem = at.problem();
  if (!problem.dense_mask) return;
  const DenseMask& mask = *problem.dense_mask;
  const Buffer& biases = at.buffer(reset.state.biases);
  ForEachBlock(problem, queries, [&](const Block& block) {
    const int64_t most = mask.is_full() || problem.sparsity
                             ? 1
                             : block.band.highest - block.band.lowest + 1,
                  key = block.keys.begin;
    for (int64_t query = block.queries.begin; query < block.queries.end; query += most) {
      const BiasGroup group{std::min(most, block.queries.end - query), block.keys.size(),
                            block.band.lowest + query - key, block.band.highest + query - key};
      for (int64_t head = biases.heads.begin; head < biases.heads.end; ++head) {
        group.Survey(Rows{
            mask, problem.key_mask, key,
            at.Row(reset.mask, mask.TokenOf(query), mask.HeadsOf({head, head + 1}).begin) +
                mask.ColumnOf(key) * SizeOf(mask.dtype),
            at.Row(reset.state.biases, query, head),
            mask.queries > 1 ? at.StridesOf(reset.mask).token_stride : 0, biases.token_bytes(),
            problem.sparsity ? &*problem.sparsity : nullptr, block.sequence->row, head, query});
      }
    }
  });
}

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfold::cpu {

HWY_EXPORT(SurveyBiases);

void SurveyBiases(const Addresses& at, const Reset& reset, const IndexSet& queries) {
  HWY_DYNAMIC_DISPATCH(SurveyBiases)(at, reset, queries);
}

}  // namespace ringfold::cpu
#endif

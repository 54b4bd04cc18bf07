// The kernels that go with a library's attention kernel, which takes and gives 16-bit rows.
//
// Such a kernel multiplies hidden values by a weight of 0, so its results are spoilt by one that is
// not finite. Each piece of its work has a *guard*, which ScreenRows then zeroes. The library's
// results for that piece are ignored, and our own kernel, which stands by, does it instead.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_ROW_RUNS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_ROW_RUNS_H_

#include "kernels/cuda/device/common.h"

namespace ringfold::cuda {

// Eight elements of one row. Lanes past the last row have none, but still come along.
struct RowChunk {
  bool exists;
  int64_t token;
  int head, first;

  RINGFOLD_DEVICE Address In(Address rows, Strides strides, int element_bytes = 0) const {
    return rows + token * strides.token + head * strides.head + first * element_bytes;
  }
};

enum class Runs : uint8_t { kAll, kOfLibrary, kOfOurs };

// Calls visit(run, first row, end row) for this block's share of those runs.
template <Runs kWhich, typename Visitor>
RINGFOLD_DEVICE void ForEachShare(const RunParams& params, Visitor visit) {
  for (int64_t block = BlockIndex(); block < params.blocks; block += BlockCount()) {
    const auto run = Load<RowRun>(FindRecord<RowRun>(params.runs, params.run_count, block));
    if constexpr (kWhich != Runs::kAll) {
      const bool is_ours = run.guard < 0 || Load<int32_t>(params.guards + run.guard) == 0;
      if (is_ours != (kWhich == Runs::kOfOurs)) continue;
    }
    const int64_t first = (block - run.first_block) * kRunRows;
    visit(run, first, Min(first + kRunRows, run.tokens * params.heads));
  }
}

// Calls visit(run, chunk) for this thread's chunks. All of a row's are in one warp, and its last
// call has the row's first chunk.
template <Runs kWhich, typename Visitor>
RINGFOLD_DEVICE void ForEachChunk(const RunParams& params, Visitor visit) {
  const int lanes = params.dim <= 64 ? 8 : (params.dim <= 128 ? 16 : 32);
  const int last = (params.dim - 1) / (8 * lanes) * 8 * lanes;
  ForEachShare<kWhich>(params, [&](const RowRun& run, int64_t begin, int64_t end) {
    const int64_t token = begin / params.heads;
    const int skipped = static_cast<int>(begin - token * params.heads);
    for (int rows = 0; rows < end - begin; rows += kThreads / lanes) {
      const int row = rows + ThreadIndex() / lanes;
      for (int d = last; d >= 0; d -= 8 * lanes) {
        const int first = d + ThreadIndex() % lanes * 8;
        visit(run, RowChunk{row < end - begin && first < params.dim,
                            token + (skipped + row) / params.heads, (skipped + row) % params.heads,
                            first});
      }
    }
  });
}

RINGFOLD_DEVICE void Withhold(const RunParams& params, const RowRun& run) {
  Store<int32_t>(params.guards + run.guard, 0);
}

// Zeroes the guard of each run with an element that is not finite, or whose products might not be.
RINGFOLD_DEVICE void ScreenRows(const RunParams& params) {
  constexpr uint32_t kTwoToThe48 = (127 + 48) << 7;
  const uint32_t least =
      params.dtype == Element::kFloat16 ? kInfinity<Element::kFloat16> : kTwoToThe48;
  ForEachChunk<Runs::kAll>(params, [&](const RowRun& run, const RowChunk& chunk) {
    if (!chunk.exists) return;
    const auto pairs = Load<Bundle<uint32_t, 4>>(chunk.In(run.from, params.from, 2));
    uint32_t any = 0;
    RINGFOLD_UNROLL
    for (const uint32_t pair : pairs.at) any |= AtLeast(pair, least);
    if (any != 0) Withhold(params, run);
  });
}

// Calls visit(run, chunk) for this thread's row, if it has one.
template <Runs kWhich, typename Visitor>
RINGFOLD_DEVICE void ForEachRow(const RunParams& params, Visitor visit) {
  static_assert(kRunRows == kThreads);
  ForEachShare<kWhich>(params, [&](const RowRun& run, int64_t begin, int64_t end) {
    const int64_t row = begin + ThreadIndex();
    if (row < end)
      visit(run, RowChunk{true, row / params.heads, static_cast<int>(row % params.heads), 0});
  });
}

// Copies a backward pass's lse as a natural logarithm, and screens it.
RINGFOLD_DEVICE void StageLse(const RunParams& params) {
  ForEachRow<Runs::kAll>(params, [&](const RowRun& run, const RowChunk& row) {
    const auto lse = Load<float>(row.In(run.from_lse, params.from_lse));
    const bool is_finite = fabsf(lse) < INFINITY;
    if (!is_finite) Withhold(params, run);
    Store(row.In(run.to_lse, params.to_lse), is_finite ? lse * params.lse_unit : 0.0F);
  });
}

// Empties the rows of the state that the library has spoilt.
RINGFOLD_DEVICE void ClearLse(const RunParams& params) {
  ForEachRow<Runs::kOfOurs>(params, [&](const RowRun& run, const RowChunk& row) {
    Store(row.In(run.to_lse, params.to_lse), float{kNegativeInfinity});
  });
}

RINGFOLD_DEVICE Bundle<float, 4> Half(const Bundle<float, 8>& all, int half) {
  return {{all.at[4 * half], all.at[4 * half + 1], all.at[4 * half + 2], all.at[4 * half + 3]}};
}

// Folds the library's partial results into the state.
RINGFOLD_DEVICE void FoldRows(const RunParams& params) {
  ForEachChunk<Runs::kOfLibrary>(params, [&](const RowRun& run, const RowChunk& chunk) {
    const Address lse = chunk.In(run.to_lse, params.to_lse);
    float old_lse = 0, new_lse = kNegativeInfinity;
    Bundle<float, 8> terms = {};
    if (chunk.exists) {
      old_lse = Load<float>(lse);
      new_lse = Load<float>(chunk.In(run.from_lse, params.from_lse));
      terms = LoadFloats<8>(params.dtype, chunk.In(run.from, params.from, 2));
    }
    SyncWarp();  // Every lane of the row has read its lse.
    if (new_lse == kNegativeInfinity) return;
    const Fold fold(old_lse, new_lse, /*sum=*/1);
    const Address out = chunk.In(run.to, params.to, sizeof(float));
    fold.Apply(out, Half(terms, 0));
    fold.Apply(out + 4 * sizeof(float), Half(terms, 1));
    if (chunk.first == 0) Store(lse, fold.lse);
  });
}

// Adds the library's gradients to those in float32.
RINGFOLD_DEVICE void AddRows(const RunParams& params) {
  ForEachChunk<Runs::kOfLibrary>(params, [&](const RowRun& run, const RowChunk& chunk) {
    if (!chunk.exists) return;
    const auto terms = LoadFloats<8>(params.dtype, chunk.In(run.from, params.from, 2));
    const Address to = chunk.In(run.to, params.to, sizeof(float));
    AddTo(to, Half(terms, 0));
    AddTo(to + 4 * sizeof(float), Half(terms, 1));
  });
}

// Rounds the state into the result, for the rows that the library has not written there itself.
RINGFOLD_DEVICE void RoundRows(const RunParams& params) {
  ForEachChunk<Runs::kOfOurs>(params, [&](const RowRun& run, const RowChunk& chunk) {
    if (!chunk.exists) return;
    const bool is_empty = Load<float>(chunk.In(run.from_lse, params.from_lse)) == kNegativeInfinity;
    RINGFOLD_UNROLL
    for (int i = 0; i < 8; i += 4) {
      Bundle<float, 4> sums = {};
      if (!is_empty) sums = Load<Bundle<float, 4>>(chunk.In(run.from, params.from, 4) + 4 * i);
      StoreFloats(params.dtype, chunk.In(run.to, params.to, 2) + 2 * i, sums);
    }
  });
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_ROW_RUNS_H_

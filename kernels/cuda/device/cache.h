// The first and the last kernel of a step on a paged cache. The first does on the GPU what the host
// does for other plans: it turns lengths into patches.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_CACHE_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_CACHE_H_

#include "engine/problem/bias.h"
#include "kernels/cuda/device/float8.h"
#include "kernels/cuda/device/splits.h"

namespace ringfold::cuda {

// How many of the partial results a sequence uses: its share of the patches that fill the GPU once.
// More would leave the GPU nearly idle during the last of them.
RINGFOLD_DEVICE int64_t SplitsOf(const CacheParams& params, int64_t keys) {
  if (params.partials.count == 1 || params.step.sequences == 1) return params.partials.count;
  float total = 0;
  for (int sequence = Lane(); sequence < params.step.sequences; sequence += kWarpSize) {
    const CachedSequence s = params.step.Read<DeviceReader>(sequence);
    total += static_cast<float>(s.end_slot - s.first_slot);
  }
  const float share = static_cast<float>(keys * params.busy_patches) / fmaxf(WarpSum(total), 1);
  return Clamped(static_cast<int64_t>(share + 0.01F), 1, params.partials.count);
}

// One block.
RINGFOLD_DEVICE void WritePatch(const CacheParams& params) {
  const CacheStep& step = params.step;
  const Partials& partials = params.partials;
  const int64_t sequence = BlockIndex() / partials.count, split = BlockIndex() % partials.count;
  const CachedSequence s = step.Read<DeviceReader>(sequence);
  const int64_t splits = SplitsOf(params, s.end_slot - s.first_slot),
                share = (s.end_slot - s.first_slot + splits - 1) / splits;
  const int64_t keys =
      Max<int64_t>(kLeastSplitKeys, (share + kKeyMultiple - 1) / kKeyMultiple * kKeyMultiple);
  const auto begin = static_cast<int32_t>(Min<int64_t>(s.first_slot + split * keys, s.end_slot));
  const auto end = static_cast<int32_t>(Min<int64_t>(begin + keys, s.end_slot));

  const int64_t page_tokens = step.paging.page_tokens;
  bool is_bad = !s.fits;
  for (int64_t column = begin / page_tokens + ThreadIndex();
       begin < end && column * page_tokens < end; column += kThreads) {
    const auto slot = static_cast<int32_t>(column * page_tokens);
    is_bad |= !step.paging.IsPage(step.paging.PageOf<DeviceReader>(sequence, slot));
  }
  is_bad = AnyInBlock(is_bad);

  // The first and the last sequence also empty the rows of the padding beside them.
  const int64_t first_row = s.queries.first * step.heads,
                end_row = first_row + s.queries.count * step.heads;
  for (int64_t row = (sequence == 0 ? 0 : first_row) + ThreadIndex();
       row < (sequence + 1 == step.sequences ? partials.rows : end_row); row += kThreads)
    Store(partials.Lse(split, row),
          is_bad && first_row <= row && row < end_row ? NAN : kNegativeInfinity);
  if (ThreadIndex() != 0) return;

  Patch patch;
  patch.first_tile = BlockIndex() * params.tiles_per_patch;
  if (!is_bad && s.queries.count > 0) {
    patch.at.q = step.queries.Find(step.q, s.queries.first, 0);
    patch.at.k = step.k_cache.data;
    patch.at.v = step.v_cache.data;
    patch.at.sums = partials.Out(split, first_row);
    patch.at.stats = partials.Lse(split, first_row);
    patch.slope_offset = sequence * step.slope_stride / 4;
    patch.sequence = sequence;
    patch.first_query = s.queries.first;
    patch.shift = s.shift;
    patch.query_count = static_cast<int32_t>(s.queries.count);
    patch.key_begin = begin;
    patch.key_count = end;
    patch.lowest = s.lowest;
    patch.highest = s.highest;
    patch.first_appended = s.length;
  }
  Store(params.patches + BlockIndex() * sizeof(Patch), patch);
}

// The last sequence that begins at the token, or before it.
RINGFOLD_DEVICE int64_t SequenceOf(const TokenSplit& split, int64_t sequences, int64_t token) {
  if (split.boundaries.data == 0) return token / split.most;
  int64_t low = 0;
  for (int64_t count = sequences; count > 1; count -= count / 2) {
    if (split.boundaries.At<DeviceReader>(low + count / 2) <= token) low += count / 2;
  }
  return low;
}

// One warp appends a key and its value.
RINGFOLD_DEVICE void AppendRow(const CacheStep& step, int64_t row) {
  const KvFormat& format = step.format;
  const int64_t token = row / format.heads;
  const auto head = static_cast<int32_t>(row % format.heads);
  if (token >= step.appended.total) return;
  const int64_t sequence = SequenceOf(step.appended, step.sequences, token);
  const CachedSequence s = step.Read<DeviceReader>(sequence);
  const int64_t index = token - s.appended.first;
  if (!s.fits || index < 0 || index >= s.appended.count) return;
  const auto position = static_cast<int32_t>(s.length + index);
  if (!step.paging.Holds(position)) return;
  const int32_t slot = step.paging.SlotsBefore(position);
  const int64_t page = step.paging.PageOf<DeviceReader>(sequence, slot);
  if (!step.paging.IsPage(page)) return;

  const auto append = [&](const Vectors& given, const Vectors& cache, int size, bool is_value) {
    const Address from = step.appended.Find(given, token, head),
                  to = step.paging.Find(cache, page, slot, head);
    if (format.is_float8) {
      return EncodeVector(static_cast<Element>(step.dtype), from, size, to,
                          to + format.ToScale(head, is_value));
    }
    for (int at = 2 * Lane(); at < size * format.element_bytes; at += 2 * kWarpSize)
      Store(to + at, Load<uint16_t>(from + at));
  };
  append(step.k, step.k_cache, format.head_dim, /*is_value=*/false);
  if (!format.is_latent) append(step.v, step.v_cache, format.value_dim, /*is_value=*/true);
}

RINGFOLD_DEVICE void BeginCacheStep(const CacheParams& params) {
  const int64_t patches = params.step.sequences * params.partials.count;
  if (BlockIndex() < patches) return WritePatch(params);
  AppendRow(params.step, RowOfWarp() - patches * kRowsPerBlock);
}

// Merges and finishes the rows.
template <int kCount>
RINGFOLD_DEVICE void MergeCacheStep(const CacheMergeParams& params) {
  const Partials& partials = params.partials;
  const StepResult& result = params.result;
  const int64_t row = RowOfWarp() / params.warps_per_row, head = row % params.heads;
  if (row >= partials.rows) return;
  const float sink = result.sinks != 0 ? Load<float>(result.sinks + 4 * head) : kNegativeInfinity;
  SplitSum<kCount> part(
      {partials.Lse(0, row), partials.Out(0, row), partials.bytes_each(), partials.bytes_each(),
       static_cast<int>(partials.count), static_cast<int>(partials.dim)},
      static_cast<int>(RowOfWarp() - row * params.warps_per_row), params.split_lanes);
  if (!part.is_writer) return;
  part.RaiseTop(fmaxf(part.top, sink));
  const float top = SafeTop(part.top), sum = part.sum + expf(sink - top);
  if (part.first == 0) {
    Store(params.queries.Find(result.lse, row / params.heads, head),
          Rebased(top + logf(sum), result.lse_base2 ? kLog2E : 1));
  }
  const auto type = static_cast<Element>(result.dtype);
  RINGFOLD_UNROLL
  for (int i = 0; i < kCount; ++i) {  // The result may be aligned only to its elements.
    StoreFloats<1>(type, result.out + (row * partials.dim + part.first + i) * BytesOf(type),
                   {{sum == 0 ? 0 : part.terms.at[i] / sum}});
  }
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_CACHE_H_

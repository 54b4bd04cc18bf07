#include "kernels/cuda/cache.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "engine/base/status.h"

namespace ringfold::cuda {
namespace {

// Tensor cores read 8 elements at a time, with cp.async.
bool SuitsTensorCores(const CacheStep& step) {
  const KvFormat& format = step.format;
  const auto is_aligned = [](const Vectors& all, int64_t bytes, bool lie_anywhere) {
    return (all.data | (lie_anywhere ? 0 : all.outer) | all.token | all.head) % bytes == 0;
  };
  const bool are_addresses = step.paging.first_page > 0;
  return format.element_bytes == 2 && (format.head_dim | format.value_dim) % 8 == 0 &&
         is_aligned(step.q, 16, /*lie_anywhere=*/false) &&
         is_aligned(step.k_cache, format.Stored(8), are_addresses) &&
         is_aligned(step.v_cache, format.Stored(8), are_addresses);
}

class CudaCacheKernels final : public CacheKernels {
 public:
  explicit CudaCacheKernels(const Runtime& runtime) : runtime_(runtime) {}

  Needs NeedsOf(const CacheStep& step) const override {
    const Grid grid = GridOf(step);
    // A long sequence may need many splits, but one that goes unused still costs a block's start.
    constexpr int64_t kMostWaves = 4;
    const int64_t bytes =
        std::max<int64_t>(1, Partials{0, 1, step.rows(), step.format.value_dim}.bytes_each());
    const int64_t splits = std::max<int64_t>(
        1, std::min({grid.busy_patches,
                     CeilDiv(kMostWaves * grid.busy_patches, std::max(1, step.sequences)),
                     CeilDiv(step.most_seen(), kLeastSplitKeys), kMostSplitBytes / bytes}));
    return {RoundUp(step.sequences * splits * int64_t{sizeof(Patch)}, 16), splits};
  }

  void Attend(const CacheStep& step, uint64_t scratch, const Partials& partials, Portion portion,
              Stream& stream) override {
    if (!portion.first()) return;
    const Grid grid = GridOf(step);
    const int64_t patches = step.sequences * partials.count;
    Start(kBeginCacheStepKernel,
          patches + CeilDiv(step.appended.total * step.format.heads, kRowsPerBlock),
          CacheParams{step, partials, scratch, grid.tiles, grid.busy_patches}, stream);
    const int64_t row_bytes = 4 * partials.dim;
    Start(grid.kernel, patches * grid.tiles * grid.blocks_per_tile,
          AttendParams{.patches = scratch,
                       .patch_count = Small(patches),
                       .tiles = patches * grid.tiles,
                       .tiles_per_patch = Small(grid.tiles),
                       .blocks_per_tile = Small(grid.blocks_per_tile),
                       .fold = Small(grid.fold),
                       .dtype = static_cast<Element>(step.dtype),
                       .head_dim = step.format.head_dim,
                       .value_dim = step.format.value_dim,
                       .heads = step.heads,
                       .kv_heads = step.format.heads,
                       .group = step.heads / step.format.heads,
                       .strides = {.q = {step.q.token, step.q.head},
                                   .k = {step.k_cache.token, step.k_cache.head},
                                   .v = {step.v_cache.token, step.v_cache.head},
                                   .sums = {step.heads * row_bytes, row_bytes},
                                   .stats = {int64_t{4} * step.heads, 4}},
                       .format = step.format,
                       .is_paged = true,
                       .paging = step.paging,
                       .key_page_stride = step.k_cache.outer,
                       .value_page_stride = step.v_cache.outer,
                       .sparse = {.width = step.index_width, .indices = step.key_indices},
                       .scale = step.scale,
                       .has_extras = step.softcap > 0 || step.slopes != 0 || step.tree_mask != 0,
                       .softcap = step.softcap,
                       .slopes = step.slopes,
                       .tree_mask = step.tree_mask,
                       .tree_width = step.tree_width},
          stream);
  }

  void Merge(const CacheStep& step, const Partials& partials, const StepResult& result,
             Stream& stream) override {
    const auto split_lanes = static_cast<int64_t>(
        std::bit_ceil<uint64_t>(std::min<int64_t>(CeilDiv(partials.count, kSplitsInFlight), 16)));
    const int64_t warps =
        CeilDiv(partials.dim, kWarpSize / split_lanes * SplitElements(partials.dim));
    Start(kMergeCacheStepKernel, CeilDiv(partials.rows * warps, kRowsPerBlock),
          CacheMergeParams{partials, result, step.queries, step.heads, Small(split_lanes),
                           Small(warps)},
          stream);
  }

 private:
  // Of the attention kernel, for one patch.
  struct Grid {
    int kernel;
    int64_t fold, tiles, blocks_per_tile, busy_patches;
  };

  Grid GridOf(const CacheStep& step) const {
    const int64_t group = step.heads / step.format.heads;
    const bool has_tensor_cores =
        std::ranges::count(runtime_.kernels.families, "tensor_cores", &KernelTraits::kernel) > 0;
    const bool has_picks = step.key_indices != 0;  // Then a tile is one query.
    const int kernel = AttentionKernelFor(
        (has_picks ? 1 : step.queries.most) * group <= kDecodeRows ? Role::kDecode : Role::kExtras,
        static_cast<Element>(step.dtype), std::max(step.format.head_dim, step.format.value_dim),
        step.format.is_float8, has_tensor_cores && SuitsTensorCores(step));
    const int64_t rows = kKernels[kernel].tile_rows, fold = std::min(group, rows);
    const int64_t tiles = CeilDiv(step.queries.most, has_picks ? 1 : rows / fold),
                  blocks_per_tile = step.format.heads * CeilDiv(group, fold),
                  busy = kKernels[kernel].resident_blocks() * runtime_.resources.multiprocessors;
    return {kernel, fold, tiles, blocks_per_tile,
            std::max<int64_t>(1, busy / std::max<int64_t>(1, tiles * blocks_per_tile))};
  }

  template <typename Params>
  void Start(int kernel, int64_t blocks, Params params, Stream& stream) const {
    if (blocks == 0) return;
    stream.Launch([this, kernel, blocks, params,
                   handle = static_cast<GpuStream&>(stream).handle()]() mutable -> absl::Status {
      if (blocks > std::numeric_limits<int32_t>::max())
        return Invalid("the step needs ", blocks,
                       " blocks, which no grid has; step fewer tokens at a time");
      return runtime_.Start(kernel, blocks, &params, handle, Runtime::kEarly);
    });
  }

  const Runtime& runtime_;
};

}  // namespace

std::unique_ptr<CacheKernels> MakeCacheKernels(const Runtime& runtime) {
  return std::make_unique<CudaCacheKernels>(runtime);
}

}  // namespace ringfold::cuda

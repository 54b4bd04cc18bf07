#include "kernels/cuda/attend_builder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

namespace ringfold::cuda {
namespace {

// Loading a query or a key takes as long as about this many pairs.
constexpr int64_t kPairsPerToken = 64;
constexpr int64_t kLongestSide = 32768;
constexpr int64_t kMostBlocks = int64_t{1} << 30;

}  // namespace

int64_t PairsForPicks(const Problem& problem) {
  return problem.sparsity->width * CeilDiv(kPairsPerToken, problem.group());
}

AttendBuilder::AttendBuilder(const AttendTask& task, const KernelTraits& family)
    : task_(task),
      problem_(task.problem),
      has_extras_(Features::Of(problem_).HasAny(
          {Feature::kSoftcap, Feature::kAlibi, Feature::kMaskTensor, Feature::kDropout})),
      uses_tensor_cores_(!family.in_float32),
      pair_seconds_(task.PairSeconds(family)) {}

int AttendBuilder::KernelFor(Role role) const {
  if (problem_.has_indices() && role >= Role::kQueryGradients)
    return role == Role::kKeyGradients ? kPickedKeyGradientKernel : kPickedQueryGradientKernel;
  return AttentionKernelFor(
      role, static_cast<Element>(problem_.dtype), std::max(problem_.head_dim, problem_.value_dim),
      task_.keys_are_paged && problem_.kv_format().is_float8, uses_tensor_cores_);
}

AttendBuilder::Grid AttendBuilder::GridOf(Role role, bool folds) const {
  const KernelInfo& info = kKernels[KernelFor(role)];
  const int64_t heads = task_.heads.size(), kv_heads = task_.kv_heads().size();
  if (role == Role::kKeyGradients) return {1, info.tile_rows, kv_heads * info.parts};
  const int64_t group = std::min(problem_.group(), heads);
  const int64_t fold = folds ? std::min<int64_t>(group, info.tile_rows) : 1;
  return {fold, CostsOnlyItsPicks(problem_) ? 1 : info.tile_rows / fold,
          fold > 1 ? kv_heads * CeilDiv(group, fold) : heads};
}

int64_t AttendBuilder::FoldedBlocks(Role role, int64_t queries) const {
  const Grid grid = GridOf(role, /*folds=*/true);
  return CeilDiv(queries, grid.tile_tokens) * grid.blocks_per_tile;
}

int64_t AttendBuilder::side() const {
  const auto exact = static_cast<uint64_t>(std::sqrt(kBatchSeconds / pair_seconds_));
  return std::clamp(static_cast<int64_t>(std::bit_floor(exact)), int64_t{1}, kLongestSide);
}

int64_t AttendBuilder::CostOf(const Block& block) const {
  const Range queries = block.queries, keys = block.keys;
  if (CostsOnlyItsPicks(problem_))
    return queries.size() * (kPairsPerToken + std::min(PairsForPicks(problem_), keys.size()));
  int64_t pairs = block.pairs();
  if (problem_.sparsity && !problem_.has_indices()) {
    pairs = static_cast<int64_t>(std::ceil(CountSparsePairs(
        problem_, *problem_.sparsity, *block.sequence, queries, {&keys, 1}, task_.heads)));
    if (pairs == 0) return 0;
  }
  return pairs + kPairsPerToken * (queries.size() + keys.size());
}

Patch& AttendBuilder::Add(const Block& block, const Operands<Address>& at) {
  const Range queries = block.queries, keys = block.keys;
  const auto local = [&](int64_t bound) {
    return Small(std::clamp(bound + queries.begin - keys.begin, -queries.size(), keys.size()));
  };
  Patch& patch =
      patches_.emplace_back(Patch{.at = at,
                                  .sequence = block.sequence->row,
                                  .first_query = queries.begin,
                                  .first_key = keys.begin,
                                  .shift = block.sequence->shift + queries.begin - keys.begin,
                                  .query_count = Small(queries.size()),
                                  .key_count = Small(keys.size()),
                                  .lowest = local(block.band.lowest),
                                  .highest = local(block.band.highest)});
  if (task_.tree_mask != 0)
    patch.first_appended = Small(problem_.FirstAppended(*block.sequence) - keys.begin);
  if (const auto& sparsity = problem_.sparsity) {
    patch.query_in_sequence = Small(queries.begin - sparsity->origins[block.sequence->row].query);
    patch.key_in_sequence = Small(keys.begin - sparsity->origins[block.sequence->row].key);
  }
  if (task_.slopes != 0)
    patch.slope_offset =
        problem_.SlopesOf(*block.sequence) - problem_.alibi_slopes.data() + task_.heads.begin;
  seconds_ += pair_seconds_ * static_cast<double>(CostOf(block));
  const int64_t key_tiles =
      CeilDiv(keys.size(), problem_.has_indices() ? kWarps : GeneralShape::kRows);
  blocks_ += (queries.size() + (problem_.is_backward() ? key_tiles : 0)) * 2 * task_.heads.size();
  return patch;
}

bool AttendBuilder::is_full() const {
  return seconds_ >= kBatchSeconds / 2 || blocks_ >= kMostBlocks;
}

KernelLaunch AttendBuilder::LaunchOf(Role role, bool folds) {
  const Grid grid = GridOf(role, folds);
  int64_t first_tile = 0, tiles = 0;
  for (Patch& patch : patches_) {
    if (!patch.continues_chain) {
      first_tile = tiles;
      tiles += CeilDiv(role == Role::kKeyGradients ? patch.key_count : patch.query_count,
                       grid.tile_tokens);
    }
    patch.first_tile = first_tile;
  }

  AttendParams params{.patches = task_.table.Add(patches_),
                      .patch_count = Small(std::ssize(patches_)),
                      .tiles = tiles,
                      .blocks_per_tile = Small(grid.blocks_per_tile),
                      .fold = Small(grid.fold),
                      .dtype = static_cast<Element>(problem_.dtype),
                      .head_dim = Small(problem_.head_dim),
                      .value_dim = Small(problem_.value_dim),
                      .heads = Small(task_.heads.size()),
                      .kv_heads = Small(task_.kv_heads().size()),
                      .group = Small(problem_.group()),
                      .group_offset = Small(task_.heads.begin % problem_.group()),
                      .first_head = Small(task_.heads.begin),
                      .strides = task_.strides,
                      .lse_unit = problem_.lse_base2 ? std::numbers::ln2_v<float> : 1,
                      .format = task_.keys_are_paged ? problem_.kv_format() : KvFormat(),
                      .sparse = task_.sparse,
                      .scale = problem_.scale,
                      .has_extras = has_extras_,
                      .softcap = problem_.softcap,
                      .dropout = problem_.dropout,
                      .slopes = task_.slopes,
                      .key_mask = task_.key_mask,
                      .tree_mask = task_.tree_mask,
                      .tree_width = Small(problem_.tree_width)};
  if (const auto& mask = problem_.dense_mask) {
    params.has_mask = true;
    params.mask_dtype = static_cast<Element>(mask->dtype);
    params.mask_key_stride = mask->keys > 1 ? SizeOf(mask->dtype) : 0;
  }
  return {KernelFor(role), tiles * grid.blocks_per_tile, params};
}

std::vector<Launch> AttendBuilder::Launches() {
  if (problem_.is_backward())
    return {LaunchOf(Role::kQueryGradients), LaunchOf(Role::kKeyGradients)};
  return {LaunchOf(has_extras_ ? Role::kExtras : Role::kPlain)};
}

void AttendBuilder::EndBatch(std::vector<Launch> launches) {
  batches_.push_back({std::move(launches), std::exchange(seconds_, 0)});
  patches_.clear();
  blocks_ = 0;
}

}  // namespace ringfold::cuda

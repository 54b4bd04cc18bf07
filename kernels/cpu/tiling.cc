#include "kernels/cpu/tiling.h"

#include <algorithm>
#include <numbers>

#include "engine/base/util.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/forward.h"
#include "kernels/cpu/gradients.h"
#include "kernels/cpu/merge.h"

namespace ringfold::cpu {
namespace {

// A tile's rows should stay in a core's L2 cache while its keys stream past. But a backward tile
// also adds to its keys' gradients in memory, which costs more than reading its rows from L3.
constexpr int64_t kTileBytes = 576 << 10, kBackwardTileBytes = 2 << 20;
constexpr int64_t kRowMultiple = 48;  // Whole panels, on every vector unit.
constexpr int64_t kMostRows = 768;
// Enough keys that loading and folding the rows cost little, and few enough that a tile takes
// some milliseconds, which is how far threads and portions can be uneven.
constexpr int64_t kTileFlops = int64_t{3} << 29, kSplitFlops = int64_t{1} << 26;
constexpr int64_t kLeastPairFlops = 256;  // Smaller heads save little time.
constexpr int64_t kKeyMultiple = 128;
// Backward tiles that share keys take turns too, so there must be many columns of them.
constexpr int64_t kBackwardKeys = 2048;
constexpr int64_t kMostNarrowQueries = 4, kMostSplitKeys = 2048;

// Whether `next` goes on where `last` ends, and has no further key that `last` would see.
bool Continues(const WaveBlock& last, const WaveBlock& next) {
  return next.wave == last.wave && next.sequence == last.sequence &&
         next.queries.begin == last.queries.end && next.keys.begin == last.keys.begin &&
         last.band.KeysSeen(last.queries, next.keys).end == last.keys.end;
}

}  // namespace

TileSize TileSize::For(const Problem& problem, Range heads) {
  const bool backward = problem.is_backward();
  const int64_t row_bytes = 2 * problem.flops_per_pair();  // A float for each multiply-add.
  // Except on small heads, AMX is three times as fast. Its cores have 2 MiB of L2, and its panels
  // have 32 or 96 rows.
  const bool has_amx = problem.flops_per_pair() >= kLeastPairFlops && UsesAmx();
  const int64_t bytes = backward ? kBackwardTileBytes : kTileBytes * (has_amx ? 2 : 1),
                flops = kTileFlops * (has_amx ? 3 : 1), multiple = kRowMultiple * (has_amx ? 2 : 1);
  const int64_t rows = std::clamp(bytes / row_bytes / multiple * multiple, multiple, kMostRows);
  const int64_t group = std::min(problem.group(), heads.size());
  const int64_t keys = RoundUp(
      CeilDiv(flops, std::max(rows, group) * std::max(kLeastPairFlops, problem.flops_per_pair())),
      kKeyMultiple);
  return {std::max<int64_t>(1, rows / group), backward ? std::min(keys, kBackwardKeys) : keys};
}

Tiling::Tiling(const Addresses& addresses, const Attend& attend, TileSize size,
               std::span<const Block> blocks)
    : at_(addresses),
      problem_(addresses.problem()),
      attend_(attend),
      heads_(HeadsOf(problem_, addresses.schedule(), attend)),
      kv_heads_(problem_.KvHeadsOf(heads_)) {
  const bool backward = problem_.is_backward();
  const int64_t most_stacked = backward ? 1 : MostStackedTiles();
  for (const WaveBlock& patch : backward ? CutIntoCells(blocks, size.tokens, size.keys)
                                         : CutIntoPatches(problem_, blocks, size.tokens, size.keys,
                                                          at_.buffer(attend.key_values).resident)) {
    if (!backward && patch.queries.size() <= kMostNarrowQueries) {
      AddSplits(patch);
    } else {
      AddToStack(patch, most_stacked);
    }
  }
  const int64_t group = std::min(problem_.group(), heads_.size());
  for (const Block& split : splits_)
    work_before_.push_back(work_before_.back() + WorkOf(split, group));
  for (const Range stack : stacks_) {
    work_before_.push_back(work_before_.back());
    for (int64_t i = stack.begin; i < stack.end; ++i)
      work_before_.back() += WorkOf(patches_[i], group);
  }
}

void Tiling::AddToStack(const WaveBlock& patch, int64_t most_stacked) {
  // ALiBi rounds a long distance in a way that depends on where the tile begins.
  if (patches_.empty() || stacks_.back().size() == most_stacked ||
      !Continues(patches_.back(), patch) || problem_.SlopesOf(*patch.sequence) != nullptr)
    stacks_.push_back({std::ssize(patches_), std::ssize(patches_)});
  patches_.push_back(patch);
  ++stacks_.back().end;
}

void Tiling::AddSplits(const WaveBlock& patch) {
  const int64_t key_flops = patch.queries.size() * heads_.size() * problem_.flops_per_pair();
  const int64_t most_keys =
      std::min(kMostSplitKeys, RoundUp(CeilDiv(kSplitFlops, key_flops), kKeyMultiple));
  WaveBlock split = patch;
  for (int64_t key = patch.keys.begin; key < patch.keys.end; key += most_keys, ++split.wave) {
    split.keys = Intersect(patch.keys, {key, key + most_keys});
    splits_.push_back(split);
  }
}

void Tiling::RunUntil(double fraction, Team& team) {
  const Range tasks{tasks_done_, std::max(tasks_done_, TasksBefore(fraction))};
  tasks_done_ = tasks.end;
  const int64_t splits = std::ssize(splits_);
  RunSplits(Intersect(tasks, {0, splits}), team);
  if (tasks.end > splits)
    RunTiles({std::max<int64_t>(0, tasks.begin - splits), tasks.end - splits}, team);
}

int64_t Tiling::TasksBefore(double fraction) const {
  const int64_t splits = std::ssize(splits_);
  const auto before = static_cast<int64_t>(static_cast<double>(work_before_.back()) * fraction);
  if (fraction >= 1 || before >= work_before_.back())
    return splits + std::ssize(patches_) * kv_heads_.size();
  const auto next = std::ranges::upper_bound(work_before_, before);
  const int64_t index = next - 1 - work_before_.begin();
  if (index < splits) return index;
  const Range stack = stacks_[index - splits];
  return splits + stack.begin * kv_heads_.size() +
         (before - next[-1]) * stack.size() * kv_heads_.size() / (next[0] - next[-1]);
}

void Tiling::RunSplits(Range splits, Team& team) const {
  const int64_t floats = kMostNarrowQueries * heads_.size() * (problem_.value_dim + 1);
  const int64_t batch =
      std::min(splits.size(),
               team.size() * std::clamp<int64_t>((1 << 16) / std::max<int64_t>(floats, 1), 1, 16));
  const auto partials = std::make_unique_for_overwrite<float[]>(batch * floats);
  for (int64_t first = splits.begin; first < splits.end; first += batch) {
    const Range some = Intersect(splits, {first, first + batch});
    const auto partial_of = [&](int64_t i) {
      return splits_[i].wave == 0 ? nullptr : &partials[(i - first) * floats];
    };
    team.ForEach(some, [&](int64_t i) {
      // Splits take equally long, so the threads tend to keep their turns.
      const int64_t later = i + team.size();
      RunSplit(splits_[i], partial_of(i),
               later < splits.end
                   ? at_.Row(attend_.key_values, splits_[later].keys.begin, kv_heads_.begin)
                   : nullptr);
    });
    for (int64_t i = some.begin; i < some.end; ++i) {
      if (const float* partial = partial_of(i)) MergeSplit(splits_[i], partial);
    }
  }
}

// A partial result is its lse and then its out, with only this step's heads.
void Tiling::RunSplit(const Block& split, float* partial, const std::byte* later_keys) const {
  const int64_t rows = split.queries.size() * heads_.size();
  if (partial != nullptr) std::fill_n(partial, rows, kMinusInfinity);
  std::vector<Tile> tiles;
  tiles.reserve(kv_heads_.size());
  for (int64_t kv_head = kv_heads_.begin; kv_head < kv_heads_.end; ++kv_head) {
    Tile& tile = tiles.emplace_back(TileOf(at_, attend_, split, heads_, kv_head));
    if (partial == nullptr) continue;
    tile.lse = partial + tile.first_head - heads_.begin;
    tile.out = partial + rows + (tile.first_head - heads_.begin) * problem_.value_dim;
    tile.state_heads = heads_.size();
  }
  AttendHeads(tiles, later_keys);
}

void Tiling::MergeSplit(const Block& split, const float* partial) const {
  const int64_t heads = heads_.size(), dim = problem_.value_dim;
  const float* out = partial + split.queries.size() * heads;
  for (int64_t i = 0; i < split.queries.size(); ++i) {
    const auto row = [&](BufferId id) {
      return reinterpret_cast<float*>(at_.Row(id, split.queries.begin + i, heads_.begin));
    };
    const PartialRows rows{{0, heads},
                           DType::kFloat32,
                           reinterpret_cast<const std::byte*>(out + i * heads * dim),
                           partial + i * heads};
    MergeRows({row(attend_.state.out), row(attend_.state.lse), heads, dim}, {&rows, 1});
  }
}

void Tiling::RunTiles(Range tasks, Team& team) const {
  const int64_t kv_heads = kv_heads_.size();
  while (!tasks.empty()) {
    const auto next = std::ranges::upper_bound(patches_, patches_[tasks.begin / kv_heads].wave, {},
                                               &WaveBlock::wave);
    const int64_t wave_end = std::min(tasks.end, (next - patches_.begin()) * kv_heads);
    std::vector<Batch> batches;
    for (; tasks.begin < wave_end; tasks.begin += batches.back().patches.size()) {
      // Batches shrink towards the end, so that threads finish together.
      const int64_t most = CeilDiv(wave_end - tasks.begin, 2 * team.size() - 1);
      batches.push_back(FirstBatchOf({tasks.begin, tasks.begin + most}));
    }
    team.ForEach({0, std::ssize(batches)}, [&](int64_t i) {
      const auto [patches, kv_head] = batches[i];
      Block all = patches_[patches.end - 1];
      all.queries.begin = patches_[patches.begin].queries.begin;
      const Tile tile = TileOf(at_, attend_, all, heads_, kv_head);
      problem_.is_backward() ? BackwardTile(tile) : AttendPieces({&tile, 1});
    });
  }
}

Tiling::Batch Tiling::FirstBatchOf(Range tasks) const {
  const int64_t kv_heads = kv_heads_.size();
  const Range stack = *std::ranges::upper_bound(stacks_, tasks.begin / kv_heads, {}, &Range::end);
  const int64_t index = tasks.begin - stack.begin * kv_heads;
  const int64_t first = stack.begin + index % stack.size();
  return {Intersect(stack, {first, first + tasks.size()}), kv_heads_.begin + index / stack.size()};
}

Tile TileOf(const Addresses& at, const Attend& attend, const Block& patch, Range heads,
            int64_t kv_head) {
  const Problem& problem = at.problem();
  heads = Intersect(heads, problem.QueryHeadsOf({kv_head, kv_head + 1}));
  const int64_t query = patch.queries.begin, key = patch.keys.begin;
  Tile tile{.dtype = problem.dtype,
            .head_dim = problem.head_dim,
            .value_dim = problem.value_dim,
            .tokens = patch.queries.size(),
            .heads = heads.size(),
            .keys = patch.keys.size(),
            .queries = at.At(attend.queries, query, heads.begin),
            .key_rows = at.At(attend.key_values, key, kv_head),
            .value_rows = at.At(attend.key_values, key, kv_head, problem.value_column()),
            .key_scales = at.ScalesAt(attend.key_values, key, kv_head),
            .value_scales = at.ScalesAt(attend.key_values, key, kv_head, problem.value_column()),
            .out = reinterpret_cast<float*>(at.Row(attend.state.out, query, heads.begin)),
            .lse = reinterpret_cast<float*>(at.Row(attend.state.lse, query, heads.begin)),
            .state_heads = at.buffer(attend.state.out).heads.size(),
            .lse_unit = problem.lse_base2 ? std::numbers::ln2_v<float> : 1,
            .scale = problem.scale,
            .softcap = problem.softcap,
            .shift = patch.sequence->shift + query - key,
            .key_mask = problem.key_mask.empty() ? nullptr : problem.key_mask.data(),
            .dropout = problem.dropout,
            .sequence = patch.sequence->row,
            .first_head = heads.begin,
            .first_query = query,
            .first_key = key};
  tile.band = Band::Of(problem.window, {.shift = tile.shift});
  if (attend.gradients != kNoBuffer) {
    const QueryRow row = problem.query_row();
    tile.douts = at.At(attend.queries, query, heads.begin, row.dout);
    tile.lses = at.At(attend.queries, query, heads.begin, row.lse);
    tile.gradients = reinterpret_cast<float*>(at.Row(attend.gradients, key, kv_head));
    tile.gradient_stride = at.buffer(attend.gradients).token_bytes() / SizeOf(DType::kFloat32);
  }
  if (const float* slopes = problem.SlopesOf(*patch.sequence)) tile.slopes = slopes + heads.begin;
  if (!problem.tree_mask.empty() && key >= problem.FirstAppended(*patch.sequence)) {
    const int64_t column = key - problem.FirstAppended(*patch.sequence);
    tile.mask = {.data = reinterpret_cast<const std::byte*>(
                     &problem.tree_mask[query * problem.tree_width + column]),
                 .token_stride = problem.tree_width,
                 .key_stride = 1};
  }
  if (const auto& mask = problem.dense_mask) {
    const int64_t size = SizeOf(mask->dtype);
    const Strided held = at.StridesOf(attend.mask);
    tile.mask = {.dtype = mask->dtype,
                 .data = at.Row(attend.mask, mask->TokenOf(query), mask->HeadsOf(heads).begin) +
                         mask->ColumnOf(key) * size,
                 .token_stride = mask->queries > 1 ? held.token_stride : 0,
                 .head_stride = mask->heads > 1 ? held.head_stride : 0,
                 .key_stride = mask->keys > 1 ? size : 0};
    if (const BufferId id = attend.state.biases; id != kNoBuffer) {
      tile.mask.biases =
          reinterpret_cast<RowBias*>(at.Row(id, query, problem.BiasHeadsOf(heads).begin));
      tile.mask.bias_heads = at.buffer(id).heads.size();
    }
  }
  return tile;
}

}  // namespace ringfold::cpu

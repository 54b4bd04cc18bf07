// A sequence with few queries is split along its keys, and each split takes all the heads. One with
// many is split along its queries and KV heads. With key_indices, each query goes alone. No cut
// depends on threads or portions.

#include "kernels/cpu/cache.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/runtime/cache_request.h"
#include "kernels/cpu/float8.h"
#include "kernels/cpu/forward.h"
#include "kernels/cpu/merge.h"
#include "kernels/cpu/pick_list.h"

namespace ringfold::cpu {
namespace {

constexpr int64_t kMostNarrowQueries = 4, kSplitsWanted = 8;
constexpr int64_t kLeastSplitKeys = 256, kMostSplitKeys = 2048;
constexpr int64_t kTileRows = 384, kMostGatheredKeys = 1024, kMostPieces = 64;

template <typename T = std::byte>
T* Pointer(uint64_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

class StepRunner {
 public:
  StepRunner(const CacheStep& step, const Partials& state, Team& team)
      : step_(step),
        paging_(step.paging),
        format_(step.format),
        dtype_(static_cast<DType>(step.dtype)),
        group_(step.heads / format_.heads),
        state_{Pointer<float>(state.Out(0)), Pointer<float>(state.Lse(0)), state.rows, state.dim},
        team_(team) {
    sequences_.reserve(step.sequences);
    for (int64_t i = 0; i < step.sequences; ++i) sequences_.push_back(step.Read<HostReader>(i));
  }

  void Begin() const {
    std::fill_n(state_.lse, state_.count, kMinusInfinity);
    for (int64_t i = 0; i < step_.sequences; ++i) {
      team_.ForEachChunk(sequences_[i].appended.count, format_.token_bytes(), [&](Range tokens) {
        for (int64_t token = tokens.begin; token < tokens.end; ++token) Append(i, token);
      });
    }
  }

  void Attend(Portion portion) const {
    const std::vector<Task> tasks = Tasks();
    const Range due = Range{0, std::ssize(tasks)}.Part(portion.index, portion.count);
    const int64_t floats = kMostNarrowQueries * step_.heads * (state_.dim + 1);
    const int64_t batch = std::min(due.size(), 16 * team_.size());
    const auto partials = std::make_unique_for_overwrite<float[]>(batch * floats);
    for (int64_t first = due.begin; first < due.end; first += batch) {
      const Range some = Intersect(due, {first, first + batch});
      team_.ForEach(some, [&](int64_t i) {
        // Splits take equally long, so the threads tend to keep their turns.
        const int64_t later = i + team_.size();
        Run(tasks[i], &partials[(i - first) * floats], later < due.end ? &tasks[later] : nullptr);
      });
      for (int64_t i = some.begin; i < some.end; ++i) {
        if (!tasks[i].is_apart) continue;
        const StateRows own = RowsOf(tasks[i], &partials[(i - first) * floats]);
        const PartialRows rows{
            {0, own.count}, DType::kFloat32, reinterpret_cast<std::byte*>(own.out), own.lse};
        MergeRows(RowsInState(tasks[i]), {&rows, 1});
      }
    }
  }

 private:
  struct Task {
    int64_t sequence = 0;
    Range queries, slots, kv_heads;  // Within the sequence.
    bool is_apart = false;           // Whether it has a partial result of its own.
  };

  void Append(int64_t sequence, int64_t token) const {
    const auto position = static_cast<int32_t>(sequences_[sequence].length + token);
    if (!paging_.Holds(position)) return;
    const int32_t slot = paging_.SlotsBefore(position);
    const int64_t page = paging_.PageOf<HostReader>(sequence, slot);
    for (const bool is_value : {false, true}) {
      if (is_value && format_.is_latent) continue;
      const Vectors& given = is_value ? step_.v : step_.k;
      const Strided from{
          Pointer(step_.appended.Find(given, sequences_[sequence].appended.first + token, 0)), 0,
          given.head};
      const Strided to = Stored(is_value, page, slot, 0);
      const int64_t size = is_value ? format_.value_dim : format_.head_dim;
      if (format_.is_float8) {
        EncodeRows({dtype_, from, to, ScalesOf(to, is_value, 0), 1, format_.heads, size});
        continue;
      }
      for (int64_t head = 0; head < format_.heads; ++head)
        std::memmove(to.At(0, head), from.At(0, head), size * format_.element_bytes);
    }
  }

  Strided Stored(bool is_value, int64_t page, int64_t slot, int64_t head) const {
    const Vectors& cache = is_value ? step_.v_cache : step_.k_cache;
    return {Pointer(paging_.Find(cache, page, static_cast<int32_t>(slot), head)), cache.token,
            cache.head};
  }
  Strided ScalesOf(const Strided& stored, bool is_value, int64_t head) const {
    if (!format_.is_float8) return {};
    return {stored.data + format_.ToScale(static_cast<int32_t>(head), is_value),
            stored.token_stride, 2};
  }

  int64_t SlotsBefore(int64_t position) const {
    return paging_.SlotsBefore(
        static_cast<int32_t>(std::clamp<int64_t>(position, 0, CacheStep::kLongest)));
  }
  int64_t PositionOf(int64_t slot) const { return paging_.PositionOf(static_cast<int32_t>(slot)); }

  std::vector<Task> Tasks() const {
    std::vector<Task> tasks;
    for (int64_t i = 0; i < step_.sequences; ++i) {
      const CachedSequence& s = sequences_[i];
      const Range all{0, s.queries.count}, slots{s.first_slot, s.end_slot};
      if (step_.key_indices != 0) {
        const int64_t heads = step_.queries.total < kSplitsWanted ? 1 : format_.heads;
        for (int64_t query = 0; query < all.end; ++query) {
          for (int64_t head = 0; head < format_.heads; head += heads)
            tasks.push_back({i, {query, query + 1}, slots, {head, head + heads}});
        }
        continue;
      }
      if (all.size() <= kMostNarrowQueries) {
        const int64_t keys = std::clamp(RoundUp(slots.size() / kSplitsWanted + 1, 32),
                                        kLeastSplitKeys, kMostSplitKeys);
        for (int64_t slot = slots.begin; slot < slots.end; slot += keys)
          tasks.push_back({i,
                           all,
                           Intersect(slots, {slot, slot + keys}),
                           {0, format_.heads},
                           slot > slots.begin});
        continue;
      }
      // Later queries have more causal work, so they start first.
      const int64_t height = std::max<int64_t>(1, kTileRows / group_);
      for (int64_t end = all.end; end > 0; end -= height) {
        const Range queries = Intersect(all, {end - height, end});
        const Range seen =
            Intersect(slots, {SlotsBefore(queries.begin + s.lowest), SlotsBefore(end + s.highest)});
        for (int64_t head = 0; head < format_.heads && !seen.empty(); ++head)
          tasks.push_back({i, queries, seen, {head, head + 1}});
      }
    }
    return tasks;
  }

  StateRows RowsInState(const Task& task) const {
    const int64_t first =
        (sequences_[task.sequence].queries.first + task.queries.begin) * step_.heads;
    return {state_.out + first * state_.dim, state_.lse + first, task.queries.size() * step_.heads,
            state_.dim};
  }
  StateRows RowsOf(const Task& task, float* partial) const {
    if (!task.is_apart) return RowsInState(task);
    const int64_t rows = task.queries.size() * step_.heads;
    return {partial + rows, partial, rows, state_.dim};
  }

  // The slots from `slot` on that lie in one page, and are all under the tree's mask or all not.
  Range PieceAt(const Task& task, int64_t slot) const {
    int64_t end =
        std::min({task.slots.end, RoundUp(slot + 1, paging_.page_tokens), slot + kMostSplitKeys});
    const int64_t first_new = SlotsBefore(sequences_[task.sequence].length);
    if (step_.tree_mask != 0 && slot < first_new) end = std::min(end, first_new);
    return {slot, end};
  }

  Tile TileOf(const Task& task, const StateRows& rows, Range slots, int64_t kv_head) const {
    const CachedSequence& s = sequences_[task.sequence];
    const int64_t page =
        paging_.PageOf<HostReader>(task.sequence, static_cast<int32_t>(slots.begin));
    const int64_t head = kv_head * group_, query = s.queries.first + task.queries.begin,
                  position = PositionOf(slots.begin), origin = task.queries.begin - position;
    Tile tile{
        .dtype = dtype_,
        .head_dim = format_.head_dim,
        .value_dim = format_.value_dim,
        .tokens = task.queries.size(),
        .heads = group_,
        .keys = slots.size(),
        .queries = {Pointer(step_.queries.Find(step_.q, query, head)), step_.q.token, step_.q.head},
        .key_rows = Stored(/*is_value=*/false, page, slots.begin, kv_head),
        .value_rows = Stored(/*is_value=*/true, page, slots.begin, kv_head),
        .out = rows.out + head * rows.dim,
        .lse = rows.lse + head,
        .state_heads = step_.heads,
        .scale = step_.scale,
        .softcap = step_.softcap,
        .band = {s.lowest + origin, s.highest + origin},
        .shift = s.shift + origin};
    tile.key_scales = ScalesOf(tile.key_rows, /*is_value=*/false, kv_head);
    tile.value_scales = ScalesOf(tile.value_rows, /*is_value=*/true, kv_head);
    if (step_.slopes != 0)
      tile.slopes = Pointer<float>(step_.slopes + task.sequence * step_.slope_stride) + head;
    if (step_.tree_mask != 0 && position >= s.length) {
      tile.mask = {
          .data = Pointer(step_.tree_mask) + query * step_.tree_width + position - s.length,
          .token_stride = step_.tree_width,
          .key_stride = 1};
    }
    return tile;
  }

  // Whether `next` may count its keys on from those of `pieces`.
  bool Joins(std::span<const Tile> pieces, const Tile& next) const {
    const Tile& first = pieces.front();
    const int64_t span = first.shift - next.shift + next.keys;  // In positions.
    if (std::ssize(pieces) == kMostPieces || span > kMostGatheredKeys * paging_.world ||
        (first.mask.data == nullptr) != (next.mask.data == nullptr))
      return false;
    return paging_.world == 1 || (first.slopes == nullptr && first.mask.data == nullptr &&
                                  first.band.Covers({0, first.tokens}, {0, span}));
  }

  void RunPicks(const Task& task, const StateRows& rows) const {
    const CachedSequence& s = sequences_[task.sequence];
    PickList picks(group_);
    const auto flush = [&] {
      const int64_t slot = SlotsBefore(picks.first_position());
      for (int64_t head = task.kv_heads.begin; !picks.empty() && head < task.kv_heads.end; ++head)
        AttendPicks(picks.Of(TileOf(task, rows, {slot, slot + 1}, head)));
      picks.Clear();
    };
    const int64_t query = task.queries.begin, tree = step_.tree_mask != 0 ? s.length : 0;
    const int32_t* indices =
        Pointer<int32_t>(step_.key_indices) + (s.queries.first + query) * step_.index_width;
    for (const int32_t position : std::span(indices, step_.index_width)) {
      if (position < 0 || position < query + s.lowest || position > query + s.highest ||
          !paging_.Holds(position))
        continue;
      const int32_t slot = paging_.SlotsBefore(position);
      if (slot < task.slots.begin) continue;
      if (!picks.HasRoomFor(position) || (position >= tree && picks.first_position() < tree))
        flush();
      const int64_t page = paging_.PageOf<HostReader>(task.sequence, slot);
      picks.Add(position, {Stored(/*is_value=*/false, page, slot, 0).data,
                           Stored(/*is_value=*/true, page, slot, 0).data});
    }
    flush();
  }

  const std::byte* KeysAt(const Task& task, int64_t slot) const {
    const int64_t page = paging_.PageOf<HostReader>(task.sequence, static_cast<int32_t>(slot));
    return Stored(/*is_value=*/false, page, slot, task.kv_heads.begin).data;
  }

  // `later` is what the thread will probably run next, if anything.
  void Run(const Task& task, float* partial, const Task* later) const {
    const StateRows rows = RowsOf(task, partial);
    if (step_.key_indices != 0) return RunPicks(task, rows);
    if (task.is_apart) std::fill_n(rows.lse, rows.count, kMinusInfinity);
    // Few rows read each page where it is. Many are worth gathering small pages for.
    const bool gathers = task.queries.size() * group_ > 8;
    std::vector<Tile> tiles;
    for (int64_t head = task.kv_heads.begin; gathers && head < task.kv_heads.end; ++head) {
      for (int64_t slot = task.slots.begin; slot < task.slots.end; slot += tiles.back().keys) {
        const Tile next = TileOf(task, rows, PieceAt(task, slot), head);
        if (!tiles.empty() && !Joins(tiles, next)) AttendPieces(std::exchange(tiles, {}));
        tiles.push_back(next);
      }
      AttendPieces(std::exchange(tiles, {}));
    }
    for (int64_t slot = task.slots.begin; !gathers && slot < task.slots.end;
         slot += tiles[0].keys) {
      tiles.clear();
      for (int64_t head = task.kv_heads.begin; head < task.kv_heads.end; ++head)
        tiles.push_back(TileOf(task, rows, PieceAt(task, slot), head));
      const int64_t next = slot + tiles[0].keys;
      AttendHeads(tiles, next < task.slots.end ? KeysAt(task, next)
                         : later == nullptr    ? nullptr
                                               : KeysAt(*later, later->slots.begin));
    }
  }

  const CacheStep& step_;
  const Paging& paging_;
  const KvFormat& format_;
  const DType dtype_;
  const int64_t group_;
  const StateRows state_;
  Team& team_;
  std::vector<CachedSequence> sequences_;
};

void MergeTokens(const CacheStep& step, const Partials& partials, const StepResult& result,
                 Range tokens) {
  const int64_t first = tokens.begin * step.heads;
  const StateRows state{Pointer<float>(partials.Out(0, first)),
                        Pointer<float>(partials.Lse(0, first)), tokens.size() * step.heads,
                        partials.dim};
  std::vector<PartialRows> others;
  for (int64_t i = 1; i < partials.count; ++i)
    others.push_back({{0, state.count},
                      DType::kFloat32,
                      Pointer(partials.Out(i, first)),
                      Pointer<float>(partials.Lse(i, first))});
  if (!others.empty()) MergeRows(state, others);

  FinishOptions options{static_cast<DType>(result.dtype), result.lse_base2};
  if (result.sinks != 0) options.sinks = std::span(Pointer<float>(result.sinks), step.heads);
  FinishRows(state, options, Pointer(result.out) + first * state.dim * SizeOf(options.out_dtype));
  for (int64_t i = 0; i < state.count; ++i)
    *Pointer<float>(step.queries.Find(result.lse, tokens.begin + i / step.heads, i % step.heads)) =
        state.lse[i];
}

class CpuCacheKernels final : public CacheKernels {
 public:
  explicit CpuCacheKernels(Team& team) : team_(team) {}

  Needs NeedsOf(const CacheStep&) const override { return {}; }

  void Attend(const CacheStep& step, uint64_t, const Partials& partials, Portion portion,
              Stream& stream) override {
    stream.Launch([this, step, partials, portion]() -> absl::Status {
      RETURN_IF_ERROR(CheckContents(step));
      const StepRunner runner(step, partials, team_);
      if (portion.first()) runner.Begin();
      runner.Attend(portion);
      return absl::OkStatus();
    });
  }

  void Merge(const CacheStep& step, const Partials& partials, const StepResult& result,
             Stream& stream) override {
    stream.Launch([this, step, partials, result] {
      team_.ForEachChunk(step.queries.total, 4 * partials.dim * step.heads,
                         [&](Range tokens) { MergeTokens(step, partials, result, tokens); });
      return absl::OkStatus();
    });
  }

 private:
  Team& team_;
};

}  // namespace

std::unique_ptr<CacheKernels> MakeCacheKernels(Team& team) {
  return std::make_unique<CpuCacheKernels>(team);
}

}  // namespace ringfold::cpu

#include "kernels/cpu/sparse_sweep.h"

#include <algorithm>

#include "absl/numeric/int128.h"
#include "kernels/cpu/forward.h"
#include "kernels/cpu/gradients.h"
#include "kernels/cpu/pick_list.h"

namespace ringfold::cpu {
namespace {

constexpr int64_t kLeastSpanQueries = 16, kFewSpans = 16, kHeadsOfFewSpans = 32;
// Each stripe loads a span's rows again, which costs as much as some tens of keys.
constexpr int64_t kStripeKeys = 256, kLeastKeysInStripe = 512, kTasksWanted = 32;

}  // namespace

// Takes some queries of one block through their keys, for heads that see the same.
class SparseSweep::Task {
 public:
  Task(const SparseSweep& sweep, const Block& block, Range heads)
      : sweep_(sweep),
        problem_(sweep.problem_),
        block_(block),
        heads_(heads),
        held_(sweep.at_.buffer(sweep.attend_.key_values)),
        picks_(block.queries.size() * std::min(heads.size(), problem_.group())) {}

  void Run(int64_t stripe) {
    const Sparsity& sparsity = sweep_.sparsity_;
    const int64_t pattern_stride = sparsity.blocks ? sparsity.blocks->block_queries : 0;
    sparsity.ForEachRun(
        block_.sequence->row, heads_.begin, block_.queries.begin, block_.keys,
        [&](Range run, const uint8_t* pattern) {
          for (int64_t key = run.begin, end = 0; key < run.end; key = end) {
            end = std::min(run.end, RoundUp(key + 1, kStripeKeys));
            if (key / kStripeKeys % sweep_.stripes_ != stripe) continue;
            for (key = Seek(key); key < end; key = Seek(key + 1))
              Add(key, pattern == nullptr ? nullptr : pattern + (key - run.begin) * pattern_stride);
          }
        });
    Flush();
  }

 private:
  // The next key that the buffer has. From there on for a stretch, its rows are evenly spaced.
  int64_t Seek(int64_t key) {
    if (key >= even_.end) {
      while (run_ < held_.tokens.runs().size() && held_.tokens.runs()[run_].end <= key) ++run_;
      even_ =
          run_ < held_.tokens.runs().size() ? held_.tokens.runs()[run_] : Range{kNoKey, kNoKey + 1};
      even_.begin = std::max(even_.begin, key);
      if (held_.resident && even_.begin < kNoKey)
        even_ = Intersect(even_, problem_.pages[problem_.PageOf(even_.begin)].keys);
      anchor_ = kNoKey;
    }
    return std::max(key, even_.begin);
  }

  void Add(int64_t key, const uint8_t* pattern) {
    if (anchor_ == kNoKey) {
      const Addresses& at = sweep_.at_;
      const Attend& attend = sweep_.attend_;
      anchor_ = key;
      keys_ = at.At(attend.key_values, key, held_.heads.begin);
      values_ = at.At(attend.key_values, key, held_.heads.begin, problem_.value_column());
      if (problem_.is_backward()) gradients_ = at.At(attend.gradients, key, held_.heads.begin);
    }
    // A tile lies wholly before a tree's mask, or under it.
    const int64_t tree = problem_.tree_mask.empty() ? 0 : problem_.FirstAppended(*block_.sequence);
    if (!picks_.HasRoomFor(key) || (key >= tree && picks_.first_position() < tree)) Flush();
    const int64_t index = key - anchor_;
    picks_.Add(key, {keys_.At(index), values_.At(index), gradients_.At(index)}, pattern);
  }

  void Flush() {
    if (picks_.empty()) return;
    Block patch = block_;
    patch.keys = {picks_.first_position(), picks_.first_position() + 1};
    const Range kv_heads = problem_.KvHeadsOf(heads_);
    for (int64_t kv_head = kv_heads.begin; kv_head < kv_heads.end; ++kv_head) {
      const Tile tile = picks_.Of(TileOf(sweep_.at_, sweep_.attend_, patch, heads_, kv_head));
      problem_.is_backward() ? BackwardTile(tile) : AttendPicks(tile);
    }
    picks_.Clear();
    sweep_.team_.NoteProgress();
  }

  static constexpr int64_t kNoKey = Window::kUnbounded;

  const SparseSweep& sweep_;
  const Problem& problem_;
  const Block block_;
  const Range heads_;
  const Buffer& held_;
  PickList picks_;

  size_t run_ =
      held_.tokens.RunsIn({block_.keys.begin, kNoKey}).data() - held_.tokens.runs().data();
  Range even_;
  int64_t anchor_ = kNoKey;  // One of those, whose rows follow.
  Strided keys_, values_, gradients_;
};

SparseSweep::SparseSweep(const Addresses& addresses, const Attend& attend, const Sparsity& sparsity,
                         Team& team)
    : at_(addresses),
      problem_(addresses.problem()),
      attend_(attend),
      sparsity_(sparsity),
      team_(team) {
  const Range heads = HeadsOf(problem_, at_.schedule(), attend);
  if (heads.empty()) return;
  AddSpans(heads);
  AddParts(heads);
  if (!problem_.is_backward()) return;
  const IndexSet& queries = at_.buffer(attend.queries).tokens;
  const auto keys_each = static_cast<int64_t>(
      EstimatePairs(problem_, queries, at_.buffer(attend.key_values).tokens, heads) /
      static_cast<double>(queries.size()));
  stripes_ = std::clamp<int64_t>(keys_each / kLeastKeysInStripe, 1,
                                 CeilDiv(kTasksWanted, problem_.KvHeadsOf(heads).size()));
}

// A large block is cut evenly into tiles, and small ones go together.
void SparseSweep::AddSpans(Range heads) {
  const int64_t most =
      TileSize::For(problem_, sparsity_.differs_by_head() ? Range{0, 1} : heads).tokens;
  const IndexSet& held = at_.buffer(attend_.key_values).tokens;
  ForEachBlock(problem_, at_.buffer(attend_.queries).tokens, [&](const Block& block) {
    if (held.RunsIn(block.keys).empty()) return;
    for (Range rest = block.queries; !rest.empty(); rest.begin = spans_.back().queries.end) {
      const int64_t least = std::min(most, kLeastSpanQueries);
      const Range blocks =
          Intersect(rest, {0, sparsity_.EndOfBlock(block.sequence->row, rest.begin + least - 1)});
      spans_.push_back(block);
      spans_.back().queries = blocks.Part(0, CeilDiv(blocks.size(), most));
    }
  });
}

// Where a block is few queries, finding its keys is worth sharing among the heads.
void SparseSweep::AddParts(Range heads) {
  const Range kv_heads = problem_.KvHeadsOf(heads);
  const bool has_few_spans = std::ssize(spans_) < kFewSpans;
  const bool shares = sparsity_.block_queries() < kLeastSpanQueries;
  const int64_t wanted = has_few_spans || problem_.is_backward() ? team_.size() : 1;
  const int64_t count = shares ? std::min(kv_heads.size(), wanted) : kv_heads.size();
  const bool splits =
      has_few_spans && !problem_.is_backward() && problem_.group() > kHeadsOfFewSpans;
  if (splits) {
    for (int64_t head = heads.begin; head < heads.end; head += kHeadsOfFewSpans)
      parts_.push_back(Intersect(heads, {head, head + kHeadsOfFewSpans}));
    return;
  }
  for (int64_t i = 0; i < count; ++i)
    parts_.push_back(Intersect(heads, problem_.QueryHeadsOf(kv_heads.Part(i, count))));
}

void SparseSweep::Run(Portion portion) const {
  const int64_t spans = std::ssize(spans_), parts = std::ssize(parts_);
  const auto run = [&](const Block& span, Range heads, int64_t stripe) {
    const int64_t step = sparsity_.differs_by_head() ? 1 : heads.size();
    for (Range rest = span.queries; !rest.empty();) {
      const Range alike =
          Intersect(rest, {0, sparsity_.EndOfBlock(span.sequence->row, rest.begin)});
      const Block block{span.sequence, span.band, alike, span.band.KeysSeen(alike, span.keys)};
      for (int64_t head = heads.begin; head < heads.end; head += step)
        Task(*this, block, {head, head + step}).Run(stripe);
      rest.begin = alike.end;
    }
  };
  const auto due = [&](int64_t count) {
    const auto share = [&](int64_t index) {
      return static_cast<int64_t>(absl::int128{count} * index / portion.count);
    };
    return Range{share(portion.index), share(portion.index + 1)};
  };
  if (!problem_.is_backward()) {
    // One head after another, whose keys may then stay in the cache.
    return team_.ForEach(due(spans * parts),
                         [&](int64_t i) { run(spans_[i % spans], parts_[i / spans], 0); });
  }
  const Range waves = due(RoundUp(spans, stripes_));
  for (int64_t wave = waves.begin; wave < waves.end; ++wave) {
    const int64_t first = wave - wave % stripes_, count = std::min(stripes_, spans - first);
    team_.ForEach({0, count * parts}, [&](int64_t i) {
      run(spans_[first + i % count], parts_[i / count], (wave + i % count) % stripes_);
    });
  }
}

}  // namespace ringfold::cpu

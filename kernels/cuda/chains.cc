#include "kernels/cuda/chains.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

namespace ringfold::cuda {
namespace {

constexpr int64_t kMostDecodeQueries = 16;
constexpr int64_t kMostSplitKeys = 8192;
constexpr int64_t kMostPickers = 32768;  // Each has its own blocks of threads.

// Blocks with the same queries.
using Chain = std::vector<Block>;

// One for each sequence and run of queries, with all the keys that they see.
std::vector<Chain> WholeChains(std::span<const Block> blocks) {
  std::vector<Chain> chains;
  for (const Block& block : blocks) {
    if (chains.empty() || chains.back()[0].queries != block.queries) chains.emplace_back();
    chains.back().push_back(block);
  }
  return chains;
}

// More rows than the decode kernel has go to the one with taller tiles, folded all the same.
Role FoldedRole(const AttendTask& task, int64_t queries) {
  const int64_t group = std::min(task.problem.group(), task.heads.size());
  return (task.problem.has_indices() ? 1 : queries) * group <= kDecodeRows ? Role::kDecode
                                                                           : Role::kExtras;
}

int64_t KeysOf(const Chain& chain) {
  int64_t keys = 0;
  for (const Block& block : chain) keys += block.keys.size();
  return keys;
}

// Cuts what some of a chain's queries see into chains of `most_keys`, with no block in two pages.
std::vector<Chain> Cut(const AttendBuilder& builder, const Chain& whole, Range queries,
                       int64_t most_keys) {
  const Problem& problem = builder.task().problem;
  const bool paged = builder.task().keys_are_paged;
  std::vector<Chain> chains;
  int64_t room = 0;
  for (Block block : whole) {
    block.queries = queries;
    for (Range rest = block.band.KeysSeen(queries, block.keys); !rest.empty();
         rest.begin = block.keys.end) {
      if (room == 0) {
        chains.emplace_back();
        room = most_keys;
      }
      block.keys = Intersect(rest, {rest.begin, rest.begin + room});
      if (paged) block.keys = Intersect(block.keys, problem.pages[problem.PageOf(rest.begin)].keys);
      room -= block.keys.size();
      chains.back().push_back(block);
    }
  }
  return chains;
}

// The first of a sequence's splits in a batch is folded straight into the state. Each of the others
// gets a *slot* of the scratch memory, which is laid out like the sequence's rows of the state.
class Decoder {
 public:
  Decoder(AttendBuilder& builder, Role role)
      : builder_(builder),
        task_(builder.task()),
        role_(role),
        state_heads_(task_.strides.stats.token / task_.strides.stats.head),
        most_rows_(std::min(kMostSplitBytes, task_.resources.scratch_bytes) /
                   (4 * (task_.problem.value_dim + 1))) {}

  void Add(const Chain& whole, int64_t split_keys) {
    const Range queries = whole[0].queries;
    bool is_first = true;
    for (const Chain& chain : Cut(builder_, whole, queries, split_keys)) {
      if (builder_.is_full() || (!is_first && rows_ + queries.size() * state_heads_ > most_rows_)) {
        Flush();
        is_first = true;
      }
      for (const Block& block : chain) {
        Patch& patch = builder_.Add(block);
        patch.continues_chain = &block != chain.data();
        if (is_first) continue;
        patch.at.sums = NextOut();
        patch.at.stats = NextLse();
      }
      if (!std::exchange(is_first, false)) TakeSlot(chain[0]);
    }
  }

  void Flush() {
    if (builder_.empty()) return;
    const KernelLaunch attend = builder_.LaunchOf(role_, /*folds=*/true);
    if (records_.empty()) return builder_.EndBatch({attend});
    const SplitParams params{task_.table.Add(records_), Small(std::ssize(records_)),
                             Small(task_.heads.size()), Small(state_heads_),
                             Small(task_.problem.value_dim)};
    builder_.EndBatch({ClearLaunch{LseAt(0), std::exchange(rows_, 0)}, attend,
                       KernelLaunch{kMergeSplitsKernel, std::exchange(blocks_, 0), params}});
    records_.clear();
  }

 private:
  Address OutAt(int64_t row) const {
    return task_.resources.scratch + 4 * row * task_.problem.value_dim;
  }
  Address LseAt(int64_t row) const { return OutAt(most_rows_) + 4 * row; }
  Address NextOut() const { return OutAt(rows_); }
  Address NextLse() const { return LseAt(rows_); }

  void TakeSlot(const Block& block) {
    const Range queries = block.queries;
    const Operands<Address> at = task_.at(queries.begin, block.keys.begin, task_.heads.begin);
    if (records_.empty() || records_.back().out != at.sums) {
      records_.push_back({blocks_, at.sums, at.stats, NextOut(), NextLse(), Small(queries.size())});
      blocks_ += queries.size() * task_.heads.size();
    }
    ++records_.back().count;
    rows_ += queries.size() * state_heads_;
  }

  AttendBuilder& builder_;
  const AttendTask& task_;
  const Role role_;
  const int64_t state_heads_, most_rows_;
  std::vector<Splits> records_;  // Of the batch under way, with their slots' rows and their blocks.
  int64_t rows_ = 0, blocks_ = 0;
};

}  // namespace

std::vector<Block> AddDecodeSteps(AttendBuilder& builder, std::span<const Block> blocks) {
  const AttendTask& task = builder.task();
  const auto role_of = [&](const Chain& chain) {
    return FoldedRole(task, chain[0].queries.size());
  };
  const auto width_of = [&](const Chain& chain) {
    return builder.FoldedBlocks(role_of(chain), chain[0].queries.size());
  };
  std::vector<Chain> all = WholeChains(blocks), chains;
  int64_t width = 0, work = 0;
  for (const Chain& chain : all) width += width_of(chain);
  std::vector<Block> others;
  for (Chain& chain : all) {
    const int64_t queries = chain[0].queries.size();
    if (queries <= kMostDecodeQueries ||
        (width < task.resources.multiprocessors &&
         KeysOf(chain) >= 8 * std::max<int64_t>(queries, kLeastSplitKeys))) {
      work += KeysOf(chain) * width_of(chain);
      chains.push_back(std::move(chain));
    } else {
      others.insert(others.end(), chain.begin(), chain.end());
    }
  }
  const int64_t split_keys = std::clamp<int64_t>(
      RoundUp(CeilDiv(work, builder.BusyBlocks()), kKeyMultiple), kLeastSplitKeys, kMostSplitKeys);

  for (const Role role : {Role::kDecode, Role::kExtras}) {
    Decoder decoder(builder, role);
    for (const Chain& chain : chains) {
      if (role_of(chain) == role) decoder.Add(chain, split_keys);
    }
    decoder.Flush();
  }
  return others;
}

void AddChains(AttendBuilder& builder, std::span<const Block> blocks) {
  // With key_indices, only a query's heads share their keys.
  const bool folds = builder.task().problem.has_indices();
  const Role role = folds ? FoldedRole(builder.task(), 1) : Role::kExtras;
  std::vector<std::vector<Chain>> waves;  // The chains of one have no query in common.
  int64_t height = builder.side(), width = height;
  if (folds) {  // A query is visited once, for all its keys.
    height =
        std::min(CeilDiv(height * height, PairsForPicks(builder.task().problem)), kMostPickers);
    width = std::numeric_limits<int32_t>::max();
  }
  const auto is_hidden = [&](const Block& block) { return builder.CostOf(block) == 0; };
  for (const Chain& whole : WholeChains(blocks)) {
    const Range all = whole[0].queries;
    for (int64_t query = all.begin; query < all.end; query += height) {
      std::vector<Chain> chains =
          Cut(builder, whole, Intersect(all, {query, query + height}), width);
      std::erase_if(chains, [&](const Chain& x) { return std::ranges::all_of(x, is_hidden); });
      waves.resize(std::max(waves.size(), chains.size()));
      for (size_t i = 0; i < chains.size(); ++i) waves[i].push_back(std::move(chains[i]));
    }
  }
  for (const std::vector<Chain>& wave : waves) {
    for (const Chain& chain : wave) {
      for (const Block& block : chain) builder.Add(block).continues_chain = &block != chain.data();
      if (builder.is_full() || &chain == &wave.back())
        builder.EndBatch({builder.LaunchOf(role, folds)});
    }
  }
}

}  // namespace ringfold::cuda

#include "kernels/cuda/cudnn_pieces.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/problem/patches.h"

namespace ringfold::cuda {
namespace {

// Sides, in tiles. Tensor cores truncate as they add, so a sum over many more keys would drift.
constexpr int64_t kMostForwardKeys = 1024, kMostForwardQueries = 256, kShortForwardQueries = 16;
constexpr int64_t kLeastBackwardSide = 4, kMostBackwardSide = 128;
constexpr int64_t kMostForwardPieces = 256, kMostBackwardPieces = 64;
constexpr int64_t kForwardWorkspaceBytes = 1 << 20;
constexpr int64_t kMostStoredScores = int64_t{1} << 31;  // In case cuDNN indexes dS in 32 bits.
// For aligning the parts of the scratch memory, and for cuDNN's descriptors.
constexpr int64_t kSlackBytes = 4096;

// Calls visit(part, mask) for parts of a trimmed block, from its first queries to its last.
template <typename Visitor>
void ForEachMasked(const Block& block, bool has_window, Visitor visit) {
  const Range queries = block.queries, keys = block.keys;
  const auto among = [&](int64_t query) { return std::clamp(query, queries.begin, queries.end); };
  // The last of the first part's queries is the first that sees the last key.
  const int64_t diagonal_end = among(keys.end - block.band.highest);
  const int64_t right = diagonal_end > queries.begin + 1 ? diagonal_end : queries.begin;
  // The first of the last part's queries is the last that sees the first key.
  const int64_t edge_begin = std::max(right, among(keys.begin - block.band.lowest));
  const int64_t left = queries.end - 1 + block.band.lowest > keys.begin ? edge_begin : queries.end;
  for (const auto& [part, mask] : {std::pair{Range{queries.begin, right},
                                             has_window ? CudnnMask::kWindow : CudnnMask::kCausal},
                                   {{right, left}, CudnnMask::kNone},
                                   {{left, queries.end}, CudnnMask::kUpper}}) {
    if (!part.empty()) visit(block.Part(part, keys), mask);
  }
}

class Cutter {
 public:
  Cutter(const AttendTask& task, const KernelTraits& family, const CudnnOptions& options,
         Range heads)
      : task_(task),
        problem_(task.problem),
        options_(options),
        heads_(heads),
        kv_heads_(problem_.KvHeadsOf(heads).size()),
        room_(task.resources.scratch_bytes - kSlackBytes),
        batch_pairs_(static_cast<int64_t>(kBatchSeconds / task.PairSeconds(family))) {}

  bool Fits() const { return SquaresThatFit(kLeastBackwardSide * options_.tile) > 0; }

  void Cut(std::span<const Block> blocks, std::vector<CudnnGroup>& groups) && {
    problem_.is_backward() ? CutBackward(blocks) : CutForward(blocks);
    for (auto& [kind, pieces] : by_kind_) Group(kind, pieces, groups);
  }

 private:
  // Pieces of one kind can share a launch.
  struct Kind {
    int64_t wave = 0;
    CudnnMask mask = CudnnMask::kNone;
    int64_t queries = 0, keys = 0;  // Of the bucket.
    bool finishes = false;

    auto operator<=>(const Kind&) const = default;
  };

  // Backward, cuDNN keeps dk and dv for each query head, and dq in float32. To be deterministic on
  // Hopper it also keeps all of dS.
  int64_t WorkspaceBytes(const CudnnBucket& b) const {
    if (!problem_.is_backward()) return kForwardWorkspaceBytes;
    const int64_t dim = std::max(problem_.head_dim, problem_.value_dim);
    const int64_t of_head = b.queries * (4 * dim + 8) + b.keys * 2 * (dim + problem_.value_dim) +
                            (options_.major == 9 ? 2 * b.queries * b.keys : 0);
    return RoundUp(b.batch * (heads_.size() * of_head + kSlackBytes), 256);
  }
  // Of the scratch memory, besides the workspace.
  int64_t QueryBytes() const { return heads_.size() * (2 * problem_.result_dim() + 4); }
  int64_t KeyBytes() const {
    if (task_.keys_are_paged) return task_.strides.k.token;
    return problem_.is_backward() ? kv_heads_ * 2 * (problem_.head_dim + problem_.value_dim) : 0;
  }
  int64_t BytesOf(const CudnnBucket& b) const {
    return WorkspaceBytes(b) + b.batch * (b.queries * QueryBytes() + b.keys * KeyBytes());
  }
  int64_t SquaresThatFit(int64_t side) const {
    const int64_t count = room_ / BytesOf({1, side, side});
    if (options_.major != 9) return count;
    return std::min(count, kMostStoredScores / (heads_.size() * side * side));
  }

  template <typename BucketOf>
  void Add(const Block& block, Kind kind, const IndexSet* scattered, BucketOf bucket_of) {
    const bool has_window = problem_.window.left < Window::kUnbounded;
    ForEachMasked(block, has_window, [&](const Block& part, CudnnMask mask) {
      kind.mask = mask;
      std::tie(kind.queries, kind.keys) = bucket_of(part);
      CudnnPiece& piece = by_kind_[kind].emplace_back(part);
      if (!task_.keys_are_paged) return;
      piece.gathered = scattered == nullptr ? IndexSet(part.keys) : scattered->Slice(part.keys);
    });
  }

  void CutBackward(std::span<const Block> blocks) {
    const int64_t least = kLeastBackwardSide * options_.tile;
    int64_t side = least;
    while (side < kMostBackwardSide * options_.tile && SquaresThatFit(2 * side) > 0 &&
           4 * side * side <= batch_pairs_)
      side *= 2;
    for (const WaveBlock& cell : CutIntoCells(blocks, side, side)) {
      Add(cell.Part(cell.queries, cell.keys), {cell.wave}, nullptr, [&](const Block& part) {
        int64_t bucket = least;
        while (bucket < std::max(part.queries.size(), part.keys.size())) bucket *= 4;
        return std::pair{std::min(bucket, side), std::min(bucket, side)};
      });
    }
  }

  void CutForward(std::span<const Block> blocks) {
    for (auto first = blocks.begin(); first != blocks.end();) {
      // With scattered pages, those that all the queries see become one block.
      const auto last = std::find_if(first, blocks.end(),
                                     [&](const Block& b) { return b.queries != first->queries; });
      const bool may_join =
          task_.keys_are_paged && last - first > 1 && problem_.alibi_slopes.empty();
      IndexSet joined;
      int64_t wave = 0;
      for (const Block& block : std::span(first, last)) {
        if (may_join && block.band.Covers(block.queries, block.keys)) {
          joined.Append(block.keys);
        } else {
          wave = CutForward(block.Part(block.queries, block.keys), wave, nullptr);
        }
      }
      const Band all{-Window::kUnbounded, Window::kUnbounded};
      if (!joined.empty())
        CutForward({first->sequence, all, first->queries, {0, joined.size()}}, wave, &joined);
      first = last;
    }
  }

  // Returns the first wave that is still free for these queries.
  int64_t CutForward(const Block& block, int64_t first_wave, const IndexSet* scattered) {
    const int64_t tile = options_.tile, half = (room_ - kForwardWorkspaceBytes) / 2;
    const int64_t most_keys =
        std::min(kMostForwardKeys * tile, half / std::max<int64_t>(1, KeyBytes()));
    const int64_t keys_per_query =
        std::min(most_keys, CeilDiv(block.pairs(), block.queries.size()));
    int64_t most_queries = std::min({kMostForwardQueries * tile, half / QueryBytes(),
                                     std::max(tile, batch_pairs_ / keys_per_query)});
    // A multiple of this keeps every multiprocessor busy to the end.
    const int64_t multiprocessors = task_.resources.multiprocessors;
    const int64_t round = tile * multiprocessors / std::gcd(multiprocessors, heads_.size());
    if (block.queries.size() > most_queries)
      most_queries -= most_queries % (most_queries >= round ? round : std::min(tile, most_queries));

    int64_t next_wave = first_wave;
    for (int64_t query = block.queries.begin; query < block.queries.end; query += most_queries) {
      const Block rows =
          block.Part(Intersect(block.queries, {query, query + most_queries}), block.keys);
      const int64_t count = CeilDiv(rows.keys.size(), most_keys);
      const bool finishes =
          count == 1 && heads_ == task_.heads && task_.finishable.Contains(IndexSet(rows.queries));
      for (int64_t i = 0; i < count; ++i) {
        Add(rows.Part(rows.queries, rows.keys.Part(i, count)),
            {.wave = first_wave + i, .finishes = finishes}, scattered, [&](const Block& part) {
              const bool is_short = part.queries.size() <= kShortForwardQueries * tile;
              return std::pair{(is_short ? kShortForwardQueries : kMostForwardQueries) * tile,
                               kMostForwardKeys * tile};
            });
      }
      next_wave = std::max(next_wave, first_wave + count);
    }
    return next_wave;
  }

  int64_t MostPieces(const Kind& kind) const {
    if (!problem_.is_backward())
      return kMostForwardPieces * kShortForwardQueries * options_.tile / kind.queries;
    return std::min(kMostBackwardPieces, SquaresThatFit(kind.queries));
  }

  void Group(const Kind& kind, std::vector<CudnnPiece>& pieces,
             std::vector<CudnnGroup>& groups) const {
    const CudnnBucket full{MostPieces(kind), kind.queries, kind.keys};
    for (auto piece = pieces.begin(); piece != pieces.end();) {
      CudnnGroup& group =
          groups.emplace_back(CudnnGroup{heads_, kind.mask, full, 0, kind.finishes});
      int64_t pairs = 0, bytes = WorkspaceBytes(full);
      for (; piece != pieces.end() && std::ssize(group.pieces) < full.batch; ++piece) {
        pairs += piece->block.pairs();
        bytes += piece->block.queries.size() * QueryBytes() + piece->block.keys.size() * KeyBytes();
        if (!group.pieces.empty() && (pairs > batch_pairs_ || bytes > room_)) break;
        group.pieces.push_back(std::move(*piece));
      }
      if (group.pieces.size() == 1) group.bucket.batch = 1;
      group.workspace_bytes = WorkspaceBytes(group.bucket);
    }
  }

  const AttendTask& task_;
  const Problem& problem_;
  const CudnnOptions& options_;
  const Range heads_;
  const int64_t kv_heads_, room_, batch_pairs_;
  std::map<Kind, std::vector<CudnnPiece>> by_kind_;
};

}  // namespace

absl::StatusOr<std::vector<CudnnGroup>> CutForCudnn(const AttendTask& task,
                                                    const KernelTraits& family,
                                                    const CudnnOptions& options,
                                                    std::span<const Block> blocks) {
  const int64_t group = task.problem.group();
  std::vector<CudnnGroup> groups;
  for (Range left = task.heads; !left.empty();) {
    // Whole groups, or what there is of one. Fewer, if they do not fit.
    const auto take = [&](int64_t count) {
      const int64_t skipped = left.begin % group;
      count =
          skipped == 0 && count >= group ? count / group * group : std::min(count, group - skipped);
      return Range{left.begin, left.begin + count};
    };
    Range heads = take(left.size());
    while (!Cutter(task, family, options, heads).Fits()) {
      if (heads.size() == 1) {
        return absl::ResourceExhaustedError(
            absl::StrCat(FormatBytes(task.resources.scratch_bytes),
                         " of scratch memory is too little for cuDNN"));
      }
      heads = take(heads.size() / 2);
    }
    Cutter(task, family, options, heads).Cut(blocks, groups);
    left.begin = heads.end;
  }
  return groups;
}

}  // namespace ringfold::cuda

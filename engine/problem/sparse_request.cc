#include "engine/problem/sparse_request.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"

namespace ringfold {
namespace {

constexpr int64_t kLeastOutlineKeys = 16, kLeastOutlineWords = 8 << 10;
constexpr int64_t kQueriesOfIndexOutline = 16;

// Bit i is set if byte i is not 0.
uint64_t NonZeroBytes(const char* bytes, int64_t count) {
  constexpr uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
  std::array<uint64_t, 8> eights = {};
  std::memcpy(eights.data(), bytes, count);
  uint64_t bits = 0;
  for (int i = 0; i < 8; ++i) {
    const uint64_t tops = (((eights[i] & kLow) + kLow) | eights[i]) & ~kLow;
    bits |= tops * 0x0002040810204081 >> 56 << 8 * i;
  }
  return bits;
}

class Reader {
 public:
  Reader(const AttendInputs& in, std::span<const std::string_view> data,
         std::span<const Range> queries, std::span<const Range> keys)
      : in_(in), data_(data), queries_(queries), keys_(keys) {
    for (size_t row = 0; row < queries.size(); ++row) {
      sparsity_.origins.push_back({queries[row].begin, keys[row].begin});
      most_queries_ = std::max(most_queries_, queries[row].size());
      most_keys_ = std::max(most_keys_, keys[row].size());
    }
  }

  absl::StatusOr<Sparsity> Read(const std::optional<BlockSize>& size) && {
    if (size) RETURN_IF_ERROR(ReadBlocks(*size, sparsity_.blocks.emplace()));
    if (in_.has(kKeyIndices)) {
      RETURN_IF_ERROR(ReadIndices());
      OutlineIndices();
    } else if (sparsity_.blocks) {
      OutlineBlocks(*sparsity_.blocks);
    }
    return std::move(sparsity_);
  }

 private:
  absl::Status ReadBlocks(BlockSize size, BlockMask& mask) const {
    const TensorInfo& tensor = in_.tensors[kBlockMask];
    std::array<int64_t, 4> shape = {1, 1, 1, 1};
    std::ranges::copy(tensor.shape, shape.end() - tensor.rank());
    const std::array<int64_t, 4> full = {in_.rows, in_.q.heads,
                                         CeilDiv(most_queries_, size.queries),
                                         CeilDiv(most_keys_, size.keys)};
    const bool has_patterns = in_.has(kBlockPatterns);
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == full[axis] || (shape[axis] == 1 && !(has_patterns && axis >= 2))) continue;
      return Invalid(Describe(tensor), "; expected a shape that broadcasts to [",
                     absl::StrJoin(full, ","), "] (sequences, heads, blocks of ", size.queries,
                     " queries, blocks of ", size.keys, " keys)",
                     has_patterns ? " in the first two axes only, since it has patterns" : "");
    }
    mask = {shape[0], shape[1], shape[2], shape[3]};
    if (shape[2] == full[2]) mask.block_queries = size.queries;
    if (shape[3] == full[3]) mask.block_keys = size.keys;
    mask.bits.resize(mask.word_count());
    if (has_patterns) return ReadPatterns(mask);
    for (int64_t word = 0, at = 0; word < std::ssize(mask.bits); ++word) {
      const int64_t count = std::min<int64_t>(64, mask.key_blocks - word % mask.line_words() * 64);
      mask.bits[word] = NonZeroBytes(&data_[kBlockMask][std::exchange(at, at + count)], count);
    }
    return absl::OkStatus();
  }

  absl::Status ReadPatterns(BlockMask& mask) const {
    const TensorInfo& tensor = in_.tensors[kBlockMask];
    const int64_t count = in_.tensors[kBlockPatterns].shape[0];
    mask.pattern_ids.resize(64 * mask.bits.size(), -1);
    for (int64_t i = 0, end = tensor.elements(); i < end; ++i) {
      const int64_t value = LoadInteger(tensor.dtype, BytesOf(data_[kBlockMask]), i),
                    line = i / mask.key_blocks * mask.line_words(), block = i % mask.key_blocks;
      if (value < 0 || value >= count + 2) {
        return Invalid(Quote(tensor.name), " holds ", value, " at index ", i,
                       "; expected 0 for a hidden block, 1 for a visible one, or 2 more than the "
                       "index of one of the ",
                       count, " block_patterns");
      }
      if (value > 0) mask.Set(line, block);
      if (value > 1) mask.pattern_ids[64 * line + block] = static_cast<int32_t>(value - 2);
    }
    const std::string_view given = data_[kBlockPatterns];
    mask.patterns.resize(given.size());
    for (int64_t id = 0, at = 0; id < count; ++id) {
      for (int64_t query = 0; query < mask.block_queries; ++query) {
        for (int64_t key = 0; key < mask.block_keys; ++key)
          mask.patterns[(id * mask.block_keys + key) * mask.block_queries + query] = given[at++];
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadIndices() {
    const TensorInfo& tensor = in_.tensors[kKeyIndices];
    const int64_t given = tensor.shape.back(),
                  width = sparsity_.width = std::max<int64_t>(given, 1);
    sparsity_.indices.assign(in_.q.tokens() * width, -1);
    // Marking the keys sorts them sooner than comparing, unless they are very thin on the ground.
    std::vector<uint64_t> marks(std::min(CeilDiv(most_keys_, 64), 16 * width));
    for (size_t row = 0; row < queries_.size(); ++row) {
      const int64_t keys = keys_[row].size();
      for (int64_t query = queries_[row].begin; query < queries_[row].end; ++query) {
        const auto refuse = [&](int64_t key, const auto&... why) {
          return Invalid(Quote(tensor.name), " holds ", key, " for query ",
                         query - queries_[row].begin, " of sequence ", row, why...);
        };
        const std::span own = std::span(sparsity_.indices).subspan(query * width, width);
        int64_t first = width;
        for (int64_t i = query * given; i < (query + 1) * given; ++i) {
          const int64_t key = LoadInteger(tensor.dtype, BytesOf(data_[kKeyIndices]), i);
          if (key < -1 || key >= keys)
            return refuse(key, "; expected one of its ", keys, " keys, or -1 for none");
          if (key >= 0) own[--first] = static_cast<int32_t>(key);
        }
        if (const int32_t twice = Sort(own.subspan(first), keys, marks); twice >= 0)
          return refuse(twice, " twice");
      }
    }
    return absl::OkStatus();
  }

  // Returns a key that is there twice, or -1. It leaves `marks` clear otherwise.
  static int32_t Sort(std::span<int32_t> keys, int64_t end, std::span<uint64_t> marks) {
    if (end > 64 * std::ssize(marks)) {
      std::ranges::sort(keys);
      const auto twice = std::ranges::adjacent_find(keys);
      return twice == keys.end() ? -1 : *twice;
    }
    for (const int32_t key : keys) {
      const uint64_t bit = uint64_t{1} << key % 64;
      if ((std::exchange(marks[key / 64], marks[key / 64] | bit) & bit) != 0) return key;
    }
    for (size_t word = 0, next = 0; next < keys.size(); ++word) {
      for (uint64_t bits = std::exchange(marks[word], 0); bits != 0; bits &= bits - 1)
        keys[next++] = static_cast<int32_t>(64 * word) + std::countr_zero(bits);
    }
    return -1;
  }

  // It is no larger than the indices, however long the sequences are.
  void OutlineIndices() {
    BlockMask& outline = sparsity_.outline;
    const int64_t words_each =
        CeilDiv(std::max(kLeastOutlineWords, std::ssize(sparsity_.indices) / 2),
                std::max<int64_t>(in_.rows, 1));
    for (int64_t scale = 1; scale == 1 || outline.query_blocks * outline.line_words() > words_each;
         scale *= 2) {
      const int64_t queries = scale * kQueriesOfIndexOutline, keys = scale * kLeastOutlineKeys;
      outline = {in_.rows, 1,   CeilDiv(most_queries_, queries), CeilDiv(most_keys_, keys),
                 queries,  keys};
    }
    outline.bits.resize(outline.word_count());
    const int shift = std::countr_zero(static_cast<uint64_t>(outline.block_keys));
    for (int64_t row = 0; row < in_.rows; ++row) {
      for (int64_t query = queries_[row].begin; query < queries_[row].end; ++query) {
        const int64_t line = outline.LineOf(row, 0, query - queries_[row].begin);
        for (const int32_t key : sparsity_.IndicesIn(row, query, keys_[row]))
          outline.Set(line, key >> shift);
      }
    }
  }

  void OutlineBlocks(const BlockMask& mask) {
    const int64_t factor = CeilDiv(kLeastOutlineKeys, mask.block_keys);
    BlockMask& outline = sparsity_.outline = {mask.rows,          1,
                                              mask.query_blocks,  CeilDiv(mask.key_blocks, factor),
                                              mask.block_queries, mask.block_keys * factor};
    outline.bits.resize(outline.word_count());
    const int64_t words = mask.line_words(), lines_each = mask.heads * mask.query_blocks;
    for (int64_t i = 0; i < mask.rows * lines_each && words > 0; ++i) {
      const int64_t line =
          outline.LineOf(i / lines_each, 0, i % mask.query_blocks * mask.block_queries);
      const uint64_t* from = &mask.bits[i * words];
      for (int64_t word = 0; word < words; ++word) {
        if (factor == 1) outline.bits[line + word] |= from[word];
        for (uint64_t bits = factor == 1 ? 0 : from[word]; bits != 0; bits &= bits - 1)
          outline.Set(line, (64 * word + std::countr_zero(bits)) / factor);
      }
    }
  }

  const AttendInputs& in_;
  const std::span<const std::string_view> data_;
  const std::span<const Range> queries_, keys_;
  int64_t most_queries_ = 0, most_keys_ = 0;
  Sparsity sparsity_;
};

absl::Status CheckBlockInputs(const AttendInputs& in, const std::optional<BlockSize>& size) {
  const TensorInfo &mask = in.tensors[kBlockMask], &patterns = in.tensors[kBlockPatterns];
  if (!in.has(kBlockMask)) {
    if (!size && !in.has(kBlockPatterns)) return absl::OkStatus();
    return Invalid(size ? "block_size" : "block_patterns", " is given without block_mask");
  }
  if (!size)
    return Invalid("block_mask is given without block_size; expected its queries and keys");
  if (std::min(size->queries, size->keys) < 1 || std::max(size->queries, size->keys) > kMaxTokens) {
    return Invalid("block_size is ", size->queries, ",", size->keys, "; expected 1 to ", kMaxTokens,
                   " of each");
  }
  if (mask.rank() > 4 ||
      (in.has(kBlockPatterns) ? IsFloat(mask.dtype) : mask.dtype != DType::kBool)) {
    return Invalid(
        Describe(mask),
        "; expected up to 4 axes, and the type bool or, with block_patterns, an integer");
  }
  if (!in.has(kBlockPatterns) ||
      (patterns.dtype == DType::kBool && patterns.rank() == 3 &&
       patterns.shape[1] == size->queries && patterns.shape[2] == size->keys))
    return absl::OkStatus();
  return Invalid(Describe(patterns), "; expected bool[patterns,", size->queries, ",", size->keys,
                 "]");
}

}  // namespace

absl::Status CheckSparseInputs(const AttendInputs& in, const AttendOptions& options) {
  RETURN_IF_ERROR(CheckBlockInputs(in, options.block_size));
  if (!in.has(kKeyIndices)) return absl::OkStatus();
  const TensorInfo& indices = in.tensors[kKeyIndices];
  std::vector<int64_t> shape = {in.q.length};
  if (!in.q.packed) shape.insert(shape.begin(), in.q.batch);
  if (IsInteger(indices.dtype) && indices.rank() == std::ssize(shape) + 1 &&
      std::equal(shape.begin(), shape.end(), indices.shape.begin()))
    return absl::OkStatus();
  return Invalid(Describe(indices), "; expected an integer type and the shape [",
                 absl::StrJoin(shape, ","), ",K]: K keys for each query");
}

absl::StatusOr<std::optional<Sparsity>> ReadSparsity(const AttendInputs& in,
                                                     const AttendOptions& options,
                                                     std::span<const std::string_view> data,
                                                     std::span<const Range> queries,
                                                     std::span<const Range> keys) {
  if (!in.has(kBlockMask) && !in.has(kKeyIndices)) return std::nullopt;
  ASSIGN_OR_RETURN(Sparsity sparsity, Reader(in, data, queries, keys).Read(options.block_size));
  return sparsity;
}

}  // namespace ringfold

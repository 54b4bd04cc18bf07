// A validated request, in the one form that planners and kernels understand.
//
// Queries and keys are numbered by *global position*: their index in the request with the batch
// axis flattened. Batches, packing, documents, padding, windows and diagonals all reduce to a list
// of sequences in those positions, so a mask means the same wherever its tokens are placed.

#ifndef RINGFOLD_ENGINE_PROBLEM_PROBLEM_H_
#define RINGFOLD_ENGINE_PROBLEM_PROBLEM_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "engine/base/index_set.h"
#include "engine/base/tensor.h"
#include "engine/problem/bias.h"
#include "engine/problem/dropout.h"
#include "engine/problem/kv_format.h"
#include "engine/problem/sparsity.h"

namespace ringfold {

// Queries that share a range of keys. Query i and key j are `ahead = j - (i + shift)` apart.
struct Sequence {
  Range queries;
  Range keys;
  int64_t shift = 0;
  int64_t row = 0;  // Which of the request's sequences this is, or is a part of.
};

// A key is visible only if -left <= ahead <= right. Causal attention has right = 0.
struct Window {
  static constexpr int64_t kUnbounded = int64_t{1} << 56;
  int64_t left = kUnbounded;
  int64_t right = kUnbounded;
};

// An `attn_mask` of shape [rows, heads, queries, keys]. An extent of 1 is broadcast. It travels
// like a tensor of rows * queries tokens with `keys` elements for each token and head.
struct DenseMask {
  DType dtype = DType::kBool;
  int64_t rows = 1, heads = 1, queries = 1, keys = 1;
  int64_t queries_per_row = 0, keys_per_row = 0;  // Sq and Sk of the request.

  // The mask's token that the query at a global position reads.
  int64_t TokenOf(int64_t query) const {
    return (rows > 1 ? query / queries_per_row * queries : 0) +
           (queries > 1 ? query % queries_per_row : 0);
  }
  int64_t ColumnOf(int64_t key) const { return keys > 1 ? key % keys_per_row : 0; }
  // Whether it has an element for each pair, and not only for each query or each key.
  bool is_full() const { return queries > 1 && keys > 1; }
  IndexSet TokensOf(const IndexSet& query_set) const;
  Range HeadsOf(Range query_heads) const {
    return heads > 1 || query_heads.empty() ? query_heads : Range{0, 1};
  }
};

// Where each token and head of a tensor lies in the bytes that the client sends or receives:
// [segments, pitch, heads, row] or, with `heads_first`, [segments, heads, pitch, row]. A segment
// holds consecutive tokens, and is padded if it has fewer than `pitch` of them. With tokens
// first, a pitch of 0 means that none is padded.
struct WireTensor {
  TensorInfo info;
  std::vector<Range> segments;
  int64_t pitch = 0;
  int64_t heads = 0;
  int64_t row_bytes = 0;
  bool heads_first = false;

  IndexSet tokens() const { return IndexSet::Of(segments); }
};

// Indices into Problem::inputs and Problem::outputs. A merge's inputs are, for each partial
// result in turn, its out and its lse.
enum Input : uint8_t { kQueryInput, kKeyInput, kValueInput, kMaskInput };
enum Output : uint8_t { kOutOutput, kLseOutput, kKeyGradientOutput, kValueGradientOutput };

// A backward pass is planned as the forward one is, with wider rows. Its last three inputs, dout,
// out and lse, ride in each query's row, at these offsets in bytes. dq comes back in the place of
// out, and in that of lse each row's term of dsinks, if there are sinks.
struct QueryRow {
  int64_t dout = 0, out = 0, lse = 0;
  int64_t bytes = 0;
};

// Some keys and values of a context, which stay on one rank from one request to the next, in the
// problem's kv_format().
struct Page {
  // About what one takes of a step's bookkeeping: it is in a message, in tables and among tiles.
  static constexpr int64_t kBookkeepingBytes = 256;

  Range keys;
  int rank = 0;
};

// What every token of a context has.
struct ContextShape {
  DType dtype = DType::kFloat32;
  int64_t kv_heads = 0, head_dim = 0, value_dim = 0;
  bool is_latent = false, is_float8 = false;

  KvFormat format() const;
  int64_t token_bytes() const { return format().token_bytes(); }
  bool operator==(const ContextShape&) const = default;
};

struct Problem {
  enum class Kind : uint8_t { kAttend, kMerge, kBackward, kStep };
  Kind kind = Kind::kAttend;

  DType dtype = DType::kFloat32;      // Of q, k and v.
  DType out_dtype = DType::kFloat32;  // In a backward pass, of the out that is given.
  int64_t heads = 0, kv_heads = 0, head_dim = 0, value_dim = 0;

  // The sequences' queries follow one another and make up all the queries. Their keys are in
  // order too, but leave out those that no query sees. In a sequence that has keys, the window
  // leaves every query some key.
  std::vector<Sequence> sequences;
  Window window;
  // Bit j % 8 of byte j / 8 is set if key j is visible. Empty if no sequence has a hidden key.
  std::vector<uint8_t> key_mask;
  std::optional<DenseMask> dense_mask;
  std::optional<Sparsity> sparsity;

  float scale = 1;
  float softcap = 0;
  std::vector<float> alibi_slopes;  // None, [heads] or [rows, heads].
  std::vector<float> sinks;         // None or [heads].
  bool lse_base2 = false;           // For every lse on the wire. Workers use base e.
  Dropout dropout;

  // In a step of contexts: where the keys are that it sees or appends, in order. Those of the
  // inputs k and v are yet to be written there.
  std::vector<Page> pages;
  bool is_latent = false;  // Then a value is the beginning of its key, and the input v is empty.
  bool is_float8 = false;  // Of the pages. Every other buffer has keys and values in `dtype`.
  // [queries, tree_width]: whether a query sees each of the keys that the step appends to its
  // context. Empty if it sees them all.
  std::vector<uint8_t> tree_mask;
  int64_t tree_width = 0;

  std::vector<WireTensor> inputs;
  std::vector<WireTensor> outputs;

  // What a process needs in order to read the descriptors, and to hold and shard the sequences.
  int64_t sequence_bytes = 0;
  // That, and the like for pages and layouts.
  int64_t BookkeepingBytes() const;

  int64_t query_count() const { return sequences.empty() ? 0 : sequences.back().queries.end; }
  int64_t group() const { return heads / kv_heads; }
  bool is_backward() const { return kind == Kind::kBackward; }
  bool has_biases() const { return dense_mask && dense_mask->dtype != DType::kBool; }
  // Which of them a state has biases for: one stands for all, if they see the same.
  Range BiasHeadsOf(Range query_heads) const {
    const bool differ =
        (dense_mask && dense_mask->heads > 1) || (sparsity && sparsity->differs_by_head());
    return differ || query_heads.empty() ? query_heads : Range{0, 1};
  }
  bool has_indices() const { return sparsity && sparsity->has_indices(); }
  int64_t flops_per_pair() const {
    return is_backward() ? 6 * head_dim + 4 * value_dim : 2 * (head_dim + value_dim);
  }
  // The size and type of what a state gathers for each query: out, or dq.
  int64_t result_dim() const { return is_backward() ? head_dim : value_dim; }
  DType result_dtype() const { return is_backward() ? dtype : out_dtype; }
  QueryRow query_row() const;
  // A key and its value share a row. Both are in bytes.
  int64_t value_column() const { return is_latent ? 0 : head_dim * SizeOf(dtype); }
  int64_t key_value_bytes() const {
    return (head_dim + (is_latent ? 0 : value_dim)) * SizeOf(dtype);
  }
  KvFormat kv_format() const;
  // In a step: the first key that is appended to a sequence, or that would be.
  int64_t FirstAppended(const Sequence& sequence) const {
    return inputs[kKeyInput].segments[sequence.row].begin;
  }
  // The index of the page that holds a key.
  int64_t PageOf(int64_t key) const;
  // The KV heads that `query_heads` read, and the query heads that read `kv_range`.
  Range KvHeadsOf(Range query_heads) const;
  Range QueryHeadsOf(Range kv_range) const {
    return {kv_range.begin * group(), kv_range.end * group()};
  }
  // The ALiBi slopes of a sequence, by head, or null.
  const float* SlopesOf(const Sequence& sequence) const;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_PROBLEM_H_

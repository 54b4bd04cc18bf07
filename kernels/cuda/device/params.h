// What the host passes to the kernels. Addresses are the device's, and strides are in bytes.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_PARAMS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_PARAMS_H_

#include <compare>
#include <cstdint>

#include "engine/problem/cache_step.h"
#include "engine/problem/dropout.h"

namespace ringfold::cuda {

using Address = uint64_t;

// A program is compiled before the addresses of its workspace and tensors are known. It uses
// *symbols* instead: a region's number in the top byte, and below that an offset in the region.
inline constexpr int kRegions = 16, kRegionShift = 56;
inline constexpr Address kFirstSymbol = Address{0x40} << kRegionShift;

struct Regions {
  Address starts[kRegions] = {};

  // Real addresses stay as they are.
  RINGFOLD_EVERYWHERE Address Resolve(Address address) const {
    if (address < kFirstSymbol) return address;
    return starts[(address >> kRegionShift) % kRegions] + address % (Address{1} << kRegionShift);
  }
};

// Copies 8-byte words, and resolves those for which a byte in `marks` is set.
struct TableParams {
  Address from = 0, marks = 0, to = 0;
  int64_t words = 0;
  Regions regions;
};

// The numbers are those of DType.
enum class Element : uint8_t { kFloat32 = 1, kFloat16, kBFloat16, kFloat64, kBool };

inline constexpr int kWarpSize = 32;
inline constexpr int kWarps = 4;
inline constexpr int kThreads = kWarps * kWarpSize;  // In every kernel's blocks.

struct Strides {
  int64_t token = 0, head = 0;

  auto operator<=>(const Strides&) const = default;
};

// What an attention kernel reads and writes, each as [tokens, heads] of dense rows.
template <typename T>
struct Operands {
  T q, k, v, mask;
  T biases;          // A RowBias, if the mask is floating.
  T dout, out, lse;  // Of the forward pass, given to the backward one.
  // The state, in float32: out and lse so far or, backward, dq and dot(dout, out).
  T sums, stats;
  T dk, dv;  // In float32.
  T result;  // The rounded out, where a kernel may write that itself.
};

// A problem's Sparsity. What it lacks is 0.
struct SparseParams {
  Address seen = 0, whole = 0;  // The bits of the blocks, and of those without a pattern.
  Address pattern_ids = 0, patterns = 0;
  int64_t sequence_words = 0, head_words = 0;  // 0 broadcasts.
  int32_t line_words = 0, block_queries = 1, block_keys = 1;

  int32_t width = 0;
  Address indices = 0;
  // Backward: for one key after another, the int32 global positions of the queries that pick it.
  Address picker_starts = 0, pickers = 0;
};

// Consecutive queries against consecutive keys of one sequence, both counted from 0, as the
// launch's heads are. Patches with the same queries can form a *chain*, such as one over many
// pages. They then follow one another, share their tiles, and are folded into the state together.
struct Patch {
  int64_t first_tile = 0;     // The tiles in the launch's earlier chains.
  Operands<Address> at = {};  // Of the first token's first head.
  // If the patch only stands by for another kernel, the offset from the launch's `guards` of an
  // int32 that is 0 if that kernel's result is of no use.
  int64_t guard = 0;
  int64_t slope_offset = 0;                              // In floats.
  int64_t sequence = 0, first_query = 0, first_key = 0;  // In the request.
  int64_t shift = 0;  // ALiBi subtracts slope * |key - (query + shift)|.
  int32_t query_count = 0, key_count = 0;
  int32_t lowest = 0, highest = 0;  // A key is visible if lowest <= key - query <= highest.
  int32_t key_begin = 0;            // Earlier keys are left out.
  int32_t first_appended = 0;       // The key of the tree mask's first column.
  int32_t query_in_sequence = 0, key_in_sequence = 0;  // Of the first, if the problem is sparse.
  bool continues_chain = false;
};

// A block works on some heads of one tile. No two tiles write to the same rows.
struct AttendParams {
  Address patches = 0, guards = 0;
  int32_t patch_count = 0;
  int64_t tiles = 0;
  int32_t tiles_per_patch = 0;  // If they all have as many, which saves searching for a tile's.
  int32_t blocks_per_tile = 0;
  // The heads of a query that are adjacent rows of one block, and so share its reading of the keys.
  int32_t fold = 1;

  Element dtype = Element::kFloat32;
  int32_t head_dim = 0, value_dim = 0;
  // Head h reads the KV head (h + group_offset) / group, and is first_head + h of the request.
  int32_t heads = 0, kv_heads = 0, group = 1, group_offset = 0, first_head = 0;

  Operands<Strides> strides;
  float lse_unit = 1;  // Times this, the given lse is a natural logarithm.

  // Forward only. With `is_paged`, a patch's keys are its sequence's slots, and its `k` and `v` are
  // those of the page 0. Its shift, band and first appended key are in positions.
  KvFormat format;
  bool is_paged = false;
  Paging paging;
  int64_t key_page_stride = 0, value_page_stride = 0;

  SparseParams sparse;

  float scale = 1;
  bool has_extras = false;  // Whether any of the rest applies.
  float softcap = 0;
  Dropout dropout;
  Address slopes = 0, key_mask = 0;  // 0 where there is none.
  bool has_mask = false;
  Element mask_dtype = Element::kBool;
  int64_t mask_key_stride = 0;
  Address tree_mask = 0;
  int32_t tree_width = 0;
};

enum class Role : uint8_t {
  kPlain,   // Forward, with only the band.
  kExtras,  // Forward, with the extras, chains and folded heads.
  kDecode,  // The same, for up to kDecodeRows rows or for heads above kNarrowDim.
  kDecodeFloat8,
  kQueryGradients,
  kKeyGradients,
};

// The tensor-core kernels: name, type, largest head size and role. Smaller head sizes come first.
// clang-format off
#define RINGFOLD_DECODE_KERNELS(F, tag, type, dim) \
  F(decode_##tag##_##dim, type, dim, kDecode) \
  F(decode_##tag##_##dim##_float8, type, dim, kDecodeFloat8)
#define RINGFOLD_KERNELS_OF_SIZE(F, tag, type, dim) \
  F(attend_##tag##_##dim, type, dim, kPlain) \
  F(attend_##tag##_##dim##_extras, type, dim, kExtras) \
  RINGFOLD_DECODE_KERNELS(F, tag, type, dim) \
  F(dq_##tag##_##dim, type, dim, kQueryGradients) \
  F(dkv_##tag##_##dim, type, dim, kKeyGradients)
#define RINGFOLD_KERNELS_OF_TYPE(F, tag, type) \
  RINGFOLD_KERNELS_OF_SIZE(F, tag, type, 64) \
  RINGFOLD_KERNELS_OF_SIZE(F, tag, type, 128) \
  RINGFOLD_KERNELS_OF_SIZE(F, tag, type, 256) \
  RINGFOLD_DECODE_KERNELS(F, tag, type, 576)
#define RINGFOLD_TENSOR_CORE_KERNELS(F) \
  RINGFOLD_KERNELS_OF_TYPE(F, f16, kFloat16) \
  RINGFOLD_KERNELS_OF_TYPE(F, bf16, kBFloat16)
// clang-format on

inline constexpr int kDecodeRows = 16;
inline constexpr int kNarrowDim = 256;
inline constexpr int kMostSharedBytes = 99 * 1024;  // For a block, on every GPU from sm_80 on.

// A block keeps a tile's *rows*, and the *columns* stream past them. The rows are queries and the
// columns keys, except for the keys' gradients. A tile's heads each take kParts blocks.
template <int kDim, Role kRole>
struct TensorCoreShape {
  static constexpr bool kIsBackward = kRole >= Role::kQueryGradients;
  // Of 16 rows, for each warp.
  static constexpr int kRowTiles = kRole == Role::kPlain && kDim <= 128 ? 2 : 1;
  static constexpr int kRows = kWarps * kRowTiles * 16;
  static constexpr int kColumns =
      kRole == Role::kPlain ? (kDim <= 64 ? 64 : 32) : (kDim == kNarrowDim ? 16 : 32);
  static constexpr int kParts = kRole == Role::kKeyGradients && kDim > 128 ? 2 : 1;
  static constexpr int kSharedBytes =
      (kRows + 2 * kColumns) * kDim * 2 * (kIsBackward ? 2 : 1) + (kIsBackward ? kRows * 8 : 0);
  static_assert(kSharedBytes <= kMostSharedBytes);
};

// When decoding, the warps share the rows. They divide the keys or, if it is wide, the head. Each
// has a ring of *slots*, and a slot holds its part of some keys, or of their values, as stored.
template <int kDim, Role kRole>
  requires(kRole == Role::kDecode || kRole == Role::kDecodeFloat8)
struct TensorCoreShape<kDim, kRole> {
  static constexpr bool kIsFloat8 = kRole == Role::kDecodeFloat8, kDividesHead = kDim > 128;
  static constexpr int kRows = kDecodeRows, kParts = 1;
  static constexpr int kWarpDim = kDividesHead ? kDim / kWarps : kDim;
  static constexpr int kElementBytes = kIsFloat8 ? 1 : 2, kKeys = 32 / kElementBytes;
  // An odd number of 16-byte chunks, so that the rows of an ldmatrix fall in different banks.
  static constexpr int kPitch = kWarpDim * kElementBytes | 16;
  static constexpr int kSlotBytes = kKeys * (kPitch + (kIsFloat8 ? 4 : 0));  // With the scales.
  // Where the warps add up their dot products, twice over.
  static constexpr int kDotBytes = kDividesHead ? 2 * kWarps * kRows * kKeys * 4 : 0;
  static constexpr int kSlots = (kMostSharedBytes - kDotBytes) / (kWarps * kSlotBytes);
  static constexpr int kSharedBytes = kWarps * kSlots * kSlotBytes + kDotBytes;
};

struct GeneralShape {
  static constexpr int kRowsPerWarp = 4;
  static constexpr int kRows = kWarps * kRowsPerWarp;
  static constexpr int kColumns = kWarpSize;
  static constexpr int kMaxDim = 576;
  static constexpr int kSliceDims = 64;  // Of the columns, in shared memory at one time.
  static constexpr int kKeyParts = 2;    // dk and dv.
  static constexpr int kSharedBytes =
      (kColumns * (kSliceDims + 1) + kRows * kColumns + kRows * kMaxDim) * 4;
  static constexpr int kBackwardSharedBytes = kSharedBytes + kRows * kMaxDim * 4;
  static_assert(kBackwardSharedBytes <= kMostSharedBytes);
};

// Some queries' results over `count` sets of keys, each laid out like their rows of the state.
struct Splits {
  int64_t first_block = 0;  // The rows in the launch's earlier records.
  Address out = 0, lse = 0;
  Address split_out = 0, split_lse = 0;
  int32_t tokens = 0, count = 0;
};

// A lane reads so many splits at a time, and so many adjacent elements of each.
inline constexpr int kSplitsInFlight = 8;
RINGFOLD_EVERYWHERE inline int SplitElements(int64_t dim) { return dim % 4 == 0 ? 4 : 1; }

struct SplitParams {
  Address records = 0;
  int32_t record_count = 0;
  int32_t heads = 0, state_heads = 0, dim = 0;
};

// A partial result, of dense [tokens][heads] rows, for some of a merge's tokens.
struct Partial {
  Address out = 0, lse = 0;
  int64_t first_token = 0, tokens = 0;
  float lse_unit = 1;  // Times this, its lse is a natural logarithm.
  Element dtype = Element::kFloat32;
};

// Merges partial results into a state. With `result`, it also finishes the state.
struct MergeParams {
  Address out = 0, lse = 0;
  int64_t tokens = 0;
  int32_t heads = 0, dim = 0;

  Address partials = 0;
  int32_t partial_count = 0;

  Address result = 0;  // Dense. Takes the rounded output in the state's place.
  Element result_dtype = Element::kFloat32;
  Address sinks = 0;    // By head, or 0.
  float lse_scale = 1;  // For the lse that is written.
  Address biases = 0;   // Row i has the RowBias i / rows_per_bias, if there are any.
  int32_t rows_per_bias = 1;
};

// Consecutive queries and all the keys that they see, counted as in a Patch. A warp surveys one
// BiasGroup of them, for one of the mask's heads.
struct SurveyRun {
  int64_t first_group = 0;  // The groups in the launch's earlier runs.
  Address mask = 0, biases = 0;
  int64_t first_key = 0;  // In the request.
  int64_t queries = 0, keys = 0, lowest = 0, highest = 0;
  int64_t group_size = 1;
  int64_t sequence = 0, first_query = 0;
  int32_t query_in_sequence = 0, key_in_sequence = 0;
};

struct SurveyParams {
  Address runs = 0, key_mask = 0;
  int32_t run_count = 0, heads = 0;
  int64_t rows = 0;  // Groups times heads.
  Element mask_dtype = Element::kFloat32;
  Strides mask, biases;
  int64_t mask_key_stride = 0;
  SparseParams sparse;  // With that, a group is one query.
  int32_t first_head = 0;
};

// Some tokens' rows, in a launch of the kernels that go with a library's. Their head sizes are
// multiples of 8. A block takes kRunRows of the rows.
struct RowRun {
  int64_t first_block = 0;  // The blocks in the launch's earlier runs.
  Address from = 0, from_lse = 0, to = 0, to_lse = 0;
  int64_t guard = -1;  // As in Patch, or -1 for none.
  int64_t tokens = 0;
};
inline constexpr int kRunRows = 128;

struct RunParams {
  Address runs = 0, guards = 0;
  int32_t run_count = 0;
  int64_t blocks = 0;  // A smaller grid takes them in turns.
  int32_t heads = 0, dim = 0;
  Strides from, from_lse, to, to_lse;
  Element dtype = Element::kBFloat16;
  float lse_unit = 1;
};

// Rows as [batch, tokens, heads].
struct BatchedRows {
  Address first = 0;
  int64_t batch = 0, token = 0, head = 0;  // Strides.
};

// A backward pass's Reset and Finish, on whole buffers.
struct GradientRowParams {
  BatchedRows dout, out, lse;
  int64_t first_token = 0, batch_tokens = 1;  // Of those three, with the batch flattened in.
  Address dq = 0, dots = 0;
  int64_t rows = 0;
  int32_t heads = 0, head_dim = 0, value_dim = 0;
  float lse_unit = 1;  // Times this, the given lse is a natural logarithm.
  Element dtype = Element::kFloat32, out_dtype = Element::kFloat32;
  Address result = 0, sinks = 0;  // As in MergeParams.
};

// Consecutive tokens that a term of a Sum has in common with its target. Tokens and heads count
// from the target's first.
struct TermRun {
  int64_t first_token = 0, tokens = 0;
  Address first_row = 0;
};
struct Term {
  int32_t first_run = 0, runs = 0;
  int32_t first_head = 0, heads = 0;
  int64_t stride = 0;
};

struct SumParams {
  Address terms = 0, runs = 0;
  int32_t term_count = 0;
  Address to = 0;
  Element dtype = Element::kFloat32;
  bool keeps = false;
  int64_t rows = 0;
  int32_t heads = 0, dim = 0;
};

// In the kernels that give each warp a row.
inline constexpr int kRowsPerBlock = kWarps;

// Rows to copy, in words of `word_bytes`: 16, 4 or 2, to which everything is aligned.
struct RowCopy {
  int64_t first_block = 0;  // The blocks in the launch's earlier copies.
  Address from = 0, to = 0;
  Strides from_strides, to_strides;
  int64_t words = 0;  // In all.
  int32_t heads = 1, row_words = 0, word_bytes = 0;
};
inline constexpr int kCopyWordsPerBlock = 8 * kThreads;

struct CopyParams {
  Address copies = 0;
  int32_t copy_count = 0;
};

// Vectors to round to 8 bits, or to widen from those. A warp takes one.
struct RowConversion {
  int64_t first_row = 0;  // The rows in the launch's earlier conversions.
  Address plain = 0, codes = 0, scales = 0;
  Strides plain_strides, code_strides, scale_strides;
  int32_t heads = 0, size = 0;
  bool encodes = false;
};

struct ConversionParams {
  Address conversions = 0;
  int32_t conversion_count = 0;
  int64_t rows = 0;
  Element dtype = Element::kFloat32;
};

// A step on a paged cache is three launches: this one, an attention kernel, and the next one. A
// block for each sequence and partial result writes its patch, and the others append.
struct CacheParams {
  CacheStep step;
  Partials partials;
  Address patches = 0;
  int64_t tiles_per_patch = 0;
  int64_t busy_patches = 0;  // As many as the GPU works on at once.
};
inline constexpr int kLeastSplitKeys = 256, kKeyMultiple = 32;

struct CacheMergeParams {
  Partials partials;
  StepResult result;
  TokenSplit queries;
  int32_t heads = 0;
  int32_t split_lanes = 1, warps_per_row = 1;  // See device/splits.h.
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_PARAMS_H_

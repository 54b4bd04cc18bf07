// What a client asks for, and the two-stage check that turns it into a Problem.

#ifndef RINGFOLD_ENGINE_PROBLEM_REQUEST_H_
#define RINGFOLD_ENGINE_PROBLEM_REQUEST_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/problem/problem.h"

namespace ringfold {

inline constexpr int64_t kMaxHeadDim = 576;
inline constexpr int64_t kMaxHeads = 4096;
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;
inline constexpr int64_t kMaxSequences = int64_t{1} << 22;
inline constexpr int64_t kMaxDocuments = int64_t{1} << 25;
inline constexpr int64_t kMaxDescriptorBytes = int64_t{1} << 30;
inline constexpr int64_t kMaxPartials = 1 << 16;
inline constexpr int64_t kMaxTreeWidth = 1024;
inline constexpr std::string_view kTreeMask = "tree_mask";

enum class LseLayout : uint8_t { kBhs, kBsh, kPadded };
enum class Diagonal : uint8_t { kBottomRight, kTopLeft, kValidEnd, kGiven };

// How tensors are laid out on the wire.
struct Format {
  bool heads_first = false;  // Layout bhsd.
  LseLayout lse_layout = LseLayout::kBhs;
  bool lse_base2 = false;
  std::optional<DType> out_dtype;
};

struct BlockSize {
  int64_t queries = 0, keys = 0;
};

struct AttendOptions {
  Format format;
  bool causal = false;
  int64_t window_left = -1, window_right = -1;
  Diagonal diagonal = Diagonal::kBottomRight;
  int64_t diagonal_offset = 0;  // With Diagonal::kGiven.
  std::optional<double> scale;
  double softcap = 0;
  double dropout = 0;
  uint64_t seed = 0;
  std::optional<BlockSize> block_size;  // With a block_mask.
  // A worker's. A request whose bookkeeping alone exceeds it is refused before that is built.
  std::optional<int64_t> memory_limit;

  absl::Status Check() const;
  // As kernels take them, if they are valid.
  Window KernelWindow() const;
  float KernelScale(int64_t head_dim) const;
  float KernelSoftcap() const;
};

struct MergeOptions {
  Format format;
  std::vector<int64_t> row_offsets;  // One for each partial result, or none for zeros.
  std::optional<int64_t> rows;       // By default, as far as the partial results reach.
};

absl::Status CheckShape(const ContextShape& shape);
// Checks a new context, and gives its `page_tokens`, or for 0 their default.
absl::StatusOr<int64_t> PageTokensOf(const ContextShape& shape, int64_t page_tokens,
                                     std::optional<int64_t> keep_tokens);

// One context's part in a step.
struct ContextPart {
  int64_t length = 0;  // Before the step.
  int64_t appended = 0, queries = 0;
  int64_t page_tokens = 1;
  // Of each page that it has after the step, but for some first ones that the step has no use for.
  std::vector<int> ranks;
  int64_t skipped_pages = 0;

  // The step neither sees nor appends a key before this one. The options need not be valid.
  int64_t FirstKeyUsed(const AttendOptions& options) const;
};

struct StepOptions {
  AttendOptions attend;
  ContextShape shape;
  std::vector<ContextPart> parts;
};

// A request whose options, names, types and shapes are valid, and whose data is yet to be seen.
struct CheckedRequest {
  // The *descriptors*: small tensors, such as cu_seqlens_q, whose contents shape the plan. All
  // other tensors are routed to the workers unread.
  std::vector<TensorInfo> descriptors;
  int64_t most_bookkeeping_bytes = 0;  // For the descriptors and sequences, whatever those hold.
  // Checks the descriptors' contents, given in the same order, and completes the problem.
  std::function<absl::StatusOr<Problem>(std::span<const std::string_view>)> build;
};

// All fail with INVALID_ARGUMENT or, for the memory limit, RESOURCE_EXHAUSTED. They allocate
// nothing in proportion to the sizes claimed.
absl::StatusOr<CheckedRequest> CheckAttend(std::span<const TensorInfo> tensors,
                                           const AttendOptions& options);
// The tensors of the forward request, and "out", "lse" and "dout".
absl::StatusOr<CheckedRequest> CheckBackward(std::span<const TensorInfo> tensors,
                                             const AttendOptions& options);
// Packed "q", "k" and "v" with the parts' tokens in turn, each left out if it would be empty.
absl::StatusOr<CheckedRequest> CheckStep(std::span<const TensorInfo> tensors,
                                         const StepOptions& options);
// The tree_mask of a step with so many queries, which appends at most `appended` to any context.
absl::Status CheckTreeMask(const TensorInfo& tensor, int64_t queries, int64_t appended);
// Partial result i is the tensors "out.i" and "lse.i".
absl::StatusOr<CheckedRequest> CheckMerge(std::span<const TensorInfo> tensors,
                                          const MergeOptions& options);

// What an input is. Those from kCuSeqlensQ on are descriptors.
enum InputRole : uint8_t {
  kQ,
  kK,
  kV,
  kAttnMask,
  kCuSeqlensQ,
  kCuSeqlensK,
  kPositionIds,
  kKvValidLength,
  kKeyMask,
  kBlockMask,
  kBlockPatterns,
  kAlibiSlopes,
  kSinks,
  kKeyIndices,
  kRoleCount,
};

// By any of its names, in any case.
std::optional<InputRole> RoleNamed(std::string_view name);
// Whether a request treats a tensor of this name as a descriptor.
bool IsDescriptor(std::string_view name);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_REQUEST_H_

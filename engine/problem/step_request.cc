// A step of some contexts is a packed request whose keys are all those of the contexts. Only the
// appended ones come over the wire.

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/problem/attend_inputs.h"
#include "engine/problem/request.h"

namespace ringfold {
namespace {

constexpr int64_t kCopiesOfTree = 3;  // As it came, in one piece, and in the problem.

struct Boundaries {
  std::vector<int64_t> queries = {0}, keys = {0};
  int64_t appended = 0, most_appended = 0;
};

absl::StatusOr<Boundaries> AddUp(std::span<const ContextPart> parts) {
  Boundaries sums;
  for (const ContextPart& part : parts) {
    if (std::min(part.appended, part.queries) < 0 ||
        std::max(part.appended, part.queries) > kMaxTokens) {
      return Invalid("a context's step has ", part.appended, " appended tokens and ", part.queries,
                     " queries; expected 0 to ", kMaxTokens, " of each");
    }
    sums.queries.push_back(sums.queries.back() + part.queries);
    sums.keys.push_back(sums.keys.back() + part.length + part.appended);
    sums.appended += part.appended;
    sums.most_appended = std::max(sums.most_appended, part.appended);
  }
  if (sums.keys.back() > kMaxTokens)
    return Invalid("the step's contexts would hold ", sums.keys.back(), " tokens; the limit is ",
                   kMaxTokens);
  return sums;
}

// Sorts the tensors by role, and makes up an empty q, k or v where there is none.
absl::StatusOr<AttendInputs> Sort(std::span<const TensorInfo> tensors, const ContextShape& shape,
                                  const Boundaries& sums) {
  AttendInputs in;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.name == kTreeMask) continue;
    const std::optional<InputRole> role = RoleNamed(tensor.name);
    if (!role || (*role > kV && *role < kAlibiSlopes)) {
      return Invalid(
          "a step takes q, k, v, alibi_slopes, sinks, key_indices and tree_mask, but not ",
          Quote(tensor.name));
    }
    if (in.has(*role)) return Invalid(Quote(tensor.name), " is given twice");
    if (*role == kV && shape.is_latent)
      return Invalid(Quote(tensor.name),
                     " is given, but a latent context's values are in its keys");
    in.tensors[*role] = tensor;
  }
  const struct {
    InputRole role;
    const char* name;
    int64_t tokens, dim;
  } all[] = {{kQ, "q", sums.queries.back(), shape.head_dim},
             {kK, "k", sums.appended, shape.head_dim},
             {kV, "v", shape.is_latent ? 0 : sums.appended, shape.value_dim}};
  for (const auto& [role, name, tokens, dim] : all) {
    TensorInfo& tensor = in.tensors[role];
    if (!in.has(role) && tokens > 0) return Invalid("the tensor ", Quote(name), " is missing");
    if (!in.has(role)) tensor = {name, shape.dtype, {0, shape.kv_heads, dim}};
    const bool any_heads = role == kQ && tensor.rank() == 3;
    const std::vector<int64_t> expected = {tokens, any_heads ? tensor.shape[1] : shape.kv_heads,
                                           dim};
    if (tensor.dtype != shape.dtype || tensor.shape != expected) {
      return Invalid(Describe(tensor), "; expected ", NameOf(shape.dtype), "[", tokens, ",",
                     role == kQ ? "heads" : absl::StrCat(shape.kv_heads), ",", dim,
                     "], from the contexts and their steps");
    }
  }
  return in;
}

void PlaceKeys(const StepOptions& options, const AttendInputs& in, Problem& problem) {
  std::vector<Range> appended;
  int64_t base = 0;
  for (const ContextPart& part : options.parts) {
    const int64_t end = base + part.length + part.appended;
    int64_t key = base + part.skipped_pages * part.page_tokens;
    for (const int rank : part.ranks) {
      problem.pages.push_back({{key, std::min(end, key + part.page_tokens)}, rank});
      key += part.page_tokens;
    }
    appended.push_back({base + part.length, end});
    base = end;
  }
  for (const auto& [input, role] : {std::pair{kKeyInput, kK}, {kValueInput, kV}}) {
    problem.inputs[input].info = in.tensors[role];
    problem.inputs[input].segments = appended;
    problem.inputs[input].pitch = 0;
  }
  problem.is_latent = options.shape.is_latent;
  problem.is_float8 = options.shape.is_float8;
  if (problem.is_latent) problem.inputs[kValueInput].segments.clear();
  problem.kind = Problem::Kind::kStep;
}

absl::Status CheckRange(std::string_view name, int64_t value, int64_t least, int64_t most) {
  if (least <= value && value <= most) return absl::OkStatus();
  return Invalid(name, " is ", value, "; expected ", least, " to ", most);
}

std::string_view AsText(const std::vector<int64_t>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t)};
}

}  // namespace

absl::Status CheckShape(const ContextShape& shape) {
  if (!IsComputable(shape.dtype))
    return Invalid("dtype is ", NameOf(shape.dtype), "; expected float32, float16 or bfloat16");
  RETURN_IF_ERROR(CheckRange("kv_heads", shape.kv_heads, 1, kMaxHeads));
  RETURN_IF_ERROR(CheckRange("head_dim", shape.head_dim, 1, kMaxHeadDim));
  return CheckRange("value_dim", shape.value_dim, 1,
                    shape.is_latent ? shape.head_dim : kMaxHeadDim);
}

absl::StatusOr<int64_t> PageTokensOf(const ContextShape& shape, int64_t page_tokens,
                                     std::optional<int64_t> keep_tokens) {
  RETURN_IF_ERROR(CheckShape(shape));
  RETURN_IF_ERROR(CheckRange("page_tokens", page_tokens, 0, 1 << 16));
  RETURN_IF_ERROR(CheckRange("keep_tokens", keep_tokens.value_or(0), 0, kMaxTokens));
  if (page_tokens > 0) return page_tokens;
  const int64_t most =
      std::min(2 * kMiB / shape.token_bytes(), keep_tokens.value_or(kMaxTokens) / 2);
  return static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(most, 16, 1024)));
}

int64_t ContextPart::FirstKeyUsed(const AttendOptions& options) const {
  const int64_t keys = length + appended, first_appended = appended > 0 ? length : keys;
  if (queries <= 0) return first_appended;
  if (options.window_left < 0) return 0;
  int64_t diagonal = options.diagonal == Diagonal::kTopLeft ? 0 : keys - queries;
  if (options.diagonal == Diagonal::kGiven) diagonal = options.diagonal_offset;
  return diagonal <= options.window_left ? 0
                                         : std::min(diagonal - options.window_left, first_appended);
}

absl::Status CheckTreeMask(const TensorInfo& tensor, int64_t queries, int64_t appended) {
  if (appended > kMaxTreeWidth) {
    return Invalid("a step with a tree_mask appends ", appended,
                   " tokens to one context; the limit is ", kMaxTreeWidth);
  }
  if (tensor.dtype == DType::kBool && tensor.shape == std::vector{queries, appended})
    return absl::OkStatus();
  return Invalid(Describe(tensor), "; expected bool[", queries, ",", appended,
                 "]: the queries, by the most tokens that are appended to one context");
}

absl::StatusOr<CheckedRequest> CheckStep(std::span<const TensorInfo> tensors,
                                         const StepOptions& options) {
  if (options.attend.format.heads_first)
    return Invalid("layout is bhsd; a step takes [tokens,heads,dim], which is bshd");
  if (options.attend.dropout != 0) return Invalid("a step takes no dropout");
  ASSIGN_OR_RETURN(Boundaries sums, AddUp(options.parts));
  ASSIGN_OR_RETURN(AttendInputs in, Sort(tensors, options.shape, sums));

  std::vector<TensorInfo> whole = {{"cu_seqlens_q", DType::kInt64, {std::ssize(sums.queries)}},
                                   {"cu_seqlens_k", DType::kInt64, {std::ssize(sums.keys)}}};
  for (const InputRole role : {kQ, kK, kV, kAlibiSlopes, kSinks, kKeyIndices}) {
    if (in.has(role)) whole.push_back(in.tensors[role]);
    if (role == kK || role == kV) whole.back().shape[0] = sums.keys.back();
  }
  ASSIGN_OR_RETURN(CheckedRequest checked, CheckAttend(whole, options.attend));
  checked.descriptors.erase(checked.descriptors.begin(), checked.descriptors.begin() + 2);
  const auto tree = std::ranges::find(tensors, kTreeMask, &TensorInfo::name);
  const bool has_tree = tree != tensors.end();
  if (has_tree) {
    if (std::ranges::count(tensors, kTreeMask, &TensorInfo::name) > 1)
      return Invalid(Quote(kTreeMask), " is given twice");
    RETURN_IF_ERROR(CheckTreeMask(*tree, sums.queries.back(), sums.most_appended));
    if (tree->bytes() > kMaxDescriptorBytes)
      return Invalid(Describe(*tree), "; the limit is ", FormatBytes(kMaxDescriptorBytes));
    checked.descriptors.push_back(*tree);
    checked.most_bookkeeping_bytes += kCopiesOfTree * tree->bytes();
  }
  checked.build = [build = std::move(checked.build), sums = std::move(sums), in = std::move(in),
                   options,
                   has_tree](std::span<const std::string_view> given) -> absl::StatusOr<Problem> {
    std::vector<std::string_view> descriptors = {AsText(sums.queries), AsText(sums.keys)};
    descriptors.insert(descriptors.end(), given.begin(), given.end());
    ASSIGN_OR_RETURN(Problem problem, build(descriptors));
    PlaceKeys(options, in, problem);
    if (has_tree) {
      problem.tree_mask.assign(given.back().begin(), given.back().end());
      problem.tree_width = sums.most_appended;
      problem.sequence_bytes += kCopiesOfTree * std::ssize(problem.tree_mask);
    }
    return problem;
  };
  return checked;
}

}  // namespace ringfold

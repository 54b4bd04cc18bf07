// A step of some contexts is a packed request whose keys are all those of the contexts. Only the
// appended ones come over the wire.

#include <algorithm>
#include <array>
#include <utility>

#include "engine/base/status.h"
#include "engine/problem/attend_inputs.h"
#include "engine/problem/request.h"

namespace ringfold {
namespace {

struct Boundaries {
  std::vector<int64_t> queries = {0}, keys = {0};
  int64_t appended = 0;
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
    const std::optional<InputRole> role = RoleNamed(tensor.name);
    if (!role || (*role > kV && *role < kAlibiSlopes)) {
      return Invalid("a step takes q, k, v, alibi_slopes and sinks, but not ", Quote(tensor.name));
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
  if (problem.is_latent) problem.inputs[kValueInput].segments.clear();
  problem.kind = Problem::Kind::kStep;
}

std::string_view AsText(const std::vector<int64_t>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(int64_t)};
}

}  // namespace

int64_t ContextPart::FirstKeyUsed(const AttendOptions& options) const {
  const int64_t keys = length + appended, first_appended = appended > 0 ? length : keys;
  if (queries <= 0) return first_appended;
  if (options.window_left < 0) return 0;
  int64_t diagonal = options.diagonal == Diagonal::kTopLeft ? 0 : keys - queries;
  if (options.diagonal == Diagonal::kGiven) diagonal = options.diagonal_offset;
  return diagonal <= options.window_left ? 0
                                         : std::min(diagonal - options.window_left, first_appended);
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
  for (const InputRole role : {kQ, kK, kV, kAlibiSlopes, kSinks}) {
    if (in.has(role)) whole.push_back(in.tensors[role]);
    if (role == kK || role == kV) whole.back().shape[0] = sums.keys.back();
  }
  ASSIGN_OR_RETURN(CheckedRequest checked, CheckAttend(whole, options.attend));
  checked.descriptors.erase(checked.descriptors.begin(), checked.descriptors.begin() + 2);
  checked.build = [build = std::move(checked.build), sums = std::move(sums), in = std::move(in),
                   options](std::span<const std::string_view> given) -> absl::StatusOr<Problem> {
    std::vector<std::string_view> descriptors = {AsText(sums.queries), AsText(sums.keys)};
    descriptors.insert(descriptors.end(), given.begin(), given.end());
    ASSIGN_OR_RETURN(Problem problem, build(descriptors));
    PlaceKeys(options, in, problem);
    return problem;
  };
  return checked;
}

}  // namespace ringfold

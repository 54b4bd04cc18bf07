#include "engine/problem/attend_inputs.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "engine/base/status.h"

namespace ringfold {
namespace {

using Shape = std::vector<int64_t>;

constexpr std::array<std::string_view, kRoleCount> kNames = {"q",
                                                             "k",
                                                             "v",
                                                             "attn_mask",
                                                             "cu_seqlens_q",
                                                             "cu_seqlens_k",
                                                             "position_ids",
                                                             "kv_valid_length",
                                                             "key_mask",
                                                             "block_mask",
                                                             "block_patterns",
                                                             "alibi_slopes",
                                                             "sinks",
                                                             "key_indices"};
constexpr std::pair<std::string_view, InputRole> kOtherNames[] = {
    {"query", kQ}, {"key", kK}, {"value", kV}, {"attention_mask", kKeyMask}};

absl::Status AssignRoles(std::span<const TensorInfo> tensors, AttendInputs& in) {
  for (const TensorInfo& tensor : tensors) {
    const std::optional<InputRole> role = RoleNamed(tensor.name);
    if (!role) {
      return Invalid("unknown tensor ", Quote(tensor.name), "; expected ",
                     absl::StrJoin(kNames, ", "));
    }
    if (in.has(*role)) {
      return Invalid(kNames[*role], " is given twice, as ", Quote(in.tensors[*role].name), " and ",
                     Quote(tensor.name));
    }
    RETURN_IF_ERROR(CheckSize(tensor));
    in.tensors[*role] = tensor;
  }
  for (const InputRole role : {kQ, kK, kV}) {
    if (!in.has(role)) return Invalid("the tensor ", Quote(kNames[role]), " is missing");
  }
  return absl::OkStatus();
}

absl::Status CheckQkv(const AttendInputs& in) {
  const auto differ = [&](InputRole a, InputRole b, const auto&... expected) {
    return Invalid(Describe(in.tensors[a]), " and ", Describe(in.tensors[b]), "; expected ",
                   expected...);
  };
  for (const auto& [role, axes] : {std::pair{kK, in.k}, std::pair{kV, in.v}}) {
    if (in.tensors[role].dtype != in.tensors[kQ].dtype) return differ(kQ, role, "the same type");
    if (axes.packed != in.q.packed) return differ(kQ, role, "the same number of dimensions");
    if (axes.batch != in.q.batch) return differ(kQ, role, "the same batch size");
  }
  if (in.k.length != in.v.length) return differ(kK, kV, "the same number of tokens");
  if (in.k.heads != in.v.heads) return differ(kK, kV, "the same number of heads");
  if (in.q.dim != in.k.dim) return differ(kQ, kK, "the same head size");
  if (in.q.heads % in.k.heads != 0) {
    return differ(kQ, kK, "the ", in.q.heads, " query heads to be a multiple of the ", in.k.heads,
                  " KV heads");
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> CountRows(const AttendInputs& in) {
  const TensorInfo &cu_q = in.tensors[kCuSeqlensQ], &cu_k = in.tensors[kCuSeqlensK];
  if (!in.has(kCuSeqlensQ)) {
    if (in.has(kCuSeqlensK)) return Invalid(Quote(cu_k.name), " is given without cu_seqlens_q");
    return in.q.batch;
  }
  RETURN_IF_ERROR(CheckBoundaries(cu_q, in.q));
  if (in.has(kCuSeqlensK)) {
    RETURN_IF_ERROR(CheckBoundaries(cu_k, in.k));
    if (cu_k.shape != cu_q.shape) {
      return Invalid(Describe(cu_q), " and ", Describe(cu_k),
                     "; expected the same number of sequences");
    }
  } else if (in.q.length != in.k.length) {
    return Invalid("cu_seqlens_k is missing, and cannot default to cu_seqlens_q: there are ",
                   in.q.length, " queries and ", in.k.length, " keys");
  }
  return cu_q.shape[0] - 1;
}

// Checks an optional tensor against the types and shapes that it may have.
absl::Status Expect(const AttendInputs& in, InputRole role, bool (*type_fits)(DType),
                    std::string_view types, std::vector<Shape> shapes) {
  const TensorInfo& tensor = in.tensors[role];
  if (!in.has(role)) return absl::OkStatus();
  if (type_fits(tensor.dtype) && std::ranges::count(shapes, tensor.shape) > 0)
    return absl::OkStatus();
  shapes.erase(std::ranges::unique(shapes).begin(), shapes.end());
  const auto format = [](std::string* text, const Shape& shape) {
    absl::StrAppend(text, "[", absl::StrJoin(shape, ","), "]");
  };
  return Invalid(Describe(tensor), "; expected ", types, " type and the shape ",
                 absl::StrJoin(shapes, " or ", format),
                 role == kKeyMask && tensor.rank() == 4 ? ". A dense mask is named attn_mask" : "");
}

absl::Status CheckDescriptors(const AttendInputs& in) {
  const int64_t batch = in.q.batch, heads = in.q.heads;
  std::vector<Shape> ids = {{batch, in.q.length}, {1, in.q.length}};
  std::vector<Shape> key_mask = {{batch, in.k.length}};
  if (in.q.packed) {
    ids.push_back({in.q.length});
    if (in.rows > 1 && in.q.length % in.rows == 0) {  // Perhaps a batch in all but name.
      ids.insert(ids.end(), {{in.rows, in.q.length / in.rows}, {1, in.q.length / in.rows}});
    }
    key_mask.insert(key_mask.begin(), {in.k.length});
  }
  if (in.has(kPositionIds) && in.q.length != in.k.length) {
    return Invalid("position_ids needs as many queries as keys, but there are ", in.q.length,
                   " and ", in.k.length);
  }
  RETURN_IF_ERROR(Expect(in, kPositionIds, IsInteger, "an integer", ids));
  RETURN_IF_ERROR(Expect(in, kKvValidLength, IsInteger, "an integer", {{in.rows}}));
  RETURN_IF_ERROR(
      Expect(in, kKeyMask, [](DType t) { return !IsFloat(t); }, "a bool or integer", key_mask));
  RETURN_IF_ERROR(Expect(in, kAlibiSlopes, IsFloat, "a floating", {{heads}, {in.rows, heads}}));
  return Expect(in, kSinks, IsFloat, "a floating", {{heads}});
}

absl::Status CheckDenseMask(const AttendInputs& in) {
  const TensorInfo& mask = in.tensors[kAttnMask];
  if (!in.has(kAttnMask)) return absl::OkStatus();
  if (IsInteger(mask.dtype)) {
    return Invalid(
        Describe(mask),
        "; expected the type bool (true is visible) or a floating type (added to the score)");
  }
  // Packed sequences of one length are a batch. Whether they have one length is seen later.
  const int64_t rows = std::max<int64_t>(in.rows, 1);
  const Shape full = {in.rows, in.q.heads, in.q.packed ? in.q.length / rows : in.q.length,
                      in.q.packed ? in.k.length / rows : in.k.length};
  const auto broadcasts = [](int64_t extent, int64_t to) { return extent == 1 || extent == to; };
  if (mask.rank() > 4 ||
      !std::equal(mask.shape.rbegin(), mask.shape.rend(), full.rbegin(), broadcasts)) {
    return Invalid(Describe(mask), "; expected a shape that broadcasts to [",
                   absl::StrJoin(full, ","), "] (sequences, heads, queries, keys)");
  }
  return absl::OkStatus();
}

}  // namespace

std::optional<InputRole> RoleNamed(std::string_view name) {
  for (int role = 0; role < kRoleCount; ++role) {
    if (absl::EqualsIgnoreCase(name, kNames[role])) return static_cast<InputRole>(role);
  }
  for (const auto& [other, role] : kOtherNames) {
    if (absl::EqualsIgnoreCase(name, other)) return role;
  }
  return std::nullopt;
}

bool IsDescriptor(std::string_view name) {
  return RoleNamed(name) >= kCuSeqlensQ || name == kTreeMask;
}

absl::StatusOr<AttendInputs> CheckInputs(std::span<const TensorInfo> tensors,
                                         const Format& format) {
  AttendInputs in;
  RETURN_IF_ERROR(AssignRoles(tensors, in));
  ASSIGN_OR_RETURN(in.q, ReadAxes(in.tensors[kQ], format));
  ASSIGN_OR_RETURN(in.k, ReadAxes(in.tensors[kK], format));
  ASSIGN_OR_RETURN(in.v, ReadAxes(in.tensors[kV], format));
  RETURN_IF_ERROR(CheckQkv(in));
  ASSIGN_OR_RETURN(in.rows, CountRows(in));
  RETURN_IF_ERROR(CheckDescriptors(in));
  RETURN_IF_ERROR(CheckDenseMask(in));
  return in;
}

}  // namespace ringfold

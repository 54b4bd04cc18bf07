#include "engine/runtime/cache_request.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"

namespace ringfold {
namespace {

using B = CacheBindings;
using Member = TensorView B::*;
using Shape = std::vector<int64_t>;
constexpr int64_t kAny = -1;

uint64_t AddressOf(const TensorView& tensor) { return reinterpret_cast<uint64_t>(tensor.data); }

// In bytes, counting the axes from the last. It is 0 for an axis that never moves the address.
int64_t StrideOf(const TensorView& tensor, size_t from_last) {
  if (from_last > tensor.shape.size()) return 0;
  const size_t axis = tensor.shape.size() - from_last;
  if (tensor.shape[axis] < 2) return 0;
  int64_t stride = SizeOf(tensor.dtype);
  if (!tensor.strides.empty()) return stride * tensor.strides[axis];
  for (size_t later = axis + 1; later < tensor.shape.size(); ++later) stride *= tensor.shape[later];
  return stride;
}

bool IsDense(const TensorView& tensor, size_t last_axes) {
  if (tensor.strides.empty() || std::ranges::count(tensor.shape, 0) > 0) return true;
  int64_t dense = 1;
  for (size_t axis = tensor.shape.size(); axis > 0 && last_axes > 0; --last_axes) {
    --axis;
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != dense) return false;
    dense *= tensor.shape[axis];
  }
  return true;
}

class Checker {
 public:
  Checker(const CacheOptions& options, const CacheBindings& tensors)
      : options_(options), in_(tensors) {}

  absl::StatusOr<CheckedStep> Check(int rank, int world) && {
    for (const auto& [name, member] : kCacheArguments) RETURN_IF_ERROR(CheckView(member));
    RETURN_IF_ERROR(ReadIntegers(&B::lengths, {kAny}, step_.lengths));
    if (in_.lengths.shape[0] < 1 || in_.lengths.shape[0] > kMaxSequences)
      return Refuse(&B::lengths, "1 to ", kMaxSequences, " sequences");
    step_.sequences = static_cast<int32_t>(in_.lengths.shape[0]);
    if (in_.first_keys.is_given())
      RETURN_IF_ERROR(ReadIntegers(&B::first_keys, {step_.sequences}, step_.first_keys));
    RETURN_IF_ERROR(options_.shape ? ReadOwnPages(*options_.shape) : ReadCallersPages());
    RETURN_IF_ERROR(ReadTable(rank, world));
    RETURN_IF_ERROR(ReadQueries());
    RETURN_IF_ERROR(ReadAppended());
    RETURN_IF_ERROR(ReadRules());
    RETURN_IF_ERROR(ReadResult());
    step_.format = shape_.format();
    step_.dtype = static_cast<uint8_t>(shape_.dtype);
    return CheckedStep{step_, result_};
  }

 private:
  TensorInfo InfoOf(Member member) const {
    return {std::string(std::ranges::find(kCacheArguments, member, &CacheArgument::member)->name),
            (in_.*member).dtype, (in_.*member).shape};
  }

  absl::Status Refuse(Member member, const auto&... expected) const {
    if (!(in_.*member).is_given())
      return Invalid("the tensor ", Quote(InfoOf(member).name), " is missing");
    return Invalid(Describe(InfoOf(member)), "; expected ", expected...);
  }

  absl::Status CheckView(Member member) const {
    const TensorView& tensor = in_.*member;
    if (!tensor.is_given()) return absl::OkStatus();
    RETURN_IF_ERROR(CheckSize(InfoOf(member)));
    if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size())
      return Refuse(member, "a stride for each axis");
    if (std::ranges::count(tensor.shape, 0) > 0) return absl::OkStatus();
    for (size_t i = 0; i < tensor.strides.size(); ++i) {
      if (tensor.shape[i] > 1 && (tensor.strides[i] < 0 || tensor.strides[i] >> 50 != 0))
        return Refuse(member, "no negative stride, and none beyond reason");
    }
    if (tensor.data == nullptr || AddressOf(tensor) % SizeOf(tensor.dtype) != 0)
      return Refuse(member, "an address that suits its type");
    return absl::OkStatus();
  }

  // Its last `dense_axes` must be dense.
  absl::Status Expect(Member member, DType dtype, const Shape& shape, size_t dense_axes) const {
    const TensorView& tensor = in_.*member;
    const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
    if (tensor.dtype != dtype || !std::ranges::equal(tensor.shape, shape, fits)) {
      const auto format = [](std::string* text, int64_t size) {
        absl::StrAppend(text, size == kAny ? "any" : absl::StrCat(size));
      };
      return Refuse(member, NameOf(dtype), "[", absl::StrJoin(shape, ",", format), "]");
    }
    if (IsDense(tensor, dense_axes)) return absl::OkStatus();
    return Refuse(member, dense_axes == 1 ? "a stride of 1 on the last axis" : "it to be dense");
  }

  absl::Status ReadIntegers(Member member, const Shape& shape, Integers& integers) const {
    const TensorView& tensor = in_.*member;
    const bool is_wide = tensor.dtype == DType::kInt64;
    RETURN_IF_ERROR(Expect(member, is_wide ? DType::kInt64 : DType::kInt32, shape, 0));
    integers = {AddressOf(tensor), StrideOf(tensor, shape.size()), StrideOf(tensor, 1), is_wide};
    return absl::OkStatus();
  }

  // `per_row` axes follow that of the heads.
  static Vectors VectorsOf(const TensorView& tensor, size_t per_row, const TokenSplit& split = {}) {
    const int64_t token = StrideOf(tensor, per_row + 2);
    const bool is_packed = tensor.shape.size() == per_row + 2;
    return {AddressOf(tensor), is_packed ? split.most * token : StrideOf(tensor, per_row + 3),
            token, StrideOf(tensor, per_row + 1)};
  }

  absl::Status ReadOwnPages(const ContextShape& shape) {
    if (in_.k_cache.is_given() || in_.v_cache.is_given() || in_.block_table.dtype != DType::kInt64)
      return Invalid(
          "pages that lie anywhere need a block_table of int64, and no k_cache or v_cache");
    shape_ = shape;
    RETURN_IF_ERROR(CheckShape(shape_));
    const KvFormat format = shape.format();
    step_.k_cache = step_.v_cache = {0, 1, format.token_bytes(), format.head_bytes()};
    step_.v_cache.data = format.value_column();
    step_.paging.first_page = 1;
    step_.paging.end_page = std::numeric_limits<int64_t>::max();
    page_tokens_ = options_.page_tokens;
    return absl::OkStatus();
  }

  absl::Status ReadCallersPages() {
    const TensorView &k = in_.k_cache, &v = in_.v_cache;
    RETURN_IF_ERROR(Expect(&B::k_cache, k.dtype, {kAny, kAny, kAny, kAny}, 1));
    RETURN_IF_ERROR(Expect(&B::v_cache, k.dtype, {k.shape[0], k.shape[1], k.shape[2], kAny}, 1));
    const Vectors keys = step_.k_cache = VectorsOf(k, 1), values = step_.v_cache = VectorsOf(v, 1);
    const bool is_latent = !in_.v.is_given() && v.shape[3] <= k.shape[3] &&
                           keys.data == values.data && keys.outer == values.outer &&
                           keys.token == values.token && keys.head == values.head;
    shape_ = {k.dtype, k.shape[2], k.shape[3], v.shape[3], is_latent};
    step_.paging.end_page = k.shape[0];
    page_tokens_ = k.shape[1];
    return CheckShape(shape_);
  }

  absl::Status ReadTable(int rank, int world) {
    Paging& paging = step_.paging;
    paging.columns = 1;
    if (in_.block_table.is_given()) {
      RETURN_IF_ERROR(ReadIntegers(&B::block_table, {step_.sequences, kAny}, paging.table));
      paging.columns = in_.block_table.shape[1];
    } else if (paging.end_page < step_.sequences) {
      return Refuse(&B::k_cache, "a block_table, or room for ", step_.sequences, " sequences");
    }
    if (page_tokens_ < 1 ||
        page_tokens_ > CacheStep::kLongest / world / std::max<int64_t>(paging.columns, 1)) {
      return Invalid("a sequence has room for ", paging.columns, " pages of ", page_tokens_,
                     " tokens on each rank; expected 1 to ", CacheStep::kLongest, " tokens in all");
    }
    paging.page_tokens = static_cast<int32_t>(page_tokens_);
    paging.rank = rank;
    paging.world = world;
    return absl::OkStatus();
  }

  absl::Status ReadSplit(Member member, int64_t heads, Member boundaries, int64_t most,
                         TokenSplit& split) const {
    const Shape& shape = (in_.*member).shape;
    const bool has_boundaries = (in_.*boundaries).is_given();
    Shape expected = {kAny, heads, shape_.head_dim};
    if (shape.size() != 3 && !has_boundaries) expected.insert(expected.begin(), step_.sequences);
    RETURN_IF_ERROR(Expect(member, shape_.dtype, expected, 1));
    split.total = shape.size() == 3 ? shape[0] : shape[0] * shape[1];
    if (split.total > kMaxTokens) return Refuse(member, "at most ", kMaxTokens, " tokens");
    if (has_boundaries) {
      split.most = std::clamp<int64_t>(most, 0, split.total);
      return ReadIntegers(boundaries, {step_.sequences + 1}, split.boundaries);
    }
    split.most = split.total / step_.sequences;
    if (split.most * step_.sequences == split.total) return absl::OkStatus();
    return Refuse(member, "boundaries, or equally many tokens for ", step_.sequences, " sequences");
  }

  absl::Status ReadQueries() {
    RETURN_IF_ERROR(ReadSplit(&B::q, kAny, &B::cu_seqlens_q, options_.most_queries, step_.queries));
    const int64_t heads = in_.q.shape.end()[-2];
    if (heads < 1 || heads > kMaxHeads || heads % shape_.kv_heads != 0) {
      return Refuse(&B::q, "the ", heads, " query heads to be a multiple of the ", shape_.kv_heads,
                    " KV heads, up to ", kMaxHeads);
    }
    step_.heads = static_cast<int32_t>(heads);
    step_.q = VectorsOf(in_.q, 1, step_.queries);
    return absl::OkStatus();
  }

  absl::Status ReadAppended() {
    if (!in_.k.is_given() && !in_.v.is_given()) return absl::OkStatus();
    RETURN_IF_ERROR(ReadSplit(&B::k, shape_.kv_heads, &B::cu_seqlens_new, options_.most_appended,
                              step_.appended));
    step_.k = VectorsOf(in_.k, 1, step_.appended);
    if (shape_.is_latent) {
      if (!in_.v.is_given()) return absl::OkStatus();
      return Invalid("'v' is given, but a latent context's values are in its keys");
    }
    Shape shape = in_.k.shape;
    shape.back() = shape_.value_dim;
    RETURN_IF_ERROR(Expect(&B::v, shape_.dtype, shape, 1));
    step_.v = VectorsOf(in_.v, 1, step_.appended);
    return absl::OkStatus();
  }

  absl::Status ReadRules() {
    const AttendOptions& attend = options_.attend;
    RETURN_IF_ERROR(attend.Check());
    if (attend.dropout != 0) return Invalid("a step takes no dropout");
    step_.scale = attend.KernelScale(shape_.head_dim);
    step_.softcap = attend.KernelSoftcap();
    step_.left = attend.KernelWindow().left;
    step_.right = attend.KernelWindow().right;
    step_.is_from_end =
        attend.diagonal == Diagonal::kBottomRight || attend.diagonal == Diagonal::kValidEnd;
    step_.diagonal = attend.diagonal == Diagonal::kGiven ? attend.diagonal_offset : 0;
    if (const TensorView& slopes = in_.alibi_slopes; slopes.is_given()) {
      Shape shape = {step_.heads};
      if (slopes.shape.size() == 2) shape.insert(shape.begin(), step_.sequences);
      RETURN_IF_ERROR(Expect(&B::alibi_slopes, DType::kFloat32, shape, 1));
      step_.slopes = AddressOf(slopes);
      step_.slope_stride = StrideOf(slopes, 2);
    }
    if (attend.block_size) return Invalid("block_size is given without block_mask");
    if (in_.key_indices.is_given()) {
      RETURN_IF_ERROR(Expect(&B::key_indices, DType::kInt32, {step_.queries.total, kAny}, 2));
      if (in_.key_indices.shape[1] < 1 || in_.key_indices.shape[1] > kMaxTokens)
        return Refuse(&B::key_indices, "1 to ", kMaxTokens, " for each query");
      step_.key_indices = AddressOf(in_.key_indices);
      step_.index_width = static_cast<int32_t>(in_.key_indices.shape[1]);
    }
    if (!in_.tree_mask.is_given()) return absl::OkStatus();
    RETURN_IF_ERROR(CheckTreeMask(InfoOf(&B::tree_mask), step_.queries.total, step_.appended.most));
    step_.tree_mask = AddressOf(in_.tree_mask);
    step_.tree_width = static_cast<int32_t>(step_.appended.most);
    return Expect(&B::tree_mask, DType::kBool, {kAny, kAny}, 2);
  }

  absl::Status ReadResult() {
    if (in_.sinks.is_given()) RETURN_IF_ERROR(Expect(&B::sinks, DType::kFloat32, {step_.heads}, 1));
    Shape shape = in_.q.shape;
    shape.back() = shape_.value_dim;
    if (!IsComputable(in_.out.dtype))
      return Invalid("out_dtype is ", NameOf(in_.out.dtype),
                     "; expected float32, float16 or bfloat16");
    RETURN_IF_ERROR(Expect(&B::out, in_.out.dtype, shape, shape.size()));
    shape.pop_back();
    RETURN_IF_ERROR(Expect(&B::lse, DType::kFloat32, shape, 0));
    result_ = {AddressOf(in_.out), static_cast<uint8_t>(in_.out.dtype),
               VectorsOf(in_.lse, 0, step_.queries), options_.attend.format.lse_base2,
               AddressOf(in_.sinks)};
    return absl::OkStatus();
  }

  const CacheOptions& options_;
  const CacheBindings& in_;
  ContextShape shape_;
  int64_t page_tokens_ = 0;
  CacheStep step_;
  StepResult result_;
};

absl::Status CheckBoundaries(std::string_view name, const TokenSplit& split, int64_t sequence) {
  if (split.boundaries.data == 0) return absl::OkStatus();
  const int64_t first = split.boundaries.At<HostReader>(sequence),
                end = split.boundaries.At<HostReader>(sequence + 1);
  if (0 <= first && first <= end && end <= split.total && end - first <= split.most)
    return absl::OkStatus();
  return Invalid(name, " gives sequence ", sequence, " the tokens from ", first, " to ", end,
                 "; expected up to ", split.most, " of the ", split.total);
}

absl::Status CheckPages(const Paging& paging, int64_t sequence, int32_t first_slot,
                        int32_t end_slot) {
  for (int32_t slot = first_slot; slot < end_slot;
       slot += paging.page_tokens - slot % paging.page_tokens) {
    if (const int64_t page = paging.PageOf<HostReader>(sequence, slot); !paging.IsPage(page)) {
      return Invalid("block_table holds ", page, " at [", sequence, ",", slot / paging.page_tokens,
                     "]; expected one of the cache's ", paging.end_page, " pages");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckIndices(const CacheStep& step, const CachedSequence& s, int64_t sequence) {
  const int64_t keys = s.length + s.appended.count;
  for (int64_t query = 0; step.key_indices != 0 && query < s.queries.count; ++query) {
    const uint64_t row = step.key_indices + 4 * (s.queries.first + query) * step.index_width;
    for (int64_t i = 0, last = -1; i < step.index_width; ++i) {
      const int64_t key = HostReader::Read<int32_t>(row + 4 * i);
      if (key >= keys || (key <= last && (key != -1 || last != -1))) {
        return Invalid("'key_indices' holds ", key, " for query ", query, " of sequence ", sequence,
                       "; expected some of its ", keys, " keys in rising order, after any -1");
      }
      last = key;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CheckedStep> CheckCacheStep(const CacheOptions& options,
                                           const CacheBindings& tensors, int rank, int world) {
  return Checker(options, tensors).Check(rank, world);
}

absl::Status CheckContents(const CacheStep& step) {
  const Paging& paging = step.paging;
  for (int64_t i = 0; i < step.sequences; ++i) {
    RETURN_IF_ERROR(CheckBoundaries("cu_seqlens_q", step.queries, i));
    RETURN_IF_ERROR(CheckBoundaries("cu_seqlens_new", step.appended, i));
    const CachedSequence s = step.Read<HostReader>(i);
    if (!s.fits) {
      return Invalid("sequence ", i, " has the length ", step.lengths.At<HostReader>(i), " and ",
                     s.appended.count,
                     " tokens to append; expected the cache to have room, but it has ",
                     paging.columns, " pages of ", paging.page_tokens, " for each sequence");
    }
    RETURN_IF_ERROR(CheckIndices(step, s, i));
    RETURN_IF_ERROR(CheckPages(paging, i, s.first_slot, s.end_slot));
    RETURN_IF_ERROR(
        CheckPages(paging, i, paging.SlotsBefore(s.length),
                   paging.SlotsBefore(s.length + static_cast<int32_t>(s.appended.count))));
    for (int64_t head = 0; step.slopes != 0 && head < step.heads; ++head) {
      const auto slope = HostReader::Read<float>(step.slopes + i * step.slope_stride + 4 * head);
      if (!std::isfinite(slope))
        return Invalid("'alibi_slopes' holds ", slope, "; expected a finite float32");
    }
  }
  return absl::OkStatus();
}

}  // namespace ringfold

// Reduces an Attend request's options and descriptors to sequences in global positions.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/problem/attend_inputs.h"
#include "engine/problem/request.h"
#include "engine/problem/sparse_request.h"
#include "engine/problem/visibility.h"

namespace ringfold {
namespace {

constexpr int64_t kMaxDiagonal = int64_t{1} << 48;

bool IsFiniteFloat(double value) { return std::abs(value) <= std::numeric_limits<float>::max(); }

int64_t BlockMaskBytes(const AttendInputs& in) {
  const TensorInfo& mask = in.tensors[kBlockMask];
  if (mask.rank() < 2 || mask.elements() == 0) return 4 * mask.bytes();
  // Each line is whole words of bits, again in the outline, and has an int32 for each bit.
  const int64_t columns = mask.shape.back(),
                words = mask.elements() / columns * CeilDiv(columns, 64);
  // The planner weighs each block of queries of each row, even if the rows share their mask.
  const int64_t blocks = std::min(in.rows * mask.shape[mask.rank() - 2], in.q.tokens());
  return words * (in.has(kBlockPatterns) ? 16 + 4 * 64 : 16) + 64 * blocks;
}

// A descriptor is held as it came and in one piece. A row and a sequence are in several lists.
int64_t SequenceBytes(const AttendInputs& in, int64_t sequences) {
  int64_t bytes = 64 * in.rows + 128 * sequences;
  for (int role = kCuSeqlensQ; role < kRoleCount; ++role)
    bytes += in.has(static_cast<InputRole>(role)) ? 3 * in.tensors[role].bytes() : 0;
  // They are held as int32, whatever they came as.
  if (in.has(kKeyIndices)) bytes += 4 * std::max(in.tensors[kKeyIndices].elements(), in.q.tokens());
  return in.has(kBlockMask) ? bytes + BlockMaskBytes(in) : bytes;
}

absl::Status CheckRoom(const AttendInputs& in, int64_t sequences, const AttendOptions& options) {
  const int64_t bytes = SequenceBytes(in, sequences);
  if (bytes <= options.memory_limit.value_or(bytes)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the request is too large: each worker needs ", FormatBytes(bytes),
      " just to keep track of its sequences and small tensors, and the memory limit is ",
      FormatBytes(options.memory_limit.value_or(0))));
}

class ProblemBuilder {
 public:
  ProblemBuilder(const AttendInputs& in, const AttendOptions& options,
                 std::span<const std::string_view> descriptors)
      : in_(in), options_(options) {
    for (int role = kCuSeqlensQ, next = 0; role < kRoleCount; ++role) {
      if (in.has(static_cast<InputRole>(role))) data_[role] = descriptors[next++];
    }
  }

  absl::StatusOr<Problem> Build() && {
    problem_.dtype = in_.tensors[kQ].dtype;
    problem_.out_dtype = options_.format.out_dtype.value_or(problem_.dtype);
    problem_.heads = in_.q.heads;
    problem_.kv_heads = in_.k.heads;
    problem_.head_dim = in_.q.dim;
    problem_.value_dim = in_.v.dim;
    problem_.window = options_.KernelWindow();
    problem_.scale = options_.KernelScale(in_.q.dim);
    problem_.softcap = options_.KernelSoftcap();
    problem_.dropout = {options_.seed, static_cast<uint32_t>(std::ldexp(options_.dropout, 32)),
                        static_cast<float>(1 / (1 - options_.dropout))};
    ASSIGN_OR_RETURN(problem_.alibi_slopes, ReadFloats(kAlibiSlopes));
    ASSIGN_OR_RETURN(problem_.sinks, ReadFloats(kSinks));

    ASSIGN_OR_RETURN(query_rows_, ReadRows(kCuSeqlensQ, in_.q));
    ASSIGN_OR_RETURN(key_rows_, ReadRows(in_.has(kCuSeqlensK) ? kCuSeqlensK : kCuSeqlensQ, in_.k));
    RETURN_IF_ERROR(CheckKeyMask());
    RETURN_IF_ERROR(AddRows());  // This only counts them.
    RETURN_IF_ERROR(CheckRoom(in_, sequences_, options_));
    problem_.sequence_bytes = SequenceBytes(in_, sequences_);
    problem_.sequences.reserve(std::exchange(sequences_, 0));
    is_counting_ = false;
    RETURN_IF_ERROR(AddRows());
    if (has_holes_) PackKeyMask();
    ASSIGN_OR_RETURN(problem_.sparsity, ReadSparsity(in_, options_, data_, query_rows_, key_rows_));

    for (const auto& [role, axes] : {std::pair{kQ, in_.q}, {kK, in_.k}, {kV, in_.v}}) {
      problem_.inputs.push_back(
          VectorsOnWire(in_.tensors[role], axes, options_.format, BatchRows(axes)));
    }
    if (in_.has(kAttnMask)) RETURN_IF_ERROR(AddDenseMask());
    Axes out = in_.q;
    out.dim = in_.v.dim;
    RETURN_IF_ERROR(AddOutputs(out, query_rows_, options_.format, problem_));
    return std::move(problem_);
  }

 private:
  int64_t Integer(InputRole role, int64_t index) const {
    return LoadInteger(in_.tensors[role].dtype, BytesOf(data_[role]), index);
  }

  absl::StatusOr<std::vector<float>> ReadFloats(InputRole role) const {
    const TensorInfo& tensor = in_.tensors[role];
    std::vector<float> values(in_.has(role) ? tensor.elements() : 0);
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      const double value = LoadNumber(tensor.dtype, BytesOf(data_[role]), i);
      if (!IsFiniteFloat(value) && !(role == kSinks && value == kMinusInfinity)) {
        return Invalid(Quote(tensor.name), " holds ", value, " at index ", i,
                       "; expected a finite float32",
                       role == kSinks ? ", or -inf for no sink" : "");
      }
      values[i] = static_cast<float>(value);
    }
    return values;
  }

  absl::StatusOr<std::vector<Range>> ReadRows(InputRole boundaries, const Axes& axes) const {
    if (!in_.has(boundaries)) return BatchRows(axes);
    return ReadBoundaries(in_.tensors[boundaries], data_[boundaries], axes.tokens());
  }

  absl::Status AddRows() {
    for (int64_t row = 0; row < in_.rows; ++row) RETURN_IF_ERROR(AddRow(row));
    return absl::OkStatus();
  }

  // Adds one of the request's sequences, or the documents in it.
  absl::Status AddRow(int64_t row) {
    const Range queries = query_rows_[row], keys = key_rows_[row];
    const int64_t valid = in_.has(kKvValidLength) ? Integer(kKvValidLength, row) : keys.size();
    if (valid < 0 || valid > keys.size()) {
      return Invalid("kv_valid_length holds ", valid, " at index ", row,
                     "; expected 0 to that sequence's ", keys.size(), " keys");
    }
    int64_t offset = options_.diagonal_offset;
    if (options_.diagonal == Diagonal::kBottomRight) offset = keys.size() - queries.size();
    if (options_.diagonal == Diagonal::kTopLeft) offset = 0;
    if (options_.diagonal == Diagonal::kValidEnd) offset = valid - queries.size();
    const Sequence whole{
        queries, {keys.begin, keys.begin + valid}, keys.begin - queries.begin + offset, row};
    if (!in_.has(kPositionIds)) {
      AddSequence(whole);
      return absl::OkStatus();
    }

    if (queries != keys) {
      return Invalid("position_ids needs as many queries as keys in each sequence, but sequence ",
                     row, " has ", queries.size(), " and ", keys.size());
    }
    const int64_t id_count = in_.tensors[kPositionIds].elements(),
                  id_length = in_.tensors[kPositionIds].shape.back();
    if (id_length != in_.q.length && id_length != queries.size()) {
      return Invalid(Describe(in_.tensors[kPositionIds]), ", but sequence ", row, " has ",
                     queries.size(), " tokens; expected the shape [", in_.q.length, "]");
    }
    const auto id = [&](int64_t token) {
      return static_cast<uint64_t>(Integer(kPositionIds, token % id_count));
    };
    for (int64_t start = queries.begin, end = start + 1; end <= queries.end; ++end) {
      if (end < queries.end && id(end) == id(end - 1) + 1) continue;
      const Range document{std::exchange(start, end), end};
      AddSequence({document, Intersect(whole.keys, document), whole.shift, row});
      if (sequences_ > kMaxDocuments) {
        return Invalid("position_ids starts more documents than the limit of ", kMaxDocuments);
      }
    }
    return absl::OkStatus();
  }

  // Trims the keys that no query sees, so that they are never moved, and sets apart the queries
  // that see no key, so that they do not unbalance the work.
  void AddSequence(Sequence sequence) {
    const Band band = Band::Of(problem_.window, sequence);
    const Range keys = TrimPadding(band.KeysSeen(sequence.queries, sequence.keys));
    const Range seeing = band.QueriesSeeing(sequence.queries, keys);
    for (const Sequence& part :
         {Sequence{{sequence.queries.begin, seeing.begin}, {keys.begin, keys.begin}},
          Sequence{seeing, keys},
          Sequence{{seeing.end, sequence.queries.end}, {keys.end, keys.end}}}) {
      if (part.queries.empty()) continue;
      ++sequences_;
      if (!is_counting_)
        problem_.sequences.push_back({part.queries, part.keys, sequence.shift, sequence.row});
    }
  }

  // A mask that is meant to be added has 0 for the keys to keep.
  absl::Status CheckKeyMask() const {
    for (int64_t j = 0; in_.has(kKeyMask) && j < in_.k.tokens(); ++j) {
      if (Integer(kKeyMask, j) >= 0) continue;
      return Invalid(Quote(in_.tensors[kKeyMask].name), " holds ", Integer(kKeyMask, j),
                     "; expected 0 for padding and 1 for a key. A mask to add to the scores is a "
                     "floating attn_mask");
    }
    return absl::OkStatus();
  }

  Range TrimPadding(Range keys) {
    if (!in_.has(kKeyMask)) return keys;
    while (!keys.empty() && Integer(kKeyMask, keys.begin) == 0) ++keys.begin;
    while (!keys.empty() && Integer(kKeyMask, keys.end - 1) == 0) --keys.end;
    for (int64_t j = keys.begin; j < keys.end && !has_holes_; ++j)
      has_holes_ = Integer(kKeyMask, j) == 0;
    return keys;
  }

  void PackKeyMask() {
    problem_.key_mask.resize(CeilDiv(in_.k.tokens(), 8));
    for (int64_t j = 0; j < in_.k.tokens(); ++j) {
      if (Integer(kKeyMask, j) != 0) problem_.key_mask[j / 8] |= 1 << (j % 8);
    }
  }

  absl::Status AddDenseMask() {
    const TensorInfo& tensor = in_.tensors[kAttnMask];
    std::array<int64_t, 4> shape = {1, 1, 1, 1};
    std::ranges::copy(tensor.shape, shape.end() - tensor.rank());
    DenseMask mask{tensor.dtype, shape[0], shape[1], shape[2], shape[3]};
    // A mask with one element for each head fits sequences of any lengths.
    const bool is_uniform = mask.rows * mask.queries * mask.keys == 1;
    mask.queries_per_row = mask.keys_per_row = 1;
    for (int64_t row = 0; row < in_.rows && !is_uniform; ++row) {
      mask.queries_per_row = query_rows_[row].size();
      mask.keys_per_row = key_rows_[row].size();
      if (mask.queries_per_row != query_rows_[0].size() ||
          mask.keys_per_row != key_rows_[0].size()) {
        return Invalid("attn_mask needs sequences of one length, but sequences 0 and ", row,
                       " differ");
      }
    }
    problem_.dense_mask = mask;
    problem_.inputs.push_back({.info = tensor,
                               .segments = BatchRows({.batch = mask.rows, .length = mask.queries}),
                               .pitch = mask.queries,
                               .heads = mask.heads,
                               .row_bytes = mask.keys * SizeOf(mask.dtype),
                               .heads_first = true});
    return absl::OkStatus();
  }

  const AttendInputs& in_;
  const AttendOptions& options_;
  std::array<std::string_view, kRoleCount> data_;
  std::vector<Range> query_rows_, key_rows_;
  int64_t sequences_ = 0;
  bool is_counting_ = true;
  bool has_holes_ = false;  // Whether the key mask hides more than the ends of sequences.
  Problem problem_;
};

}  // namespace

absl::Status AttendOptions::Check() const {
  if (scale && !IsFiniteFloat(*scale)) {
    return Invalid("scale is ", *scale, "; expected a finite float32");
  }
  if (!IsFiniteFloat(softcap) || softcap < 0) {
    return Invalid("softcap is ", softcap, "; expected a finite float32 above 0, or 0 for none");
  }
  if (!(dropout >= 0 && dropout < 1))
    return Invalid("dropout is ", dropout, "; expected a probability from 0 to below 1");
  if (window_left < -1 || window_right < -1) {
    return Invalid("window is ", window_left, ",", window_right,
                   "; expected each side to be 0 or more, or -1 for unbounded");
  }
  if (diagonal_offset < -kMaxDiagonal || diagonal_offset > kMaxDiagonal) {
    return Invalid("diagonal is ", diagonal_offset, "; expected at most ", kMaxDiagonal,
                   " either way");
  }
  return absl::OkStatus();
}

Window AttendOptions::KernelWindow() const {
  const auto side = [](int64_t given) {
    return given < 0 ? Window::kUnbounded : std::min(given, Window::kUnbounded);
  };
  return {side(window_left), causal ? 0 : side(window_right)};
}

float AttendOptions::KernelScale(int64_t head_dim) const {
  return static_cast<float>(scale.value_or(1 / std::sqrt(head_dim)));
}

float AttendOptions::KernelSoftcap() const {
  return softcap > 0 ? std::max(static_cast<float>(softcap), std::numeric_limits<float>::min()) : 0;
}

absl::StatusOr<CheckedRequest> CheckAttend(std::span<const TensorInfo> tensors,
                                           const AttendOptions& options) {
  RETURN_IF_ERROR(options.Check());
  ASSIGN_OR_RETURN(AttendInputs in, CheckInputs(tensors, options.format));
  RETURN_IF_ERROR(CheckFormat(options.format, in.q.packed));
  RETURN_IF_ERROR(CheckSparseInputs(in, options));

  CheckedRequest checked;
  int64_t bytes = 0;
  for (int role = kCuSeqlensQ; role < kRoleCount; ++role) {
    if (!in.has(static_cast<InputRole>(role))) continue;
    checked.descriptors.push_back(in.tensors[role]);
    bytes += in.tensors[role].bytes();
    if (bytes > kMaxDescriptorBytes) {
      return Invalid(Describe(in.tensors[role]),
                     ", which is too large: tensors other than q, k, v and attn_mask may total ",
                     FormatBytes(kMaxDescriptorBytes));
    }
  }
  RETURN_IF_ERROR(CheckRoom(in, /*sequences=*/0, options));
  // A sequence is in up to three parts, and each part has a query.
  checked.most_bookkeeping_bytes = SequenceBytes(
      in, in.has(kPositionIds) ? in.q.tokens() : std::min(3 * in.rows, in.q.tokens()));
  checked.build = [in = std::move(in), options](std::span<const std::string_view> descriptors) {
    return ProblemBuilder(in, options, descriptors).Build();
  };
  return checked;
}

}  // namespace ringfold

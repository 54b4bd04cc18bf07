#include "app/requests.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "client/safetensors.h"
#include "proto/convert.h"

namespace ringfold::cli {
namespace {

DType ToDType(const std::string& name) { return DTypeNamed(name).value_or(DType::kFloat32); }

// Repeats a block of normal numbers, whose length is a prime so that it lines up with no axis.
TensorSource RandomTensor(const TensorInfo& info, int seed) {
  constexpr int64_t kCount = 65537;
  const auto block = std::make_shared<std::vector<std::byte>>(kCount * SizeOf(info.dtype));
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  for (int64_t i = 0; i < kCount; ++i) StoreNumber(info.dtype, block->data(), i, normal(random));
  return {info, info.bytes(), [block](int64_t offset, std::span<std::byte> to) {
            for (offset %= std::ssize(*block); !to.empty(); offset = 0) {
              const int64_t count = std::min(std::ssize(to), std::ssize(*block) - offset);
              std::copy_n(block->begin() + offset, count, to.begin());
              to = to.subspan(count);
            }
            return absl::OkStatus();
          }};
}

TensorSource Boundaries(const std::vector<int64_t>& lengths) {
  std::vector<int64_t> ends(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), ends.begin() + 1);
  const TensorInfo info{"cu_seqlens_q", DType::kInt64, {std::ssize(ends)}};
  return {info, info.bytes(), [ends](int64_t offset, std::span<std::byte> to) {
            std::ranges::copy(std::as_bytes(std::span(ends)).subspan(offset, to.size()),
                              to.begin());
            return absl::OkStatus();
          }};
}

}  // namespace

v1::Format ToFormat(const FormatFlags& flags) {
  v1::Format format;
  if (flags.layout == "bhsd") format.set_layout(v1::LAYOUT_BHSD);
  if (flags.lse_layout == "bsh") format.set_lse_layout(v1::LSE_LAYOUT_BSH);
  if (flags.lse_layout == "padded") format.set_lse_layout(v1::LSE_LAYOUT_PADDED);
  if (flags.lse_base == "2") format.set_lse_base(v1::LSE_BASE_TWO);
  if (!flags.out_dtype.empty())
    format.set_out_dtype(static_cast<v1::DataType>(ToDType(flags.out_dtype)));
  return format;
}

absl::StatusOr<v1::AttendOptions> ToOptions(const AttentionFlags& flags,
                                            std::string_view strategy) {
  v1::AttendOptions options;
  options.set_causal(flags.causal);
  if (flags.scale) options.set_scale(*flags.scale);
  options.set_softcap(flags.softcap);
  options.set_dropout(flags.dropout);
  if (flags.seed) options.set_seed(*flags.seed);
  if (flags.block_size.size() > 2)
    return Invalid("--block-size has ", flags.block_size.size(), " numbers; expected one or two");
  if (!flags.block_size.empty()) {
    options.mutable_block_size()->set_queries(flags.block_size.front());
    options.mutable_block_size()->set_keys(flags.block_size.back());
  }
  *options.mutable_format() = ToFormat(flags.format);
  options.set_strategy(static_cast<v1::Strategy>(std::ranges::find(Strategy::kNames, strategy) -
                                                 Strategy::kNames.begin()));
  options.set_ulysses_degree(flags.ulysses_degree);

  const std::vector<std::string_view> sides = absl::StrSplit(flags.window, ',');
  int64_t left = 0, right = 0;
  if (sides.size() != 2 || !absl::SimpleAtoi(sides[0], &left) ||
      !absl::SimpleAtoi(sides[1], &right)) {
    return Invalid("--window is ", Quote(flags.window),
                   "; expected two integers L,R, such as 4095,0");
  }
  options.mutable_window()->set_left(left);
  options.mutable_window()->set_right(right);

  if (int64_t offset = 0; absl::SimpleAtoi(flags.diagonal, &offset)) {
    options.set_diagonal_offset(offset);
  } else if (flags.diagonal == "top-left") {
    options.set_alignment(v1::ALIGNMENT_TOP_LEFT);
  } else if (flags.diagonal == "valid-end") {
    options.set_alignment(v1::ALIGNMENT_VALID_END);
  } else if (flags.diagonal != "bottom-right") {
    return Invalid("--diagonal is ", Quote(flags.diagonal),
                   "; expected bottom-right, top-left, valid-end or an integer");
  }
  return options;
}

absl::StatusOr<std::vector<TensorSource>> OpenInputs(const ShapeFlags& shape,
                                                     const FormatFlags& format) {
  std::vector<TensorSource> inputs;
  for (const std::string& path : {shape.input, shape.mask}) {
    if (path.empty()) continue;
    ASSIGN_OR_RETURN(const std::vector<TensorSource> opened, OpenSafetensors(path));
    inputs.insert(inputs.end(), opened.begin(), opened.end());
  }
  if (!shape.input.empty()) return inputs;
  const int64_t keys = shape.kv_tokens.value_or(shape.tokens),
                kv_heads = shape.kv_heads.value_or(shape.heads);
  const DType dtype = ToDType(shape.dtype);
  int seed = 0;
  for (TensorInfo info :
       {TensorInfo{"q", dtype, {shape.batch, shape.tokens, shape.heads, shape.head_dim}},
        TensorInfo{"k", dtype, {shape.batch, keys, kv_heads, shape.head_dim}},
        TensorInfo{
            "v", dtype, {shape.batch, keys, kv_heads, shape.value_dim.value_or(shape.head_dim)}}}) {
    if (!shape.documents.empty()) {
      info.shape = {std::reduce(shape.documents.begin(), shape.documents.end()), info.shape[2],
                    info.shape[3]};
    } else if (format.layout == "bhsd") {
      std::swap(info.shape[1], info.shape[2]);
    }
    RETURN_IF_ERROR(CheckSize(info));
    inputs.push_back(RandomTensor(info, seed++));
  }
  if (!shape.documents.empty()) inputs.push_back(Boundaries(shape.documents));
  return inputs;
}

absl::StatusOr<Request> CheckLocally(const std::vector<TensorSource>& inputs,
                                     const v1::AttendOptions& options, bool backward) {
  rpc::JobSpec spec;
  v1::AttendHeader& header = backward ? *spec.mutable_backward() : *spec.mutable_attend();
  *header.mutable_options() = options;
  for (const TensorSource& input : inputs) WriteTensorInfo(input.info, *header.add_tensors());
  return ReadRequest(spec);
}

absl::StatusOr<std::string> ReadWhole(const TensorSource& tensor) {
  std::string data(tensor.bytes, '\0');
  RETURN_IF_ERROR(tensor.read(0, std::as_writable_bytes(std::span(data))));
  return data;
}

}  // namespace ringfold::cli

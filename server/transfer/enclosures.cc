#include "server/transfer/enclosures.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string_view>

#include "engine/base/status.h"
#include "proto/convert.h"
#include "proto/cords.h"

namespace ringfold {
namespace {

constexpr std::array<std::string_view, 5> kOfQueries = {"q", "out", "lse", "dout", "dq"};
constexpr std::array<std::string_view, 4> kOfKeys = {"k", "v", "dk", "dv"};

bool IsOfKeys(std::string_view name) { return std::ranges::count(kOfKeys, name) > 0; }
bool HasTokens(std::string_view name) {
  return IsOfKeys(name) || std::ranges::count(kOfQueries, name) > 0;
}

std::optional<IndexSet> ReadPairs(const google::protobuf::RepeatedField<int64_t>& pairs) {
  if (pairs.size() % 2 != 0 || !std::ranges::is_sorted(pairs) ||
      (!pairs.empty() && (pairs[0] < 0 || *pairs.rbegin() > Enclosures::kMostBytes)))
    return std::nullopt;
  IndexSet tokens;
  for (int i = 0; i < pairs.size(); i += 2) tokens.Append({pairs[i], pairs[i + 1]});
  return tokens;
}

}  // namespace

std::optional<Enclosures> Enclosures::Open(
    const google::protobuf::RepeatedPtrField<v1::TensorInfo>& tensors, const v1::Format& format,
    std::span<const v1::Enclosure> all) {
  Enclosures opened(format);
  if (format.lse_layout() == v1::LSE_LAYOUT_PADDED || !opened.ReadTokens(all)) return std::nullopt;
  for (const v1::TensorInfo& message : tensors) {
    const absl::StatusOr<TensorInfo> tensor = ReadTensorInfo(message);
    if (!tensor.ok() || message.has_shared() || message.has_device() ||
        message.direct() != HasTokens(message.name()))
      return std::nullopt;
    if (message.direct() ? !opened.AddInput(*tensor, all)
                         : __builtin_add_overflow(opened.chunked_bytes_, tensor->bytes(),
                                                  &opened.chunked_bytes_))
      return std::nullopt;
  }
  const auto has_more = [&](const v1::Enclosure& one) {
    return one.tensors_size() > std::ssize(opened.inputs_);
  };
  if (opened.inputs_.empty() || std::ranges::any_of(all, has_more)) return std::nullopt;
  return opened;
}

bool Enclosures::ReadTokens(std::span<const v1::Enclosure> all) {
  for (const bool is_of_keys : {false, true}) {
    std::vector<Range> runs;
    int64_t& length = lengths_.at(is_of_keys);
    for (const v1::Enclosure& one : all) {
      std::optional<IndexSet> own = ReadPairs(is_of_keys ? one.kv_tokens() : one.tokens());
      if (!own) return false;
      length += own->size();
      if (length > kMostBytes) return false;
      runs.insert(runs.end(), own->runs().begin(), own->runs().end());
      tokens_.at(is_of_keys).push_back(*std::move(own));
    }
    if (IndexSet::Of(std::move(runs)) != IndexSet({0, length})) return false;
  }
  return true;
}

bool Enclosures::AddInput(const TensorInfo& tensor, std::span<const v1::Enclosure> all) {
  const std::optional<Rows> rows = RowsOf(tensor);
  if (!rows || tensor.bytes() > kMostBytes - enclosed_bytes_) return false;
  enclosed_bytes_ += tensor.bytes();
  const auto index = static_cast<int>(inputs_.size());
  const Range whole{0, tensor.bytes()};
  std::vector<Fragment> fragments;
  for (size_t producer = 0; producer < all.size(); ++producer) {
    if (index >= all[producer].tensors_size()) return false;
    const v1::Chunk& own = all[producer].tensors(index);
    const int64_t tokens = tokens_.at(rows->is_of_keys)[producer].size();
    if (own.tensor() != tensor.name || own.offset() != 0 || own.slot_bytes() != 0 ||
        std::ssize(own.data()) != (tokens == 0 ? 0 : tensor.bytes() / rows->length * tokens))
      return false;
    if (!own.data().empty()) fragments.push_back({own.data(), BytesOf(producer, *rows, whole)});
  }
  v1::Chunk& input = inputs_.emplace_back();
  input.set_tensor(tensor.name);
  input.set_data(Assemble(whole, fragments, /*gap=*/0));
  return true;
}

std::optional<Enclosures::Rows> Enclosures::RowsOf(const TensorInfo& tensor) const {
  const int from_last = tensor.name == "lse" ? (format_.lse_layout() == v1::LSE_LAYOUT_BSH ? 2 : 1)
                                             : (format_.layout() == v1::LAYOUT_BHSD ? 2 : 3);
  const int axis = static_cast<int>(tensor.shape.size()) - from_last;
  const bool is_of_keys = IsOfKeys(tensor.name);
  if (!HasTokens(tensor.name) || axis < 0 || tensor.shape[axis] != lengths_.at(is_of_keys))
    return std::nullopt;
  return Rows{axis, is_of_keys, tensor.shape[axis],
              tensor.bytes() == 0
                  ? 0
                  : std::accumulate(tensor.shape.begin() + axis + 1, tensor.shape.end(),
                                    int64_t{SizeOf(tensor.dtype)}, std::multiplies())};
}

std::vector<Range> Enclosures::BytesOf(size_t producer, const Rows& rows, Range window) const {
  const IndexSet& tokens = tokens_.at(rows.is_of_keys)[producer];
  const int64_t row_bytes = rows.length * rows.token_bytes;
  std::vector<Range> ranges;
  if (tokens.empty() || row_bytes == 0) return ranges;
  for (int64_t row = window.begin / row_bytes * row_bytes; row < window.end; row += row_bytes) {
    for (const Range run : tokens.runs()) {
      const Range bytes{run.begin * rows.token_bytes, run.end * rows.token_bytes};
      if (const Range some = Intersect(bytes.Shifted(row), window); !some.empty())
        ranges.push_back(some);
    }
  }
  return ranges;
}

std::optional<v1::Chunk> Enclosures::TakeInput() {
  if (inputs_.empty()) return std::nullopt;
  v1::Chunk input = std::move(inputs_.back());
  inputs_.pop_back();
  return input;
}

absl::Status Enclosures::Expect(const v1::ResultHeader& header) {
  for (const v1::TensorInfo& message : header.tensors()) {
    ASSIGN_OR_RETURN(const TensorInfo tensor, ReadTensorInfo(message));
    const std::optional<Rows> rows = RowsOf(tensor);
    if (!rows && HasTokens(tensor.name))
      return Invalid("the enclosures do not name each token of ", Describe(tensor), " once");
    results_.push_back({tensor, rows, std::vector<int64_t>(tokens_[0].size())});
  }
  return absl::OkStatus();
}

v1::ResultHeader Enclosures::HeaderFor(size_t producer) const {
  v1::ResultHeader header;
  for (const auto& [info, rows, given_bytes] : results_) {
    if (!rows && producer != 0) continue;
    v1::TensorInfo& own = *header.add_tensors();
    WriteTensorInfo(info, own);
    if (rows) own.set_shape(rows->axis, tokens_.at(rows->is_of_keys)[producer].size());
  }
  return header;
}

v1::Chunk Enclosures::PartFor(size_t producer, const v1::Chunk& whole) {
  auto& [info, rows, given_bytes] = *std::ranges::find(
      results_, whole.tensor(), [](const Result& x) -> const auto& { return x.info.name; });
  if (!rows) return producer == 0 ? whole : v1::Chunk();
  const Range window = Range{0, std::ssize(whole.data())}.Shifted(whole.offset());
  v1::Chunk part;
  part.set_tensor(info.name);
  part.set_offset(given_bytes[producer]);
  part.set_data(Extract(whole.data(), window.begin, BytesOf(producer, *rows, window)));
  given_bytes[producer] += std::ssize(part.data());
  return part;
}

}  // namespace ringfold

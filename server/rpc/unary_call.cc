#include "server/rpc/unary_call.h"

#include <string>

#include "engine/problem/request.h"
#include "proto/chunk_order.h"
#include "proto/convert.h"

namespace ringfold {
namespace {

absl::StatusOr<absl::Cord> Encode(const TensorInfo& info, const v1::Tensor& tensor) {
  if (!tensor.data().empty())
    return Invalid(Quote(info.name), " has both data and values; expected one of them");
  if (tensor.values_size() != info.elements()) {
    return Invalid(Describe(info), ", which is ", info.elements(), " elements, but it has ",
                   tensor.values_size(), " values");
  }
  std::string bytes(info.bytes(), '\0');
  for (int i = 0; i < tensor.values_size(); ++i) {
    if (!StoreNumber(info.dtype, reinterpret_cast<std::byte*>(bytes.data()), i, tensor.values(i))) {
      return Invalid(Describe(info), ", which cannot hold the value ", tensor.values(i),
                     " at index ", i);
    }
  }
  return absl::Cord(std::move(bytes));
}

}  // namespace

absl::Status UnaryCall::Load(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors,
                             google::protobuf::RepeatedPtrField<v1::TensorInfo>& infos) {
  for (const v1::Tensor& tensor : tensors) {
    ASSIGN_OR_RETURN(const TensorInfo info, ReadTensorInfo(tensor));
    WriteTensorInfo(info, *infos.Add());
    v1::Chunk& chunk = IsDescriptor(info.name) ? chunks_.emplace_front() : chunks_.emplace_back();
    chunk.set_tensor(info.name);
    ASSIGN_OR_RETURN(const absl::Cord data,
                     tensor.values().empty() ? tensor.data() : Encode(info, tensor));
    if (std::ssize(data) != info.bytes()) {
      return Invalid(Describe(info), ", which is ", info.bytes(), " bytes, but it has ",
                     data.size());
    }
    chunk.set_data(data);
    as_values_ |= !tensor.values().empty();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::Chunk>> UnaryCall::Read(KeepWaiting) {
  if (chunks_.empty()) return std::nullopt;
  v1::Chunk chunk = std::move(chunks_.front());
  chunks_.pop_front();
  return chunk;
}

absl::Status UnaryCall::Expect(const v1::ResultHeader& header) {
  ASSIGN_OR_RETURN(const std::vector<TensorInfo> results, ReadTensorInfos(header.tensors()));
  WriteTensorInfo(results[kOutOutput], out_);
  WriteTensorInfo(results[kLseOutput], lse_);
  int64_t bytes = 0;
  for (const TensorInfo& result : results)
    bytes += as_values_ ? result.elements() * SizeOf(DType::kFloat64) : result.bytes();
  if (bytes <= kMaxMessageBytes) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the results would be ", FormatBytes(bytes), ", and a unary call's limit is ",
                   FormatBytes(kMaxMessageBytes), "; use the streaming call"));
}

absl::Status UnaryCall::Write(v1::Chunk chunk, KeepWaiting) {
  v1::Tensor& tensor = chunk.tensor() == out_.name() ? out_ : lse_;
  absl::Cord data = tensor.data();
  data.Append(chunk.data());
  tensor.set_data(data);
  return absl::OkStatus();
}

void UnaryCall::Finish() {
  if (!as_values_) return;
  for (v1::Tensor* tensor : {&out_, &lse_}) {
    const auto dtype = static_cast<DType>(tensor->dtype());
    const std::string bytes(tensor->data());
    for (int64_t i = 0; i < std::ssize(bytes) / SizeOf(dtype); ++i) {
      tensor->add_values(LoadNumber(dtype, reinterpret_cast<const std::byte*>(bytes.data()), i));
    }
    tensor->clear_data();
  }
}

}  // namespace ringfold

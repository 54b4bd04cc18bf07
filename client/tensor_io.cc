#include "client/tensor_io.h"

#include <algorithm>
#include <utility>

namespace ringfold {

TensorSource View(TensorInfo info, std::span<const std::byte> data) {
  const auto read = [data](int64_t offset, std::span<std::byte> to) {
    std::ranges::copy(data.subspan(offset, to.size()), to.begin());
    return absl::OkStatus();
  };
  return {.info = std::move(info),
          .bytes = std::ssize(data),
          .read = read,
          .is_thread_safe = true,
          .is_in_memory = true};
}

absl::Status MemorySink::Begin(const std::vector<TensorInfo>& infos) {
  tensors.clear();
  for (const TensorInfo& info : infos) tensors.emplace_back(info).data.resize(info.bytes());
  return absl::OkStatus();
}

absl::Status MemorySink::Write(int tensor, int64_t offset, std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, tensors[tensor].data.begin() + offset);
  return absl::OkStatus();
}

}  // namespace ringfold

// Where a call's tensors come from and go to: memory, or anything else that can be read or
// written a piece at a time.

#ifndef RINGFOLD_CLIENT_TENSOR_IO_H_
#define RINGFOLD_CLIENT_TENSOR_IO_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "engine/base/tensor.h"
#include "ringfold/v1/attention.pb.h"

namespace ringfold {

struct TensorSource {
  TensorInfo info;
  int64_t bytes = 0;  // How many there are to read. It must agree with `info`.
  // Fills `to` with the bytes from `offset` on. A retry reads them again.
  // With a direct call, several threads may do so at once.
  std::function<absl::Status(int64_t offset, std::span<std::byte> to)> read;
  std::optional<v1::SharedBytes> shared;  // Where the workers can read them instead.
  bool is_thread_safe = false;            // Path::kAuto is direct only if all the sources are.
  bool is_in_memory = false;              // It is that too, and quick to read in small pieces.
};

// A source in memory, which must outlive it.
TensorSource View(TensorInfo info, std::span<const std::byte> data);

class TensorSink {
 public:
  virtual ~TensorSink() = default;

  // Announces the tensors. A retry begins again.
  virtual absl::Status Begin(const std::vector<TensorInfo>& tensors) = 0;
  // One call at a time. Each tensor's bytes come in order, except from a direct call.
  virtual absl::Status Write(int tensor, int64_t offset, std::span<const std::byte> bytes) = 0;
  // Path::kAuto is direct only if it does.
  virtual bool takes_any_order() const { return false; }
  // Whether it does, and is quick to write in small pieces.
  virtual bool is_in_memory() const { return false; }
};

struct Tensor {
  TensorInfo info;
  std::vector<std::byte> data;
};

struct MemorySink final : TensorSink {
  absl::Status Begin(const std::vector<TensorInfo>& infos) override;
  absl::Status Write(int tensor, int64_t offset, std::span<const std::byte> bytes) override;
  bool takes_any_order() const override { return true; }
  bool is_in_memory() const override { return true; }

  std::vector<Tensor> tensors;
};

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_TENSOR_IO_H_

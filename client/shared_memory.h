#ifndef RINGFOLD_CLIENT_SHARED_MEMORY_H_
#define RINGFOLD_CLIENT_SHARED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "client/tensor_io.h"

namespace ringfold {

// Memory that the workers of a server on this host read and write themselves. The server must run
// as the same user, or as root. It is removed when this is destroyed, or its process ends.
class SharedMemory {
 public:
  // `folder` is the server's, from GetStatus.
  static absl::StatusOr<std::unique_ptr<SharedMemory>> Create(const std::string& folder,
                                                              int64_t bytes);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  std::span<std::byte> data() const;
  // The API's name for the place of data()[offset].
  v1::SharedBytes PlaceOf(int64_t offset) const;
  // A tensor whose bytes are in data(), from `offset` on. Sending it copies nothing.
  TensorSource View(TensorInfo info, int64_t offset) const;

 private:
  SharedMemory() = default;

  int fd_ = -1;
  std::string path_, name_;
  std::span<std::byte> mapped_;
};

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_SHARED_MEMORY_H_

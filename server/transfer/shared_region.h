#ifndef RINGFOLD_SERVER_TRANSFER_SHARED_REGION_H_
#define RINGFOLD_SERVER_TRANSFER_SHARED_REGION_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "ringfold/v1/attention.pb.h"

namespace ringfold {

// Some bytes of a client's shared memory. It is read and written through its descriptor and never
// mapped, so that a client who shrinks it gets an error, and the server no SIGBUS. A malformed
// place is INVALID_ARGUMENT, and every other failure FAILED_PRECONDITION.
class SharedRegion {
 public:
  // Opens `bytes` bytes at `place`, if the caller has shown that the region is its own.
  static absl::StatusOr<std::unique_ptr<SharedRegion>> Open(const std::string& folder,
                                                            const v1::SharedBytes& place,
                                                            int64_t bytes);
  // Removes the regions whose clients asked for that and are gone.
  static void RemoveOrphans(const std::string& folder);

  SharedRegion(const SharedRegion&) = delete;
  SharedRegion& operator=(const SharedRegion&) = delete;
  ~SharedRegion();

  // The offsets are from the place.
  absl::Status Read(int64_t offset, std::span<std::byte> to) const;
  absl::Status Write(int64_t offset, std::span<const std::byte> from) const;
  // A write would grow a region that has shrunk, so call this before writing much.
  absl::Status CheckWhole() const;
  // How much of the whole file has been written.
  int64_t FilledBytes() const;

 private:
  SharedRegion(const v1::SharedBytes& place, int64_t bytes, int fd)
      : name_(place.region()), offset_(place.offset()), bytes_(bytes), fd_(fd) {}

  absl::Status Failure(std::string_view what) const;

  const std::string name_;
  const int64_t offset_, bytes_;
  const int fd_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TRANSFER_SHARED_REGION_H_

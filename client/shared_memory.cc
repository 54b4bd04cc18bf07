#include "client/shared_memory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "engine/base/status.h"

namespace ringfold {
namespace {

constexpr int64_t kKeyBytes = 32, kDataOffset = 64;

}  // namespace

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Create(const std::string& folder,
                                                                   int64_t bytes) {
  if (folder.empty()) return absl::FailedPreconditionError("the server's shared memory is off");
  if (bytes < 0 || bytes > int64_t{1} << 56)
    return Invalid("a region cannot have ", bytes, " bytes");
  const auto failure = [&](int error) {
    return absl::ErrnoToStatus(
        error, absl::StrCat("cannot make a region of ", bytes, " bytes in ", Quote(folder)));
  };
  std::string random(16, '\0');
  if (getentropy(random.data(), random.size()) != 0) return failure(errno);
  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  memory->name_ = "ringfold-" + absl::BytesToHexString(random);
  const std::string path = absl::StrCat(folder, "/", memory->name_);
  const int fd = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (fd < 0) return failure(errno);
  memory->fd_ = fd;
  memory->path_ = path;
  // These have the server remove it if this process is killed.
  if (flock(fd, LOCK_SH) != 0 || fchmod(fd, S_ISVTX | S_IRUSR | S_IWUSR) != 0)
    return failure(errno);

  // Taking the pages now turns a full file system into an error, and not a later SIGBUS.
  const size_t size = kDataOffset + bytes;
  if (const int error = posix_fallocate(fd, 0, size)) return failure(error);
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapped == MAP_FAILED) return failure(errno);
  memory->mapped_ = {static_cast<std::byte*>(mapped), size};
  if (getentropy(mapped, kKeyBytes) != 0) return failure(errno);
  return memory;
}

SharedMemory::~SharedMemory() {
  if (!mapped_.empty()) munmap(mapped_.data(), mapped_.size());
  if (fd_ < 0) return;
  unlink(path_.c_str());
  close(fd_);
}

std::span<std::byte> SharedMemory::data() const { return mapped_.subspan(kDataOffset); }

v1::SharedBytes SharedMemory::PlaceOf(int64_t offset) const {
  v1::SharedBytes place;
  place.set_region(name_);
  place.set_key(mapped_.data(), kKeyBytes);
  place.set_offset(kDataOffset + offset);
  return place;
}

TensorSource SharedMemory::View(TensorInfo info, int64_t offset) const {
  // If it does not fit, its size will be found wrong when it is sent.
  const bool fits =
      CheckSize(info).ok() && offset >= 0 && offset <= std::ssize(data()) - info.bytes();
  const std::span<const std::byte> bytes =
      fits ? data().subspan(offset, info.bytes()) : std::span<std::byte>();
  TensorSource source = ringfold::View(std::move(info), bytes);
  source.shared = PlaceOf(fits ? offset : 0);
  return source;
}

}  // namespace ringfold

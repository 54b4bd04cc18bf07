#include "client/shared_memory.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "engine/base/status.h"

namespace ringfold {
namespace {

constexpr int64_t kKeyBytes = 32, kDataOffset = 64, kNameBytes = 16;
constexpr std::string_view kPrefix = "ringfold-";

absl::Status Failure(int error, int64_t bytes, std::string_view where = "") {
  return absl::ErrnoToStatus(error,
                             absl::StrCat("cannot make a region of ", bytes, " bytes", where));
}

}  // namespace

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Named(int64_t bytes) {
  if (bytes < 0 || bytes > int64_t{1} << 56)
    return Invalid("a region cannot have ", bytes, " bytes");
  // Past that limit, the kernel would end the process.
  if (rlimit most = {};
      getrlimit(RLIMIT_FSIZE, &most) == 0 && std::cmp_less(most.rlim_cur, kDataOffset + bytes))
    return Failure(EFBIG, bytes);
  std::string random(kNameBytes, '\0');
  if (getentropy(random.data(), random.size()) != 0) return Failure(errno, bytes);
  std::unique_ptr<SharedMemory> memory(new SharedMemory);
  memory->name_ = absl::StrCat(kPrefix, absl::BytesToHexString(random));
  return memory;
}

absl::Status SharedMemory::Map(int64_t bytes) {
  const size_t size = kDataOffset + bytes;
  void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
  if (mapped == MAP_FAILED) return Failure(errno, bytes);
  mapped_ = {static_cast<std::byte*>(mapped), size};
  return getentropy(mapped, kKeyBytes) == 0 ? absl::OkStatus() : Failure(errno, bytes);
}

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Lend(
    const v1::GetStatusResponse& status, int64_t bytes) {
  const std::string& socket = status.lending().socket();
  if (!socket.starts_with(kPrefix) || socket.size() != kPrefix.size() + 2 * kNameBytes)
    return absl::FailedPreconditionError("the server takes no loans of shared memory");
  if (status.host_id().empty() || status.host_id() != HostId())
    return absl::FailedPreconditionError("shared memory needs the server's host and its network");
  ASSIGN_OR_RETURN(std::unique_ptr<SharedMemory> memory, Named(bytes));
  memory->file_ = Descriptor(memfd_create("ringfold", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const int fd = memory->file_.get();
  if (fd < 0 || ftruncate(fd, kDataOffset + bytes) != 0 ||
      fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
    return Failure(errno, bytes);
  RETURN_IF_ERROR(memory->Map(bytes));
  memory->loan_ = ConnectLocally(socket, SOCK_SEQPACKET);
  SendLocally(memory->loan_, memory->name_, fd);
  const std::string answer = ReceiveLocally(memory->loan_).text;
  if (answer == "ok") return memory;
  return absl::FailedPreconditionError(absl::StrCat("the server did not take the region",
                                                    answer.empty() ? "" : ": " + Quote(answer)));
}

absl::StatusOr<std::unique_ptr<SharedMemory>> SharedMemory::Create(const std::string& folder,
                                                                   int64_t bytes) {
  if (folder.empty()) return absl::FailedPreconditionError("the server has no folder for regions");
  ASSIGN_OR_RETURN(std::unique_ptr<SharedMemory> memory, Named(bytes));
  const std::string path = absl::StrCat(folder, "/", memory->name_), where = " in " + Quote(folder);
  memory->file_ =
      Descriptor(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  const int fd = memory->file_.get();
  if (fd < 0) return Failure(errno, bytes, where);
  memory->path_ = path;
  // These have the server remove it if this process is killed.
  if (flock(fd, LOCK_SH) != 0 || fchmod(fd, S_ISVTX | S_IRUSR | S_IWUSR) != 0)
    return Failure(errno, bytes, where);
  // Taking the pages now turns a full file system into an error, and not a later SIGBUS.
  if (const int error = posix_fallocate(fd, 0, kDataOffset + bytes))
    return Failure(error, bytes, where);
  RETURN_IF_ERROR(memory->Map(bytes));
  return memory;
}

SharedMemory::~SharedMemory() {
  if (!mapped_.empty()) munmap(mapped_.data(), mapped_.size());
  if (!path_.empty()) unlink(path_.c_str());
}

bool SharedMemory::is_lent() const {
  pollfd hang_up{loan_.get(), POLLIN};
  return loan_ && poll(&hang_up, 1, 0) == 0;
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

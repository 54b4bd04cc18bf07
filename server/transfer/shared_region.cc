#include "server/transfer/shared_region.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "engine/base/status.h"
#include "server/common/secrets.h"

namespace ringfold {
namespace {

constexpr std::string_view kPrefix = "ringfold-";
constexpr int64_t kKeyBytes = 32;

bool IsRegionName(std::string_view name) {
  if (!name.starts_with(kPrefix)) return false;
  name.remove_prefix(kPrefix.size());
  return name.size() >= 16 && name.size() <= 64 && std::ranges::all_of(name, [](char c) {
           return absl::ascii_isdigit(c) || absl::ascii_islower(c);
         });
}

}  // namespace

absl::StatusOr<std::unique_ptr<SharedRegion>> SharedRegion::Open(const std::string& folder,
                                                                 const v1::SharedBytes& place,
                                                                 int64_t bytes) {
  if (folder.empty())
    return absl::FailedPreconditionError(
        "shared memory is off; the server's --shared-memory switches it on");
  if (!IsRegionName(place.region()) || std::ssize(place.key()) != kKeyBytes ||
      place.offset() < kKeyBytes || bytes < 0) {
    return Invalid("the region ", Quote(place.region()), " at offset ", place.offset(),
                   " is not a place in shared memory; expected ", kPrefix,
                   " and 16 to 64 digits and lower-case letters, a key of ", kKeyBytes,
                   " bytes, and an offset past that");
  }
  const std::string path = absl::StrCat(folder, "/", place.region());
  std::unique_ptr<SharedRegion> region(new SharedRegion(
      place, bytes, open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK)));
  // Only its owner, or its group, can have read the key. One message for all, so that a caller
  // learns nothing of other callers' regions.
  struct stat facts = {};
  std::string key(kKeyBytes, '\0');
  if (fstat(region->fd_, &facts) != 0 || !S_ISREG(facts.st_mode) || facts.st_nlink != 1 ||
      (facts.st_mode & S_IRWXO) != 0 || pread(region->fd_, key.data(), kKeyBytes, 0) != kKeyBytes ||
      Digest(key) != Digest(place.key()) || key == std::string(kKeyBytes, key[0])) {
    return region->Failure("is not there, is not the caller's own, or is closed to the server");
  }
  RETURN_IF_ERROR(region->CheckWhole());
  return region;
}

void SharedRegion::RemoveOrphans(const std::string& folder) {
  namespace fs = std::filesystem;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    if (!IsRegionName(entry->path().filename().native())) continue;
    const fs::file_status status = entry->symlink_status(error);
    if (!is_regular_file(status) ||
        (status.permissions() & fs::perms::sticky_bit) == fs::perms::none)
      continue;
    const int fd = open(entry->path().c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0) continue;
    if (flock(fd, LOCK_EX | LOCK_NB) == 0) unlink(entry->path().c_str());
    close(fd);
  }
}

SharedRegion::~SharedRegion() {
  if (fd_ >= 0) close(fd_);
}

absl::Status SharedRegion::Read(int64_t offset, std::span<std::byte> to) const {
  return pread(fd_, to.data(), to.size(), offset_ + offset) == std::ssize(to)
             ? absl::OkStatus()
             : Failure("has shrunk");
}

absl::Status SharedRegion::Write(int64_t offset, std::span<const std::byte> from) const {
  return pwrite(fd_, from.data(), from.size(), offset_ + offset) == std::ssize(from)
             ? absl::OkStatus()
             : Failure("cannot be written: its file system may be full");
}

absl::Status SharedRegion::CheckWhole() const {
  struct stat facts = {};
  if (fstat(fd_, &facts) != 0 || facts.st_nlink == 0) return Failure("has been removed");
  if (facts.st_size - offset_ >= bytes_) return absl::OkStatus();
  return Failure(
      absl::StrCat("has ", facts.st_size, " bytes, too few for ", bytes_, " at offset ", offset_));
}

int64_t SharedRegion::FilledBytes() const {
  struct stat facts = {};
  return fstat(fd_, &facts) == 0 ? facts.st_blocks * S_BLKSIZE : 0;
}

absl::Status SharedRegion::Failure(std::string_view what) const {
  return absl::FailedPreconditionError(absl::StrCat("the shared region ", Quote(name_), " ", what));
}

}  // namespace ringfold

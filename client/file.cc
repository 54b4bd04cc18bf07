#include "client/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "absl/random/random.h"
#include "engine/base/status.h"

namespace ringfold {
namespace {

namespace fs = std::filesystem;

std::string LastError() { return std::generic_category().message(errno); }

// Where `path` leads through any links, whether or not there is a file yet.
fs::path Resolve(fs::path path) {
  constexpr int kMostLinks = 40;
  std::error_code error;
  for (int i = 0; i < kMostLinks && fs::is_symlink(path, error); ++i)
    path = path.parent_path() / fs::read_symlink(path, error);
  const fs::path whole = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : whole;
}

}  // namespace

bool IsSameFile(const std::string& a, const std::string& b) { return Resolve(a) == Resolve(b); }

absl::StatusOr<std::shared_ptr<const InputFile>> InputFile::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  std::shared_ptr<InputFile> file(
      new InputFile(path, open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)));
  struct stat facts{};
  if (file->fd_ < 0 || fstat(file->fd_, &facts) != 0)
    return Invalid("cannot read ", Quote(path), ": ", LastError());
  if (!S_ISREG(facts.st_mode)) {
    return Invalid(Quote(path), " is a ", S_ISDIR(facts.st_mode) ? "folder" : "pipe or device",
                   "; expected a regular file");
  }
  file->size_ = facts.st_size;
  return file;
}

InputFile::~InputFile() {
  if (fd_ >= 0) close(fd_);
}

absl::Status InputFile::Read(int64_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t count = pread(fd_, to.data(), to.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) {
      return absl::DataLossError(absl::StrCat("cannot read ", Quote(path_), ": ",
                                              count == 0 ? "it has shrunk" : LastError()));
    }
    to = to.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::ReadText(int64_t offset, int64_t size) const {
  std::string text(size, '\0');
  RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path) {
  std::unique_ptr<OutputFile> file(new OutputFile);
  struct stat existing{};
  const bool exists = stat(path.c_str(), &existing) == 0;
  if (path.empty() || path.ends_with('/') ||
      (exists && !S_ISREG(existing.st_mode) && !S_ISCHR(existing.st_mode))) {
    return Invalid("cannot write ", Quote(path), ": expected the name of a regular file");
  }
  if (!exists && errno != ENOENT) return Invalid("cannot write ", Quote(path), ": ", LastError());
  const fs::path target = Resolve(path);
  file->path_ = target.string();

  if (exists && S_ISCHR(existing.st_mode)) {  // Such as /dev/null, which must not be replaced.
    file->kind_ = Kind::kDevice;
    file->fd_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    const fs::path folder = target.has_parent_path() ? target.parent_path() : ".";
    file->temporary_ =
        folder / absl::StrCat(".ringfold-", absl::Hex(absl::Uniform<uint64_t>(absl::BitGen())));
    // A nameless file leaves nothing behind even if the process is killed. Not every file system
    // has them.
    file->fd_ = open(folder.c_str(), O_WRONLY | O_CLOEXEC | O_TMPFILE, 0666);
    if (file->fd_ < 0) {
      file->fd_ = open(file->temporary_.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, 0666);
      if (file->fd_ >= 0) file->kind_ = Kind::kTemporary;
    }
    if (file->fd_ >= 0 && exists) fchmod(file->fd_, existing.st_mode & ACCESSPERMS);
    file->replaces_ = exists;
  }
  if (file->fd_ < 0) return Invalid("cannot write ", Quote(path), ": ", LastError());
  return file;
}

OutputFile::~OutputFile() {
  if (fd_ >= 0) close(fd_);
  if (kind_ == Kind::kTemporary) unlink(temporary_.c_str());
}

absl::Status OutputFile::Write(int64_t offset, std::span<const std::byte> bytes) {
  // The page cache then takes large pages, which are quicker to fill, write back and free.
  constexpr int64_t kGatheredBytes = 256 << 10;
  if (offset != gathered_offset_ + std::ssize(gathered_)) RETURN_IF_ERROR(Flush());
  if (gathered_.empty()) {
    if (std::ssize(bytes) >= kGatheredBytes) return WriteNow(offset, bytes);
    gathered_offset_ = offset;
  }
  gathered_.insert(gathered_.end(), bytes.begin(), bytes.end());
  return std::ssize(gathered_) >= kGatheredBytes ? Flush() : absl::OkStatus();
}

absl::Status OutputFile::Flush() {
  RETURN_IF_ERROR(WriteNow(gathered_offset_, gathered_));
  gathered_.clear();
  return absl::OkStatus();
}

absl::Status OutputFile::WriteNow(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fd_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Failure();
    bytes = bytes.subspan(count);
    offset += count;
    unsent_bytes_ += count;
  }
  // File systems write out a file that replaces another, and Commit would wait behind all of that.
  constexpr int64_t kMostUnsentBytes = 4 << 20;
  if (replaces_ && unsent_bytes_ >= kMostUnsentBytes) {
    sync_file_range(fd_, 0, offset, SYNC_FILE_RANGE_WRITE);  // Only a wish.
    unsent_bytes_ = 0;
  }
  return absl::OkStatus();
}

absl::Status OutputFile::Commit() {
  RETURN_IF_ERROR(Flush());
  if (kind_ == Kind::kDevice) return absl::OkStatus();
  if (kind_ == Kind::kNameless) {
    const std::string link = absl::StrCat("/proc/self/fd/", fd_);
    if (linkat(AT_FDCWD, link.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) != 0)
      return Failure();
    kind_ = Kind::kTemporary;
  }
  // Network file systems report a failed write only on close.
  if (close(std::exchange(fd_, -1)) != 0 || rename(temporary_.c_str(), path_.c_str()) != 0)
    return Failure();
  return absl::OkStatus();
}

absl::Status OutputFile::Failure() const {
  return absl::DataLossError(absl::StrCat("cannot write ", Quote(path_), ": ", LastError()));
}

}  // namespace ringfold

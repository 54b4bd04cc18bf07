#include "server/common/vault.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

absl::Status Failure(std::string_view verb, size_t file) {
  const int error = errno;
  return absl::ErrnoToStatus(
      error, absl::StrCat("cannot ", verb, " the contexts' file '", Vault::kFiles[file], "'"));
}

}  // namespace

absl::StatusOr<Vault> Vault::Open(absl::FunctionRef<absl::StatusOr<Descriptor>(int)> open) {
  Vault vault;
  for (int file = 0; file < std::ssize(kFiles); ++file) {
    ASSIGN_OR_RETURN(vault.files_[file], open(file));
  }
  return vault;
}

absl::StatusOr<absl::Cord> Vault::Obey(const rpc::PageAccess& order) const {
  const size_t file = order.vault_file() - rpc::VAULT_FILE_COPIES;
  const int fd = files_.at(file).get();
  if (order.clear() && ftruncate(fd, 0) != 0) return Failure("clear", file);
  int64_t offset = order.offset() + order.begin();
  absl::Cord data = order.data();
  for (std::string_view left = data.Flatten(); !left.empty();) {
    const ssize_t written = TEMP_FAILURE_RETRY(pwrite(fd, left.data(), left.size(), offset));
    if (written < 0) return Failure("write", file);
    left.remove_prefix(written);
    offset += written;
  }
  if (order.read_bytes() == 0) return absl::Cord();
  std::string bytes(order.read_bytes(), '\0');
  const ssize_t size = TEMP_FAILURE_RETRY(pread(fd, bytes.data(), bytes.size(), offset));
  if (size < 0) return Failure("read", file);
  bytes.resize(size);
  return absl::Cord(std::move(bytes));
}

void Vault::Free(const rpc::Unused& unused) const {
  const int fd = files_[0].get();
  const int64_t unit = getpagesize(), size = RoundUp(lseek(fd, 0, SEEK_END), unit);
  for (int i = 0; i + 1 < unused.bounds_size(); i += 2) {
    const int64_t begin = RoundUp(unused.bounds(i), unit),
                  end = std::min(unused.bounds(i + 1), size) / unit * unit;
    if (begin < end) fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, begin, end - begin);
  }
}

// The copies go last, so that no journal is left which names them.
absl::Status Vault::Clear() const {
  for (size_t file = files_.size(); file-- > 0;) {
    if (ftruncate(files_[file].get(), 0) != 0) return Failure("clear", file);
  }
  return absl::OkStatus();
}

}  // namespace ringfold

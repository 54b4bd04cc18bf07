#include "kernels/cpu/host_slab.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "engine/base/util.h"

namespace ringfold::cpu {

HostSlab::~HostSlab() {
  if (start_ != nullptr) munmap(start_, options_.bytes);
  if (file_ != options_.file) close(file_);
}

absl::StatusOr<Slab::Memory> HostSlab::Find(Range page) {
  if (!Range{0, options_.bytes}.Contains(page))
    return absl::InternalError(absl::StrCat("the page ", page, " is outside the slab"));
  if (start_ == nullptr) {
    const absl::MutexLock lock(mutex_);
    if (file_ < 0) file_ = memfd_create("pages", MFD_CLOEXEC);
    void* start = start_ != nullptr
                      ? start_.load()
                      : mmap(nullptr, options_.bytes, PROT_READ, MAP_SHARED, file_, 0);
    if (start == MAP_FAILED) {
      return absl::ResourceExhaustedError(
          absl::StrCat("cannot allocate ", FormatBytes(options_.bytes), " of addresses for pages"));
    }
    start_ = static_cast<std::byte*>(start);
  }
  return Memory(Memory(), start_ + page.begin);
}

absl::Status HostSlab::Write(std::span<const std::byte> from, std::byte* to) {
  while (!from.empty()) {
    const ssize_t written = pwrite(file_, from.data(), from.size(), to - start_);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) return absl::ErrnoToStatus(errno, "cannot write to a page");
    from = from.subspan(written);
    to += written;
  }
  return absl::OkStatus();
}

void HostSlab::Free(Range unused) {
  const int64_t unit = getpagesize(), begin = RoundUp(unused.begin, unit),
                end = unused.end / unit * unit;
  if (file_ >= 0 && begin < end)
    fallocate(file_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, begin, end - begin);
}

}  // namespace ringfold::cpu

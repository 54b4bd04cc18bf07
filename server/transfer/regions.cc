#include "server/transfer/regions.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <list>
#include <utility>

#include "absl/strings/ascii.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "server/common/secrets.h"

namespace ringfold {
namespace {

constexpr std::string_view kPrefix = "ringfold-";
constexpr std::string_view kNameRule = "ringfold- and 16 to 64 digits and lower-case letters";
constexpr int kSweepMilliseconds = 250;
constexpr double kSilentSeconds = 5;  // For which a connection may lend nothing.

bool IsRegionName(std::string_view name) {
  if (!name.starts_with(kPrefix)) return false;
  name.remove_prefix(kPrefix.size());
  return name.size() >= 16 && name.size() <= 64 && std::ranges::all_of(name, [](char c) {
           return absl::ascii_isdigit(c) || absl::ascii_islower(c);
         });
}

}  // namespace

absl::StatusOr<std::unique_ptr<Regions>> Regions::Open(const Options& options) {
  std::unique_ptr<Regions> regions(new Regions);
  regions->folder_ = options.folder;
  regions->stopping_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (options.borrows) {
    regions->socket_name_ = absl::StrCat(kPrefix, RandomHex(16));
    regions->socket_ = ListenLocally(regions->socket_name_, SOCK_SEQPACKET);
  }
  if (!regions->stopping_ || (options.borrows && !regions->socket_))
    return absl::ErrnoToStatus(errno, "cannot listen for shared memory");
  regions->thread_ = std::thread(&Regions::Serve, regions.get());
  return regions;
}

Regions::~Regions() {
  eventfd_write(stopping_.get(), 1);
  if (thread_.joinable()) thread_.join();
}

absl::StatusOr<std::unique_ptr<SharedRegion>> Regions::Find(const v1::SharedBytes& place) const {
  if (folder_.empty() && !socket_)
    return absl::FailedPreconditionError("shared memory is off: see the server's --shared-memory");
  if (!IsRegionName(place.region()) || std::ssize(place.key()) != SharedRegion::kKeyBytes ||
      place.offset() < SharedRegion::kKeyBytes) {
    return Invalid("the region ", Quote(place.region()), " at offset ", place.offset(),
                   " is not a place in shared memory; expected ", kNameRule, ", a key of ",
                   SharedRegion::kKeyBytes, " bytes, and an offset past that");
  }
  rpc::Region region;
  region.set_name(place.region());
  region.set_key(place.key());
  const absl::MutexLock lock(mutex_);
  if (const auto loan = loans_.find(place.region()); loan != loans_.end()) {
    region.set_path(absl::StrCat("/proc/self/fd/", loan->second.get()));
    region.set_is_lent(true);
  } else if (!folder_.empty()) {
    region.set_path(absl::StrCat(folder_, "/", place.region()));
  }
  return SharedRegion::Open(region);
}

void Regions::Describe(v1::GetStatusResponse& status) const {
  status.set_shared_memory(folder_);
  if (socket_) status.mutable_lending()->set_socket(socket_name_);
}

void Regions::Serve() {
  // Any process on the host can connect. Loans must leave most descriptors for calls.
  const auto most_lenders = static_cast<size_t>(std::min(sysconf(_SC_OPEN_MAX) / 8, 4096L));
  std::list<Lender> lenders;
  for (bool has_descriptors = true;;) {
    std::vector<pollfd> events = {{stopping_.get(), POLLIN},
                                  {has_descriptors ? socket_.get() : -1, POLLIN}};
    for (const Lender& lender : lenders) events.push_back({lender.connection.get(), POLLIN});
    poll(events.data(), events.size(), kSweepMilliseconds);
    RemoveOrphans();
    if (events[0].revents != 0) return;

    auto event = events.begin() + 2;
    lenders.remove_if([&](Lender& lender) {
      if (event++->revents != 0) return !Hear(lender);
      return lender.name.empty() && Now() - lender.since > kSilentSeconds;
    });
    has_descriptors = true;
    if (events[1].revents == 0) continue;
    Descriptor connection(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    has_descriptors = static_cast<bool>(connection);
    if (connection && lenders.size() < most_lenders) {
      lenders.push_back({std::move(connection), "", Now()});
    } else {
      SendLocally(connection, absl::StrCat("the server has its limit of ", most_lenders, " loans"));
    }
  }
}

bool Regions::Hear(Lender& lender) {
  LocalMessage message = ReceiveLocally(lender.connection);
  absl::Status status = SharedRegion::CheckLoan(message.descriptor);
  const absl::MutexLock lock(mutex_);
  if (!lender.name.empty()) {  // It has hung up, or has broken the protocol.
    loans_.erase(lender.name);
    return false;
  }
  if (!IsRegionName(message.text) || loans_.contains(message.text))
    status = Invalid("expected a new name for the region: ", kNameRule);
  if (status.ok()) loans_[lender.name = message.text] = std::move(message.descriptor);
  SendLocally(lender.connection, status.ok() ? "ok" : std::string(status.message()));
  return status.ok();
}

void Regions::RemoveOrphans() const {
  namespace fs = std::filesystem;
  std::error_code error;
  for (fs::directory_iterator entry(folder_, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    if (!IsRegionName(entry->path().filename().native())) continue;
    const fs::file_status status = entry->symlink_status(error);
    if (!is_regular_file(status) ||
        (status.permissions() & fs::perms::sticky_bit) == fs::perms::none)
      continue;
    const Descriptor file(
        open(entry->path().c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
    if (flock(file.get(), LOCK_EX | LOCK_NB) == 0) unlink(entry->path().c_str());
  }
}

}  // namespace ringfold

#include "server/group/slab_store.h"

#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine/base/status.h"
#include "server/common/secrets.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

// A request is one of these letters and a key. The answer is the slab's name, or kRefused. For
// kList, each file comes before it, with its key.
constexpr char kList = 'l', kPut = 'p', kDrop = 'd', kClear = 'c';
constexpr char kRefused[] = "refused";

LocalMessage Ask(const Descriptor& socket, char request, int64_t key = 0, int file = -1) {
  return SendLocally(socket, request + absl::StrCat(key), file) ? ReceiveLocally(socket)
                                                                : LocalMessage();
}

}  // namespace

SlabStore::SlabStore() : name_(RandomHex(16)) {}

Descriptor SlabStore::Connect() {
  HangUp();
  std::array<int, 2> ends = {};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) return Descriptor();
  socket_ = Descriptor(ends[0]);
  thread_ = std::thread(&SlabStore::Serve, this);
  return Descriptor(ends[1]);
}

void SlabStore::HangUp() {
  if (!thread_.joinable()) return;
  shutdown(socket_.get(), SHUT_RDWR);
  thread_.join();
}

void SlabStore::Serve() {
  while (true) {
    auto [text, file] = ReceiveLocally(socket_);
    int64_t key = 0;
    if (text.empty() || !absl::SimpleAtoi(text.substr(1), &key)) return;
    // A process with too many files open gets the message without its file.
    const bool is_refused = text[0] == kPut && !file;
    if (file) files_[key] = std::move(file);
    if (text[0] == kDrop) files_.erase(key);
    if (text[0] == kClear) {
      files_.clear();
      name_ = RandomHex(16);
    }
    if (text[0] == kList) {
      for (const auto& [listed, held] : files_) {
        if (SendLocally(socket_, absl::StrCat(listed), held.get())) continue;
        shutdown(socket_.get(), SHUT_RDWR);  // A part must not pass for the whole.
        return;
      }
    }
    SendLocally(socket_, is_refused ? kRefused : name_);
  }
}

LocalMessage SlabFiles::List(absl::FunctionRef<void(int64_t, Descriptor)> visit) const {
  LocalMessage answer = Ask(socket_, kList);
  for (int64_t key = 0; answer.descriptor && absl::SimpleAtoi(answer.text, &key);
       answer = ReceiveLocally(socket_))
    visit(key, std::move(answer.descriptor));
  return answer;
}

absl::StatusOr<Vault> SlabFiles::OpenVault() const {
  std::map<int64_t, Descriptor> kept;
  const auto keep = [&](int64_t key, Descriptor file) {
    if (key < 0) kept[key] = std::move(file);
  };
  if (socket_ && List(keep).text.empty()) return absl::UnavailableError("the supervisor has gone");
  return Vault::Open([&](int index) -> absl::StatusOr<Descriptor> {
    Descriptor file = std::move(kept[-1 - index]);
    if (!file) file = Descriptor(memfd_create(Vault::kFiles[index], MFD_CLOEXEC));
    if (!file) return absl::ErrnoToStatus(errno, "cannot make a file for copies of pages");
    RETURN_IF_ERROR(Put(-1 - index, file.get()));
    return file;
  });
}

absl::StatusOr<std::string> SlabFiles::Open(
    absl::FunctionRef<absl::Status(int64_t, Descriptor)> visit) const {
  if (!socket_) return "";
  absl::Status status;
  LocalMessage answer = List([&](int64_t key, Descriptor file) {
    if (status.ok() && key >= 0) status = visit(key, std::move(file));
  });
  if (!status.ok()) {
    Log(LogLevel::kError, "the last worker's pages are lost", {{"reason", status.message()}});
    answer = Ask(socket_, kClear);
  }
  if (answer.text.empty()) return absl::UnavailableError("the supervisor has gone");
  return answer.text;
}

absl::Status SlabFiles::Put(int64_t key, int file) const {
  if (!socket_) return absl::OkStatus();
  const std::string answer = Ask(socket_, file < 0 ? kDrop : kPut, key, file).text;
  if (answer.empty()) return absl::UnavailableError("the supervisor has gone");
  if (answer != kRefused) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      "the supervisor cannot hold more pages: raise its limit on open files");
}

}  // namespace ringfold

#include "server/contexts/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <ranges>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "server/common/secrets.h"
#include "server/contexts/frame.h"
#include "server/contexts/records.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

constexpr std::string_view kFirstLine = "ringfold state 1\n";
constexpr uint32_t kMostRecordBytes = 16 << 20;

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

absl::Status Failure(std::string_view verb, const std::string& path) {
  const std::string why = std::generic_category().message(errno);
  return absl::FailedPreconditionError(absl::StrCat("cannot ", verb, " ", Quote(path), ": ", why));
}

}  // namespace

absl::StatusOr<std::unique_ptr<StateFolder>> StateFolder::Open(const std::string& path,
                                                               KeepWaiting keep_waiting) {
  mkdir(path.c_str(), S_IRWXU);  // If that fails, so does what follows.
  Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!folder || access(path.c_str(), W_OK) != 0)
    return Invalid("--state-dir: ", Failure("write in", path).message());
  for (int turn = 0; flock(folder.get(), LOCK_EX | LOCK_NB) != 0; ++turn) {
    if (errno != EWOULDBLOCK) return Invalid("--state-dir: ", Failure("lock", path).message());
    if (turn == 0)
      Log(LogLevel::kWarning, "waiting for the server that has the state folder",
          {{"folder", path}});
    RETURN_IF_ERROR(keep_waiting());
    absl::SleepFor(absl::Milliseconds(50));
  }
  ASSIGN_OR_RETURN(
      Vault vault, Vault::Open([&](int index) -> absl::StatusOr<Descriptor> {
        Descriptor file(openat(folder.get(), Vault::kFiles[index],
                               O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR));
        if (file && fchmod(file.get(), S_IRUSR | S_IWUSR) == 0) return file;
        return Invalid(
            "--state-dir: ",
            Failure("write", std::filesystem::path(path) / Vault::kFiles[index]).message());
      }));
  return std::unique_ptr<StateFolder>(new StateFolder(path, std::move(folder), std::move(vault)));
}

std::string StateFolder::VaultName() {
  const std::string boot = BootId();
  return "folder-" + (boot.empty() ? RandomHex(16) : boot);
}

// The copies go last, so that no journal is left which names them.
void StateFolder::RemoveVault() const {
  for (const char* name : std::views::reverse(Vault::kFiles)) unlinkat(folder_.get(), name, 0);
}

bool StateFolder::has_contexts() const { return access(file_.c_str(), F_OK) == 0; }

absl::Status StateFolder::Restore(Contexts& contexts, Scheduler& scheduler,
                                  KeepWaiting keep_waiting) const {
  const File file(std::fopen(file_.c_str(), "rbe"), std::fclose);
  if (!file) return Failure("read", file_);
  std::string bytes(kFirstLine.size(), '\0');
  const auto fill = [&](void* to, size_t size) {
    return std::fread(to, 1, size, file.get()) == size;
  };
  const auto read = [&]() -> absl::StatusOr<Record> {
    RETURN_IF_ERROR(keep_waiting());
    Frame frame;
    if (!fill(&frame, sizeof(frame))) return absl::DataLossError("it is truncated");
    if (frame.size > kMostRecordBytes) return absl::DataLossError("it is damaged");
    bytes.resize(frame.size);
    if (!fill(bytes.data(), bytes.size())) return absl::DataLossError("it is truncated");
    Record record;
    if (Frame::Of(bytes) == frame && record.ParseFromString(bytes)) return record;
    return absl::DataLossError("it is damaged");
  };
  absl::Status status = fill(bytes.data(), bytes.size()) && bytes == kFirstLine
                            ? ReceiveContexts(contexts, scheduler, read, keep_waiting)
                            : absl::DataLossError("it is no state file, or one of a later version");
  if (absl::IsCancelled(status) || absl::IsUnavailable(status)) return status;
  if (!status.ok()) {
    return absl::FailedPreconditionError(absl::StrCat("cannot restore the contexts in ",
                                                      Quote(file_), ": ", status.message(),
                                                      ". To start without them, remove that file"));
  }
  return unlink(file_.c_str()) == 0 && fsync(folder_.get()) == 0 ? absl::OkStatus()
                                                                 : Failure("remove", file_);
}

absl::Status StateFolder::Store(Contexts& contexts, Epoch& epoch, KeepWaiting keep_waiting) const {
  const std::string partial = file_ + ".partial";
  unlink(partial.c_str());
  const int fd = open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
  const File file(fdopen(fd, "wb"), std::fclose);
  if (!file) return Failure("write", partial);
  const absl::Cleanup remove = [&] { unlink(partial.c_str()); };
  const auto put = [&](const void* from, size_t size) {
    return std::fwrite(from, 1, size, file.get()) == size ? absl::OkStatus()
                                                          : Failure("write", partial);
  };
  RETURN_IF_ERROR(put(kFirstLine.data(), kFirstLine.size()));
  const auto write = [&](const Record& record) -> absl::Status {
    RETURN_IF_ERROR(keep_waiting());
    const std::string bytes = record.SerializeAsString();
    const Frame frame = Frame::Of(bytes);
    RETURN_IF_ERROR(put(&frame, sizeof(frame)));
    return put(bytes.data(), bytes.size());
  };
  contexts.Freeze(true);  // So that the file has no page that is freed meanwhile, and fits again.
  const absl::Cleanup thaw = [&] { contexts.Freeze(false); };
  return SendContexts(contexts, epoch, write, [&](absl::Status& departure) {
    departure =
        absl::UnavailableError("the server is stopping, and its next start will serve the context");
    const bool is_stored = std::fflush(file.get()) == 0 && fsync(fd) == 0 &&
                           std::rename(partial.c_str(), file_.c_str()) == 0 &&
                           fsync(folder_.get()) == 0;
    return is_stored ? absl::OkStatus() : Failure("write", file_);
  });
}

}  // namespace ringfold

#include "server/contexts/journal.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/time/clock.h"
#include "engine/base/util.h"
#include "server/common/secrets.h"
#include "server/contexts/frame.h"
#include "server/contexts/page_io.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

constexpr int kJournalVersion = 1;
constexpr int64_t kLeastGrowth = 4 * kMiB;  // Between two snapshots.
constexpr std::array kFiles = {rpc::VAULT_FILE_EVEN_JOURNAL, rpc::VAULT_FILE_ODD_JOURNAL};

using Entry = Journal::Entry;

Entry EntryOf(std::span<const Delta> deltas) {
  Entry entry;
  for (const Delta& delta : deltas) {
    const state::v1::Context& record = *entry.add_contexts() = ToRecord(delta);
    delta.context->table.ForEachPage(
        [&](const PageIo::Page& page, int64_t) {
          state::v1::Page& named = *entry.add_pages();
          named.set_name(page->serial());
          for (const auto& [site, offset] : page->Locate()) {
            state::v1::Place& place = *named.add_places();
            if (site.rank >= 0) place.set_rank(site.rank);
            if (site) place.set_offset(offset);
          }
        },
        record.shared_pages());
  }
  return entry;
}

absl::Cord Framed(const Entry& entry) {
  std::string bytes = entry.SerializeAsString();
  const Frame frame = Frame::Of(bytes);
  absl::Cord framed(std::string_view(reinterpret_cast<const char*>(&frame), sizeof(frame)));
  framed.Append(std::move(bytes));
  return framed;
}

// A crash can leave a part of the last entry, which was never acknowledged.
absl::StatusOr<std::vector<Entry>> Parse(std::string_view bytes) {
  std::vector<Entry> entries;
  for (Frame frame; bytes.size() >= sizeof(frame); bytes.remove_prefix(frame.size)) {
    std::memcpy(&frame, bytes.data(), sizeof(frame));
    bytes.remove_prefix(sizeof(frame));
    if (bytes.size() < frame.size) break;
    const std::string_view message = bytes.substr(0, frame.size);
    if (Frame::Of(message) != frame || !entries.emplace_back().ParseFromString(message))
      return absl::DataLossError("it is damaged");
  }
  return entries;
}

absl::Status CheckHolders(const state::v1::Snapshot& snapshot, const Holder& keeper,
                          std::span<Holder* const> holders) {
  if (std::ranges::count(snapshot.holders(), keeper.name, &state::v1::Holder::name) == 0)
    return absl::DataLossError("its host has restarted, perhaps before all of it reached the disk");
  for (const state::v1::Holder& named : snapshot.holders()) {
    const auto holder = std::ranges::find(holders, named.name(), &Holder::name);
    if (holder != holders.end() && (*holder)->stamp != named.stamp() &&
        (*holder)->stamp != named.next_stamp())
      return absl::DataLossError("some of its workers have been in a later group");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Entry>> Journal::Find(Epoch& epoch, std::span<Holder* const> holders) {
  const absl::MutexLock writing(writing_);
  const auto lateness = [](const std::vector<Entry>& entries) {
    return std::pair(entries.empty() ? 0 : entries[0].snapshot().serial(), entries.size());
  };
  std::vector<Entry> latest;
  absl::Status rejection;
  PageIo io(epoch);
  for (const Holder* keeper : holders) {
    for (const int file : {0, 1}) {
      ASSIGN_OR_RETURN(const std::string bytes, io.ReadFile(keeper->site, kFiles[file]));
      absl::StatusOr<std::vector<Entry>> entries = Parse(bytes);
      if (entries.ok() && entries->empty()) continue;
      if (entries.ok() && entries->front().snapshot().version() != kJournalVersion) {
        return absl::FailedPreconditionError(
            "the state folder has the journal of a later version. To start without its contexts, "
            "empty the folder");
      }
      const absl::Status status = entries.ok()
                                      ? CheckHolders(entries->front().snapshot(), *keeper, holders)
                                      : entries.status();
      rejection.Update(status);
      if (!status.ok() || lateness(*entries) <= lateness(latest)) continue;
      latest = *std::move(entries);
      file_ = file;
    }
  }
  if (latest.empty()) {
    if (!rejection.ok()) {
      Log(LogLevel::kError, "the last coordinator's journal cannot be used",
          {{"reason", rejection.message()}});
    }
    return latest;
  }
  const absl::MutexLock lock(mutex_);
  snapshot_ = latest[0].snapshot();
  for (Holder* holder : holders)
    holder->is_own =
        std::ranges::count(snapshot_.holders(), holder->name, &state::v1::Holder::name) > 0;
  return latest;
}

void Journal::Begin(std::shared_ptr<Epoch> epoch, std::span<Holder* const> holders,
                    std::vector<Site> keepers) {
  const absl::MutexLock writing(writing_), lock(mutex_);
  epoch_ = std::move(epoch);
  keepers_ = std::move(keepers);
  is_kept_ = !keepers_.empty();
  snapshot_.set_version(kJournalVersion);
  snapshot_.clear_holders();
  for (const Holder* holder : holders) {
    state::v1::Holder& named = *snapshot_.add_holders();
    named.set_name(holder->name);
    named.set_stamp(holder->stamp);
    named.set_next_stamp(holder->next_stamp);
  }
}

void Journal::Note(const Entry& entry) {
  absl::Cord bytes = Framed(entry);
  const absl::MutexLock lock(mutex_);
  pending_.Append(std::move(bytes));
}

void Journal::NoteChange(std::span<const Delta> deltas) {
  if (is_kept_ && !deltas.empty()) Note(EntryOf(deltas));
}

void Journal::NoteEnd(const std::string& id) {
  if (!is_kept_) return;
  Entry entry;
  entry.add_ended(id);
  Note(entry);
}

void Journal::NoteSnapshot(std::vector<const ContextState*> all) {
  wants_snapshot_ = false;
  if (!is_kept_) return;
  Entry entry = EntryOf(Chain(std::move(all)));
  const absl::MutexLock lock(mutex_);
  snapshot_.set_serial(std::max(snapshot_.serial() + 1, absl::GetCurrentTimeNanos()));
  *entry.mutable_snapshot() = snapshot_;
  pending_ = Framed(entry);
  is_snapshot_pending_ = true;
}

// Whoever gets to write takes along what the others have noted meanwhile.
absl::Status Journal::Sync() {
  if (!is_kept_) return absl::OkStatus();
  const absl::MutexLock writing(writing_);
  absl::ReleasableMutexLock lock(mutex_);
  const absl::Cord bytes = std::exchange(pending_, {});
  const bool is_snapshot = std::exchange(is_snapshot_pending_, false);
  lock.Release();
  RETURN_IF_ERROR(epoch_->status());
  if (bytes.empty() || (is_broken_ && !is_snapshot)) return absl::OkStatus();

  const absl::Status failure = Write(bytes, is_snapshot);
  RETURN_IF_ERROR(epoch_->status());
  if (std::exchange(is_broken_, !failure.ok()) != is_broken_) {
    Log(is_broken_ ? LogLevel::kError : LogLevel::kInfo,
        is_broken_ ? "contexts would not survive the coordinator" : "the journal is kept again",
        {{"reason", failure.message()}});
  }
  if (is_broken_ || bytes_ > 3 * snapshot_bytes_ + kLeastGrowth) wants_snapshot_ = true;
  if (!is_broken_) return absl::OkStatus();
  // What it has is about to be untrue.
  const absl::Status cleared = Clear({0, 1});
  return cleared.ok() ? cleared : epoch_->Abort(absl::UnavailableError(cleared.message()));
}

absl::Status Journal::Write(const absl::Cord& bytes, bool is_snapshot) {
  const int file = is_snapshot ? 1 - file_ : file_;
  if (is_snapshot) RETURN_IF_ERROR(Clear({file}));
  PageIo io(*epoch_);
  for (const Site& keeper : keepers_)
    RETURN_IF_ERROR(io.WriteFile(keeper, kFiles[file], is_snapshot ? 0 : bytes_, bytes));
  RETURN_IF_ERROR(io.Finish());
  bytes_ += std::ssize(bytes);
  if (!is_snapshot) return absl::OkStatus();
  bytes_ = snapshot_bytes_ = std::ssize(bytes);
  return Clear({std::exchange(file_, file)});
}

absl::Status Journal::Clear(std::initializer_list<int> files) {
  PageIo io(*epoch_);
  for (const Site& keeper : keepers_) {
    for (const int file : files) RETURN_IF_ERROR(io.ClearFile(keeper, kFiles[file]));
  }
  return io.Finish();
}

absl::StatusOr<std::vector<std::string>> ReadStamps(Epoch& epoch, std::span<const Site> sites) {
  std::vector<std::string> stamps;
  PageIo io(epoch);
  for (const Site& site : sites) {
    ASSIGN_OR_RETURN(stamps.emplace_back(), io.ReadFile(site, rpc::VAULT_FILE_STAMP));
  }
  return stamps;
}

absl::Status Restamp(Epoch& epoch, std::span<Holder* const> holders,
                     std::span<const Site> keepers) {
  PageIo io(epoch);
  for (const Holder* holder : holders) {
    RETURN_IF_ERROR(
        io.WriteFile(holder->site, rpc::VAULT_FILE_STAMP, 0, absl::Cord(holder->next_stamp)));
  }
  RETURN_IF_ERROR(io.Finish());
  for (Holder* holder : holders) {
    holder->stamp = std::exchange(holder->next_stamp, RandomHex(16));
    holder->is_own = true;
  }
  for (const Holder* holder : holders) {
    if (std::ranges::count(keepers, holder->site) > 0) continue;
    for (const rpc::VaultFile file : kFiles) RETURN_IF_ERROR(io.ClearFile(holder->site, file));
  }
  return io.Finish();
}

}  // namespace ringfold

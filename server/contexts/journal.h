#ifndef RINGFOLD_SERVER_CONTEXTS_JOURNAL_H_
#define RINGFOLD_SERVER_CONTEXTS_JOURNAL_H_

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "server/contexts/context_record.h"

namespace ringfold {

// Every change to the contexts, kept where the coordinator's successor will find it. A page that it
// names must be neither freed nor overwritten, so sync before a table is destroyed.
//
// A keeper's vault has two files for it. One begins with a snapshot, and grows until the next
// snapshot is whole in the other. Thread-safe, and changes are kept in the order of the calls.
class Journal {
 public:
  using Entry = state::v1::Entry;

  // The entries of the latest journal that is true of the holders, which it marks as the
  // coordinator's own. There may be none.
  absl::StatusOr<std::vector<Entry>> Find(Epoch& epoch, std::span<Holder* const> holders);
  // For each epoch. A snapshot must follow.
  void Begin(std::shared_ptr<Epoch> epoch, std::span<Holder* const> holders,
             std::vector<Site> keepers);

  bool is_kept() const { return is_kept_; }
  bool wants_snapshot() const { return wants_snapshot_; }

  // These do not block. Each is applied wholly or not at all.
  void NoteChange(std::span<const Delta> deltas);
  void NoteEnd(const std::string& id);
  void NoteSnapshot(std::vector<const ContextState*> all);

  // Waits until the keepers have all that was noted, or the epoch is over. If one cannot write, as
  // on a full disk, none keeps a journal until the next snapshot.
  absl::Status Sync();

 private:
  void Note(const Entry& entry);
  absl::Status Write(const absl::Cord& bytes, bool is_snapshot)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(writing_);
  absl::Status Clear(std::initializer_list<int> files) ABSL_EXCLUSIVE_LOCKS_REQUIRED(writing_);

  std::atomic<bool> is_kept_ = false, wants_snapshot_ = false;

  absl::Mutex writing_ ABSL_ACQUIRED_BEFORE(mutex_);
  std::shared_ptr<Epoch> epoch_ ABSL_GUARDED_BY(writing_);
  std::vector<Site> keepers_ ABSL_GUARDED_BY(writing_);
  int file_ ABSL_GUARDED_BY(writing_) = 0;
  int64_t bytes_ ABSL_GUARDED_BY(writing_) = 0, snapshot_bytes_ ABSL_GUARDED_BY(writing_) = 0;
  bool is_broken_ ABSL_GUARDED_BY(writing_) = false;

  absl::Mutex mutex_;
  state::v1::Snapshot snapshot_ ABSL_GUARDED_BY(mutex_);  // The last.
  absl::Cord pending_ ABSL_GUARDED_BY(mutex_);
  bool is_snapshot_pending_ ABSL_GUARDED_BY(mutex_) = false;
};

// The vaults' stamps, in the order of the sites.
absl::StatusOr<std::vector<std::string>> ReadStamps(Epoch& epoch, std::span<const Site> sites);
// Gives them their next, which no journal so far expects unless it is this epoch's. Those that are
// not among `keepers` also lose their journals.
absl::Status Restamp(Epoch& epoch, std::span<Holder* const> holders, std::span<const Site> keepers);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_JOURNAL_H_

#ifndef RINGFOLD_SERVER_CONTEXTS_SLABS_H_
#define RINGFOLD_SERVER_CONTEXTS_SLABS_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "server/contexts/holder.h"
#include "server/scheduler/scheduler.h"

namespace ringfold {

// What lies where in the workers' slabs, and in the vaults. The workers keep no account of their
// own, so one that comes back with its slab, under any rank, has all its pages again. Thread-safe,
// except that holders and places change while an epoch is adopted, when only Locate may read them.
class Slabs {
 public:
  struct Options {
    bool has_copies = true;         // Whether other hosts keep copies, and the journal.
    const Vault* folder = nullptr;  // The state folder's, which must outlive it.
    std::string folder_name;
  };

  // Kernels read a page at its home, in a slab. Its copies are in vaults: that of a worker which
  // does not end with its home, if there is one, and the state folder's.
  enum Role : uint8_t { kHome, kPeer, kFolder };
  static constexpr std::array kRoles = {kHome, kPeer, kFolder};

  struct Place {
    Site site;
    int64_t offset = 0;
  };

  // It holds its places until it is destroyed, and Flush is called.
  class Page {
   public:
    Page(Slabs& slabs, int64_t bytes) : slabs_(slabs), bytes_(bytes), serial_(slabs.serials_++) {}
    Page(const Page&) = delete;
    Page& operator=(const Page&) = delete;
    ~Page();

    bool Has(Role role) const { return holders_[role] != nullptr && holders_[role]->site; }
    // Of its home, which it must have.
    int rank() const { return holders_[kHome]->site.rank; }
    // As in ContextPages.
    int64_t Id(int world) const;
    // By role.
    std::array<Place, kRoles.size()> Locate() const;
    int64_t bytes() const { return bytes_; }
    // No other page has had it.
    int64_t serial() const { return serial_; }

    // Call it before some of its bytes are written. They must not leave a gap.
    void NoteWrite(Range written) {
      if (written.begin < std::exchange(filled_, written.end)) ++rewrites_;
    }
    int64_t filled() const { return filled_; }
    // While this stays the same, so do the bytes that have been written.
    int64_t rewrites() const { return rewrites_; }

    bool is_kept() const { return is_kept_; }
    // Call it once admission has kept its bytes. They are given back when it is destroyed.
    void Keep();

    // For a page that a journal names. Returns false if the place is not free.
    bool Claim(Role role, Holder& holder, int64_t offset);
    // Exchanges a place with a page from NewTwin.
    void Exchange(Role role, Page& twin);

   private:
    friend class Slabs;

    Range RangeAt(int64_t offset) const;

    Slabs& slabs_;
    std::array<Holder*, kRoles.size()> holders_ = {};
    std::array<int64_t, kRoles.size()> offsets_ = {};
    const int64_t bytes_, serial_;
    int64_t filled_ = 0;
    std::atomic<int64_t> rewrites_ = 0;
    bool is_kept_ = false;
  };

  explicit Slabs(Options options) : options_(std::move(options)) {}

  // With all its copies. It adds their bytes to `growth`.
  absl::StatusOr<std::shared_ptr<Page>> NewPage(int rank, int64_t bytes, const Admission& admission,
                                                Growth& growth);
  // Frees the pages that were destroyed. Each worker hears of its own in one message. Between
  // epochs it frees none, since the journal may still name them.
  void Flush();

  // The rest adopts an epoch, in this order, while no step is under way.

  // By rank, and then the state folder.
  std::vector<Site> SitesIn(const Epoch& epoch) const;
  // Recognises the holders by their names and stamps. Returns whether any has gone, or is new.
  bool Enrol(const Epoch& epoch, std::span<const std::string> stamps);
  // In the order of their sites.
  const std::vector<Holder*>& holders() const { return holders_; }
  // Those that keep the journal.
  std::vector<Site> Keepers() const;
  // Tells admission what is kept, and the holders what is not.
  void Announce(Scheduler& scheduler);
  bool Wants(Role role) const;
  // A page that is kept, with just one place: for a role that `page` lacks.
  absl::StatusOr<std::shared_ptr<Page>> NewTwin(const Page& page, Role role, Admission& admission);
  // Once the journal names only pages that exist.
  void Settle(const std::shared_ptr<Scheduler>& scheduler);

 private:
  // For a home or a peer: the emptiest of those with room that are furthest from `other`.
  Holder& Choose(Role role, const Holder* other, int64_t bytes, const Admission& admission,
                 const Growth& growth) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status Put(Page& page, Role role, Holder& holder, const Admission& admission,
                   Growth& growth) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  std::atomic<int64_t> serials_ = 0;
  std::vector<Holder*> holders_;
  bool has_peers_ = false;

  mutable absl::Mutex mutex_;  // Also for the holders' spaces and counts.
  // With those that are gone, since pages still point to them.
  std::list<Holder> all_ ABSL_GUARDED_BY(mutex_);
  std::weak_ptr<Scheduler> settled_ ABSL_GUARDED_BY(mutex_);
  bool has_released_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_SLABS_H_

// The part of Contexts that carries them into a new epoch, from the last or from a journal.

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/base/util.h"
#include "server/contexts/contexts.h"
#include "server/contexts/copies.h"
#include "server/contexts/replay.h"
#include "server/telemetry/log.h"

namespace ringfold {

// Until the new snapshot is whole, it changes nothing that the last journal names. So the
// coordinator, or the epoch, may end at any point.
absl::Status Contexts::Adopt(const std::shared_ptr<Scheduler>& scheduler) {
  {
    const absl::MutexLock lock(mutex_);
    is_adopting_ = true;
    // The last epoch's steps are failing, and the other calls are brief.
    const auto is_quiet = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return holds_ == 0; };
    mutex_.Await(absl::Condition(&is_quiet));
  }
  const absl::Cleanup end = [this] {
    const absl::MutexLock lock(mutex_);
    is_adopting_ = false;
  };
  Epoch& epoch = *scheduler->epoch;
  ASSIGN_OR_RETURN(const std::vector<std::string> stamps, ReadStamps(epoch, slabs_.SitesIn(epoch)));
  needs_mending_ |= slabs_.Enrol(epoch, stamps);
  if (may_recover_) RETURN_IF_ERROR(Recover(epoch));
  may_recover_ = false;

  // No journal may pass for true of what these had, since that is freed next.
  std::vector<Holder*> strangers = slabs_.holders();
  std::erase_if(strangers, [](const Holder* holder) { return holder->is_own; });
  RETURN_IF_ERROR(Restamp(epoch, strangers, {}));
  slabs_.Announce(*scheduler);
  if (needs_mending_) RETURN_IF_ERROR(MendPages(*scheduler));
  needs_mending_ = false;

  const std::vector<Site> keepers = slabs_.Keepers();
  {
    const absl::MutexLock lock(mutex_);
    journal_.Begin(scheduler->epoch, slabs_.holders(), keepers);
    journal_.NoteSnapshot(Living());
  }
  RETURN_IF_ERROR(journal_.Sync());
  RETURN_IF_ERROR(Restamp(epoch, slabs_.holders(), keepers));
  slabs_.Settle(scheduler);

  const absl::MutexLock lock(mutex_);
  epoch_ = scheduler->epoch;
  if (const int64_t recovered = std::ssize(Living()); recovered > 0) {
    metrics_.contexts_recovered.Increment(static_cast<double>(recovered));
    Log(LogLevel::kInfo, "contexts carried over", {{"contexts", recovered}});
  }
  return absl::OkStatus();
}

absl::Status Contexts::Recover(Epoch& epoch) {
  ASSIGN_OR_RETURN(const std::vector<Journal::Entry> entries,
                   journal_.Find(epoch, slabs_.holders()));
  if (entries.empty()) return absl::OkStatus();
  absl::StatusOr<std::vector<Context>> contexts = Replay(entries, ttl_seconds_, slabs_);
  if (!contexts.ok()) {
    Log(LogLevel::kError, "the last coordinator's journal cannot be used",
        {{"reason", contexts.status().message()}});
    for (Holder* holder : slabs_.holders()) holder->is_own = false;
    return absl::OkStatus();
  }
  const absl::MutexLock lock(mutex_);
  for (Context& context : *contexts) Insert(std::move(context)).has_changed = true;
  return absl::OkStatus();
}

absl::Status Contexts::MendPages(Scheduler& scheduler) {
  absl::ReleasableMutexLock lock(mutex_);
  const bool is_first = epoch_ == nullptr;
  const std::string fault(is_first ? "its coordinator ended too" : epoch_->status().message());
  lock.Release();
  // Gives the tables of the contexts that are left.
  const auto lose = [&](std::string_view why, absl::FunctionRef<bool(const Slabs::Page&)> is_lost) {
    const absl::Status loss = absl::DataLossError(
        absl::StrCat("the context was lost with a worker's memory", why, ": ", fault));
    std::vector<const PageTable*> tables;
    int64_t lost = 0;
    const absl::MutexLock losing(mutex_);
    for (const auto& [id, context] : all_) {
      if (context->loss.ok() && context->table.HasPageThat(is_lost)) {
        context->loss = loss;
        ++lost;
      }
      if (context->loss.ok() && departure_.ok()) tables.push_back(&context->table);
    }
    if (lost > 0)
      Log(LogLevel::kError, "contexts lost", {{"contexts", lost}, {"reason", loss.message()}});
    return tables;
  };

  std::vector<const PageTable*> tables = lose("", [](const Slabs::Page& page) {
    return std::ranges::none_of(Slabs::kRoles, [&](Slabs::Role role) { return page.Has(role); });
  });
  ASSIGN_OR_RETURN(const int64_t homeless, Mend(tables, Slabs::kHome, slabs_, scheduler));
  if (homeless > 0 && is_first && std::ranges::none_of(slabs_.holders(), &Holder::is_remote)) {
    return absl::FailedPreconditionError(
        "the contexts in the state folder do not fit the workers' memory. To start without them, "
        "empty the folder");
  }
  tables = lose(", and the others have no room for its copy",
                [](const Slabs::Page& page) { return !page.Has(Slabs::kHome); });
  for (const Slabs::Role role : {Slabs::kPeer, Slabs::kFolder}) {
    ASSIGN_OR_RETURN(const int64_t alone, Mend(tables, role, slabs_, scheduler));
    if (alone > 0)
      Log(LogLevel::kWarning, "there is no room to copy some pages", {{"pages", alone}});
  }
  return absl::OkStatus();
}

}  // namespace ringfold

// The part of Contexts by which they come from elsewhere, and go there.

#include <utility>

#include "engine/base/status.h"
#include "server/contexts/context_hold.h"

namespace ringfold {

absl::StatusOr<std::shared_ptr<Slabs::Page>> Contexts::NewPage(Scheduler& scheduler, int rank,
                                                               int64_t bytes,
                                                               KeepWaiting keep_waiting) {
  const std::vector<int64_t> none(scheduler.epoch->world());
  Growth growth{none};
  std::shared_ptr<Slabs::Page> page;
  {
    const absl::MutexLock lock(mutex_);  // So that no later epoch is adopted meanwhile.
    RETURN_IF_ERROR(scheduler.epoch->status());
    ASSIGN_OR_RETURN(page, slabs_.NewPage(rank, bytes, scheduler.admission, growth));
  }
  const auto goes_on = [&] {
    RETURN_IF_ERROR(scheduler.epoch->status());
    return keep_waiting();
  };
  ASSIGN_OR_RETURN(growth.reservation, scheduler.admission.Reserve(none, goes_on, growth.bytes));
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(scheduler.epoch->status());
  scheduler.admission.Keep(growth.reservation);
  page->Keep();
  return page;
}

absl::Status Contexts::Receive(std::vector<Context> contexts) {
  Hold hold(*this);
  std::vector<std::unique_ptr<Context>> replaced;
  absl::ReleasableMutexLock lock(mutex_);
  RETURN_IF_ERROR(hold.Begin());
  RETURN_IF_ERROR(closure_);
  RETURN_IF_ERROR(CheckRoom(contexts.size()));
  absl::flat_hash_set<std::string> ids;
  for (const Context& context : contexts) {
    if (!ids.insert(context.id).second) return Invalid("a context came twice");
    const auto old = all_.find(context.id);
    if (context.table.HasLostPages() || (old != all_.end() && old->second->is_held))
      return absl::UnavailableError("the group has formed anew, or a context is in use here");
  }
  std::vector<const Context*> received;
  for (Context& context : contexts) {
    // It came before, if that hand-over's reply was lost. Its client may have followed it since.
    if (const auto old = all_.find(context.id); old != all_.end()) {
      if (old->second->has_changed) continue;
      replaced.push_back(Remove(context.id, metrics_.contexts_dropped));
    }
    received.push_back(&Insert(std::move(context)));
  }
  journal_.NoteChange(Chain(std::move(received)));
  metrics_.contexts_received.Increment(static_cast<double>(contexts.size()));
  lock.Release();
  journal_.Sync().IgnoreError();  // They are here now, and in the next epoch's snapshot.
  return absl::OkStatus();
}

std::vector<state::v1::Context> Contexts::Records() {
  const absl::MutexLock lock(mutex_);
  std::vector<const Context*> usable = Living();
  std::erase_if(usable, [](const Context* context) { return !EndOf(*context).ok(); });
  std::vector<state::v1::Context> records;
  for (const Delta& delta : Chain(std::move(usable))) records.push_back(ToRecord(delta));
  return records;
}

std::vector<std::string> Contexts::Ids() {
  const absl::MutexLock lock(mutex_);
  std::vector<std::string> ids;
  ids.reserve(all_.size());
  for (const auto& [id, context] : all_) ids.push_back(id);
  return ids;
}

void Contexts::Inspect(const std::string& id, absl::FunctionRef<void(const Context&)> visit) {
  const absl::MutexLock lock(mutex_);
  if (const auto found = all_.find(id); found != all_.end() && EndOf(*found->second).ok())
    visit(*found->second);
}

void Contexts::Close() {
  const absl::MutexLock lock(mutex_);
  closure_ = absl::UnavailableError("the server is draining");
}

bool Contexts::is_frozen() {
  const absl::MutexLock lock(mutex_);
  return is_frozen_;
}

void Contexts::Freeze(bool is_frozen) {
  const absl::MutexLock lock(mutex_);
  is_frozen_ = is_frozen;
}

void Contexts::Depart(absl::Status reason) {
  absl::ReleasableMutexLock lock(mutex_);
  metrics_.contexts_moved.Increment(static_cast<double>(all_.size()));
  departure_ = std::move(reason);
  is_frozen_ = false;
  journal_.NoteSnapshot({});
  lock.Release();
  journal_.Sync().IgnoreError();
}

absl::Status Contexts::AwaitThaw(KeepWaiting keep_waiting) {
  RETURN_IF_ERROR(
      Await(mutex_, [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !is_frozen_; }, keep_waiting));
  return departure_;
}

}  // namespace ringfold

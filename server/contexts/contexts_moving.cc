// The part of Contexts by which they come from elsewhere, and go there.

#include <utility>

#include "engine/base/status.h"
#include "server/contexts/contexts.h"

namespace ringfold {

absl::StatusOr<std::shared_ptr<Slabs::Page>> Contexts::NewPage(Scheduler& scheduler, int rank,
                                                               int64_t bytes,
                                                               KeepWaiting keep_waiting) {
  std::vector<int64_t> none(scheduler.epoch->world()), wanted = none;
  wanted[rank] = bytes;
  ASSIGN_OR_RETURN(const Admission::Reservation reservation,
                   scheduler.admission.Reserve(
                       none,
                       [&] {
                         RETURN_IF_ERROR(scheduler.epoch->status());
                         return keep_waiting();
                       },
                       wanted));
  const absl::MutexLock lock(mutex_);  // So that no later epoch is adopted meanwhile.
  RETURN_IF_ERROR(scheduler.epoch->status());
  ASSIGN_OR_RETURN(std::shared_ptr<Slabs::Page> page, slabs_.NewPage(rank, bytes));
  scheduler.admission.Keep(reservation);
  page->Keep();
  return page;
}

absl::Status Contexts::Receive(std::vector<Context> contexts) {
  std::vector<std::unique_ptr<Context>> replaced;
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(closure_);
  RETURN_IF_ERROR(CheckRoom(contexts.size()));
  for (const Context& context : contexts) {
    const auto old = all_.find(context.id);
    if (context.table.HasLostPages() || (old != all_.end() && old->second->is_held))
      return absl::UnavailableError("the group has formed anew, or a context is in use here");
  }
  for (Context& context : contexts) {
    // It came before, if that hand-over's reply was lost. Its client may have followed it since.
    if (const auto old = all_.find(context.id); old != all_.end()) {
      if (old->second->has_changed) continue;
      replaced.push_back(Remove(context.id, metrics_.contexts_dropped));
    }
    replicas_.emplace(ReplicaOf(context.id));
    Insert(std::move(context));
  }
  metrics_.contexts_received.Increment(static_cast<double>(contexts.size()));
  return absl::OkStatus();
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
  const absl::MutexLock lock(mutex_);
  metrics_.contexts_moved.Increment(static_cast<double>(all_.size()));
  departure_ = std::move(reason);
  is_frozen_ = false;
}

absl::Status Contexts::AwaitThaw(KeepWaiting keep_waiting) {
  RETURN_IF_ERROR(
      Await(mutex_, [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !is_frozen_; }, keep_waiting));
  return departure_;
}

}  // namespace ringfold

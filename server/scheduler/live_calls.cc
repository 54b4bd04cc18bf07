#include "server/scheduler/live_calls.h"

#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

absl::Status Cancelled() { return absl::CancelledError("the call was cancelled by its id"); }

}  // namespace

LiveCalls::Entry::Entry(LiveCalls& all, Call& call, Names names)
    : all_(all), call_(call), names_(names), start_(Now()) {
  const absl::MutexLock lock(all_.mutex_);
  place_ = all_.entries_.insert(all_.entries_.end(), this);
}

LiveCalls::Entry::~Entry() {
  const absl::MutexLock lock(all_.mutex_);
  all_.entries_.erase(place_);
}

absl::Status LiveCalls::Entry::Check() const { return is_cancelled_ ? Cancelled() : call_.Check(); }

// A transfer that never waits would never check.
absl::StatusOr<std::optional<v1::Chunk>> LiveCalls::Entry::Read(KeepWaiting k) {
  if (is_cancelled_) return Cancelled();
  return call_.Read(k);
}

absl::Status LiveCalls::Entry::Write(v1::Chunk chunk, KeepWaiting k) {
  return is_cancelled_ ? Cancelled() : call_.Write(std::move(chunk), k);
}

bool LiveCalls::empty() const {
  const absl::MutexLock lock(mutex_);
  return entries_.empty();
}

void LiveCalls::Describe(const Viewer& viewer, v1::GetStatusResponse& status) const {
  const absl::MutexLock lock(mutex_);
  const double now = Now();
  for (const Entry* entry : entries_) {
    if (!entry->IsSeenBy(viewer)) continue;
    v1::CallStatus& call = *status.add_calls();
    call.set_id(entry->names_.id);
    call.set_method(entry->names_.method);
    call.set_label(entry->names_.label);
    call.set_bytes(entry->bytes_);
    call.set_age_seconds(now - entry->start_);
    call.set_phase(entry->phase_);
  }
}

absl::Status LiveCalls::Cancel(const Viewer& viewer, std::string_view id) {
  const absl::MutexLock lock(mutex_);
  for (Entry* entry : entries_) {
    if (entry->names_.id != id || !entry->IsSeenBy(viewer)) continue;
    entry->is_cancelled_ = true;
    return absl::OkStatus();
  }
  return absl::NotFoundError(absl::StrCat("this credential has no call ", Quote(id), " under way"));
}

}  // namespace ringfold

#include "server/contexts/contexts.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "server/common/secrets.h"
#include "server/contexts/context_hold.h"
#include "server/contexts/copies.h"

namespace ringfold {
namespace {

constexpr size_t kMostContexts = 1 << 20, kMostEnds = 1 << 16;
constexpr int kMostInStep = 1 << 14;
constexpr int64_t kMostPagesInStep = 1 << 22;
constexpr size_t kLongestRetryKey = 64;

absl::Status CheckHeader(const v1::StepHeader& header, std::span<const std::string> retry_keys) {
  if (header.contexts().empty() || header.contexts_size() > kMostInStep)
    return Invalid("the step has ", header.contexts_size(), " contexts; expected 1 to ",
                   kMostInStep);
  for (const std::string& key : retry_keys) {
    if (key.size() > kLongestRetryKey)
      return Invalid("retry_key has ", key.size(), " bytes; the limit is ", kLongestRetryKey);
  }
  absl::flat_hash_set<std::string_view> ids;
  for (const v1::ContextStep& step : header.contexts()) {
    if (!ids.insert(step.id()).second)
      return Invalid("context ", ids.size(), " of the step is in it twice");
    if (step.appended() < 0 || step.appended() > kMaxTokens)
      return Invalid("appended is ", step.appended(), "; expected 0 to ", kMaxTokens);
    if (step.appended() > 0 && !step.has_expected_length())
      return Invalid("an append needs expected_length, so that a retry cannot double it");
  }
  return absl::OkStatus();
}

}  // namespace

Contexts::Contexts(Metrics& metrics, const Options& options)
    : metrics_(metrics),
      ttl_seconds_(options.ttl_seconds),
      replica_(RandomHex(8)),
      slabs_(options.slabs),
      may_recover_(options.recovers),
      replicas_({replica_}),
      sweeper_(&Contexts::Sweep, this) {}

Contexts::~Contexts() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  sweeper_.join();
}

void Contexts::set_whereabouts(Whereabouts whereabouts) {
  const absl::MutexLock lock(mutex_);
  whereabouts_ = std::move(whereabouts);
}

int64_t Contexts::count() {
  const absl::MutexLock lock(mutex_);
  return departure_.ok() ? std::ssize(all_) : 0;
}

absl::StatusOr<v1::ContextInfo> Contexts::Create(const std::string& caller, v1::ContextSpec spec,
                                                 KeepWaiting keep_waiting) {
  RETURN_IF_ERROR(CompleteSpec(spec, ttl_seconds_));
  return Add({.owner = caller,
              .spec = spec,
              .table = {slabs_, spec.page_tokens(), ShapeOf(spec).token_bytes()}},
             keep_waiting);
}

absl::StatusOr<v1::ContextInfo> Contexts::Fork(const std::string& caller,
                                               const v1::ForkContextRequest& request,
                                               KeepWaiting keep_waiting) {
  Hold hold(*this);
  ASSIGN_OR_RETURN(Context fork, hold.Prefix(caller, request, keep_waiting));
  return Add(std::move(fork), hold, keep_waiting);
}

absl::StatusOr<ContextState> Contexts::Snapshot(const std::string& caller,
                                                const v1::SaveContextRequest& request,
                                                KeepWaiting keep_waiting) {
  return Hold(*this).Prefix(caller, request, keep_waiting);
}

absl::StatusOr<v1::ContextInfo> Contexts::Truncate(const std::string& caller,
                                                   const v1::TruncateContextRequest& request,
                                                   KeepWaiting keep_waiting) {
  Hold hold(*this);
  RETURN_IF_ERROR(hold.Take(caller, {request.id()}, keep_waiting));
  Context& context = *hold.contexts[0];
  const int64_t length = request.length();
  RETURN_IF_ERROR(context.CheckPrefix(request, length));
  const bool removes = length < context.table.length();
  if (removes && !request.only_retry_key().empty() &&
      !context.LastStepWas(request.only_retry_key(), length)) {
    return absl::AbortedError(absl::StrCat("another call has taken the context to the length ",
                                           context.table.length(), "; expected ", length));
  }
  PageTable table = context.table.Prefix(length);
  absl::ReleasableMutexLock lock(mutex_);
  RETURN_IF_ERROR(AwaitThaw(keep_waiting));
  if (removes) {
    Replace(context, table);
    context.retry_keys.clear();
    ++context.version;
    context.kept_length = length;
    journal_.NoteChange({{{&context, context.id, &table}}});
  }
  v1::ContextInfo info = Describe(context);
  lock.Release();
  RETURN_IF_ERROR(journal_.Sync());
  return info;
}

absl::Status Contexts::Drop(const std::string& caller, const std::string& id,
                            KeepWaiting keep_waiting) {
  std::unique_ptr<Context> dropped;
  Hold hold(*this);
  absl::Status status = hold.Take(caller, {id}, keep_waiting);
  if (absl::IsNotFound(status) || absl::IsDataLoss(status)) return absl::OkStatus();
  RETURN_IF_ERROR(status);
  absl::ReleasableMutexLock lock(mutex_);
  RETURN_IF_ERROR(AwaitThaw(keep_waiting));
  dropped = Remove(id, metrics_.contexts_dropped);
  lock.Release();
  journal_.Sync().IgnoreError();  // The next epoch's snapshot will not have it either.
  return absl::OkStatus();
}

absl::StatusOr<v1::ListContextsResponse> Contexts::List(const std::string& caller) {
  v1::ListContextsResponse response;
  const absl::MutexLock lock(mutex_);
  if (!epoch_) return absl::UnavailableError("the group is forming");
  for (const auto& [id, context] : all_) {
    if (departure_.ok() && context->owner == caller && Find(caller, id).ok())
      *response.add_contexts() = Describe(*context);
  }
  std::ranges::sort(*response.mutable_contexts(), {}, &v1::ContextInfo::id);
  return response;
}

absl::Status Contexts::Step(const std::string& caller, const std::shared_ptr<Scheduler>& scheduler,
                            rpc::StepSpec& spec, std::span<const std::string> retry_keys,
                            KeepWaiting keep_waiting,
                            absl::FunctionRef<absl::Status(Growth&, Escort)> run) {
  v1::StepHeader& header = *spec.mutable_header();
  RETURN_IF_ERROR(CheckHeader(header, retry_keys));
  std::vector<std::string> ids;
  for (v1::ContextStep& step : *header.mutable_contexts())
    ids.push_back(std::exchange(*step.mutable_id(), ""));
  Hold hold(*this);
  RETURN_IF_ERROR(hold.Take(caller, ids, keep_waiting));
  // While the step has its hold, no later epoch can be adopted.
  RETURN_IF_ERROR(scheduler->epoch->status());

  *spec.mutable_shape() = hold.contexts[0]->spec;
  spec.set_world(scheduler->epoch->world());
  Growth growth{std::vector<int64_t>(spec.world())};  // Before the pages that it stands for.
  std::vector<PageTable> tables;
  const int64_t most_pages =
      std::min(kMostPagesInStep, scheduler->hardware.memory_bytes / Page::kBookkeepingBytes);
  int64_t page_count = 0;
  for (int i = 0; i < header.contexts_size(); ++i) {
    const v1::ContextStep& step = header.contexts(i);
    const Context& context = *hold.contexts[i];
    if (ShapeOf(context.spec) != ShapeOf(spec.shape()))
      return Invalid("contexts 0 and ", i, " of the step differ in type or shape");
    if (step.has_expected_version() && step.expected_version() != context.version)
      return context.Overtaken(absl::StrCat("context ", i, " of the step"),
                               step.expected_version());
    const int64_t length =
        step.has_expected_length() ? step.expected_length() : context.table.length();
    const bool is_retry = context.LastStepWas(header.retry_key(), length) &&
                          length + step.appended() == context.table.length();
    if (length != context.table.length() && !is_retry) {
      return absl::AbortedError(absl::StrCat("context ", i, " of the step has the length ",
                                             context.table.length(), "; expected_length is ",
                                             length));
    }
    const int64_t first_used = FirstKeyUsed(header.options(), step, length);
    if (first_used < context.table.evicted()) {
      return Invalid("context ", i, " of the step would see its token ", first_used,
                     ", but by keep_tokens it has evicted the first ", context.table.evicted(),
                     "; expected a window of up to ", context.spec.keep_tokens(), " to the left");
    }
    rpc::ContextPages& pages = *spec.add_contexts();
    ASSIGN_OR_RETURN(PageTable table, context.table.Extended(length, step.appended(), first_used,
                                                             *scheduler, growth, pages));
    tables.push_back(std::move(table));
    page_count += pages.pages_size();
    if (page_count > most_pages) {
      return absl::ResourceExhaustedError(
          absl::StrCat("the step would read over ", most_pages, " pages, counted for each ",
                       "context; step fewer contexts at a time, or give them larger pages"));
    }
  }

  Mirror mirror(tables, spec);
  RETURN_IF_ERROR(run(growth, [&](auto inputs, auto orders) { mirror.Ride(inputs, orders); }));
  RETURN_IF_ERROR(std::move(mirror).Finish(*scheduler->epoch));
  std::vector<Delta> deltas;
  absl::ReleasableMutexLock lock(mutex_);
  RETURN_IF_ERROR(AwaitThaw(keep_waiting));
  scheduler->admission.Keep(growth.reservation);
  for (int i = 0; i < header.contexts_size(); ++i) {
    Context& context = *hold.contexts[i];
    tables[i].KeepNewPages();
    // What the step began with stays, so that it can be sent again or taken back.
    if (context.spec.has_keep_tokens())
      tables[i].EvictBefore(spec.contexts(i).length() - context.spec.keep_tokens());
    Replace(context, tables[i]);
    if (header.contexts(i).appended() > 0 || context.table.evicted() != tables[i].evicted())
      deltas.push_back({&context, context.id, &tables[i]});
    if (header.contexts(i).appended() == 0) continue;
    context.retry_keys.assign(retry_keys.begin(), retry_keys.end());
    context.retry_length = spec.contexts(i).length();
  }
  journal_.NoteChange(deltas);
  lock.Release();
  return deltas.empty() ? absl::OkStatus() : journal_.Sync();
}

absl::StatusOr<Contexts::Context*> Contexts::Find(const std::string& caller,
                                                  const std::string& id) {
  if (const auto found = all_.find(id); found != all_.end() && found->second->owner == caller) {
    RETURN_IF_ERROR(EndOf(*found->second));
    return found->second.get();
  }
  if (const auto end = ends_.find(id); end != ends_.end()) return end->second;
  if (id.size() > replica_.size() && id[replica_.size()] == '-' &&
      !replicas_.contains(ReplicaOf(id)))
    return absl::FailedPreconditionError(
        "the context is of another replica, or of this one before it restarted");
  return absl::NotFoundError(
      "there is no such context for this credential; it may have been dropped");
}

absl::Status Contexts::CheckRoom(size_t more) const {
  if (all_.size() + more <= kMostContexts) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the server has its limit of ", kMostContexts, " contexts"));
}

absl::StatusOr<v1::ContextInfo> Contexts::Add(Context context, KeepWaiting keep_waiting) {
  Hold hold(*this);
  RETURN_IF_ERROR(hold.Take("", {}, keep_waiting));
  return Add(std::move(context), hold, keep_waiting);
}

absl::StatusOr<v1::ContextInfo> Contexts::Add(Context context, Hold& hold,
                                              KeepWaiting keep_waiting) {
  const Context* parent = hold.contexts.empty() ? nullptr : hold.contexts[0];
  context.id = absl::StrCat(replica_, "-", RandomHex(16));
  absl::ReleasableMutexLock lock(mutex_);
  RETURN_IF_ERROR(AwaitThaw(keep_waiting));
  if (parent == nullptr) RETURN_IF_ERROR(closure_);
  RETURN_IF_ERROR(CheckRoom(1));
  // A later epoch may have been adopted since its pages were made.
  if (context.table.HasLostPages()) return absl::UnavailableError("the group has formed anew");
  Context& added = *hold.contexts.emplace_back(&Insert(std::move(context)));
  added.is_held = true;
  journal_.NoteChange(
      {{parent != nullptr ? Delta{&added, parent->id, &parent->table} : Delta{&added}}});
  v1::ContextInfo info = Describe(added);
  lock.Release();

  absl::Status status = journal_.Sync();
  if (status.ok()) return info;
  std::unique_ptr<Context> removed;
  const absl::MutexLock removing(mutex_);
  hold.contexts.pop_back();
  removed = Remove(info.id(), metrics_.contexts_dropped);
  return status;
}

std::vector<const ContextState*> Contexts::Living() const {
  std::vector<const Context*> living;
  for (const auto& [id, context] : all_) {
    if (departure_.ok() && context->loss.ok()) living.push_back(context.get());
  }
  return living;
}

ContextState& Contexts::Insert(Context context) {
  context.last_used = Now();
  replicas_.emplace(ReplicaOf(context.id));
  metrics_.contexts.Increment();
  metrics_.context_tokens.Increment(static_cast<double>(context.table.length()));
  std::unique_ptr<Context>& added = all_[context.id];
  added = std::make_unique<Context>(std::move(context));
  return *added;
}

void Contexts::Replace(Context& context, PageTable& table) {
  metrics_.context_tokens.Increment(static_cast<double>(table.length() - context.table.length()));
  std::swap(context.table, table);
  context.has_changed = true;
}

std::unique_ptr<Contexts::Context> Contexts::Remove(const std::string& id,
                                                    prometheus::Counter& ends) {
  std::unique_ptr<Context> context = std::move(all_.extract(id).mapped());
  journal_.NoteEnd(context->id);
  metrics_.contexts.Decrement();
  metrics_.context_tokens.Decrement(static_cast<double>(context->table.length()));
  ends.Increment();
  return context;
}

absl::Status Contexts::EndOf(const Context& context) {
  if (context.loss.ok() && !context.is_held &&
      Now() - context.last_used > context.spec.ttl_seconds())
    return absl::NotFoundError("the context has expired, since no call used it for its ttl");
  return context.loss;
}

v1::ContextInfo Contexts::Describe(const Context& context) const {
  v1::ContextInfo info;
  info.set_id(context.id);
  *info.mutable_spec() = context.spec;
  info.set_length(context.table.length());
  info.set_version(context.version);
  info.set_evicted(context.table.evicted());
  info.set_bytes(context.table.bytes());
  info.set_idle_seconds(context.is_held ? 0 : Now() - context.last_used);
  info.set_replica_address(whereabouts_.replica_address);
  info.set_successor_address(whereabouts_.successor_address);
  info.set_survives_restart(journal_.is_kept());
  return info;
}

void Contexts::Sweep() {
  while (true) {
    slabs_.Flush();  // For pages that were in no table.
    Hold hold(*this);
    std::vector<std::unique_ptr<Context>> gone;
    absl::ReleasableMutexLock lock(mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), absl::Seconds(1))) return;
    if (!hold.Begin().ok()) continue;
    for (auto next = all_.begin(); next != all_.end();) {
      const Context& context = *(next++)->second;
      const absl::Status end = EndOf(context);
      if (context.is_held || end.ok()) continue;
      ends_[end_order_.emplace_back(context.id)] = end;
      for (; end_order_.size() > kMostEnds; end_order_.pop_front()) ends_.erase(end_order_.front());
      gone.push_back(Remove(
          context.id, context.loss.ok() ? metrics_.contexts_expired : metrics_.contexts_lost));
    }
    if (journal_.wants_snapshot()) journal_.NoteSnapshot(Living());
    lock.Release();
    journal_.Sync().IgnoreError();
  }
}

}  // namespace ringfold

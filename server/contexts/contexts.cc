#include "server/contexts/contexts.h"

#include <algorithm>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "server/common/secrets.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

constexpr size_t kMostContexts = 1 << 20, kMostEnds = 1 << 16;
constexpr int kMostInStep = 1 << 14;
constexpr int64_t kMostPagesInStep = 1 << 22;
constexpr size_t kLongestRetryKey = 64;

absl::Status CompleteSpec(v1::ContextSpec& spec, double longest_ttl) {
  if (spec.value_dim() == 0) spec.set_value_dim(spec.head_dim());
  if (spec.ttl_seconds() == 0) spec.set_ttl_seconds(longest_ttl);
  if (spec.dtype() < 1 || spec.dtype() > kDTypeCount)
    return Invalid("dtype is not given; expected float32, float16 or bfloat16");
  ASSIGN_OR_RETURN(
      const int64_t page_tokens,
      PageTokensOf(ShapeOf(spec), spec.page_tokens(),
                   spec.has_keep_tokens() ? std::optional(spec.keep_tokens()) : std::nullopt));
  spec.set_page_tokens(page_tokens);
  if (!v1::Storage_IsValid(spec.storage()))
    return Invalid("storage is ", spec.storage(), "; expected none, or float8_e4m3");
  if (!(spec.ttl_seconds() > 0 && spec.ttl_seconds() <= longest_ttl))
    return Invalid("ttl_seconds is ", spec.ttl_seconds(),
                   "; expected more than 0, up to the server's ", longest_ttl);
  return absl::OkStatus();
}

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

// Holds some contexts for one call, all at once so that two calls cannot wait for each other.
class Contexts::Hold {
 public:
  explicit Hold(Contexts& all) : all_(all) {}
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  ~Hold() {
    const absl::MutexLock lock(all_.mutex_);
    for (Context* context : contexts) {
      context->is_held = false;
      context->last_used = Now();
    }
    all_.holds_ -= is_counted_ ? 1 : 0;
  }

  absl::Status Take(const std::string& caller, const std::vector<std::string>& ids,
                    KeepWaiting keep_waiting) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const absl::MutexLock lock(all_.mutex_);
    const auto is_held = [&](const std::string& id) ABSL_NO_THREAD_SAFETY_ANALYSIS {
      const auto found = all_.all_.find(id);
      return found != all_.all_.end() && found->second->owner == caller && found->second->is_held;
    };
    RETURN_IF_ERROR(Await(
        all_.mutex_,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          return !all_.is_adopting_ && !all_.is_frozen_ && std::ranges::none_of(ids, is_held);
        },
        keep_waiting));
    RETURN_IF_ERROR(all_.departure_);
    is_counted_ = true;
    ++all_.holds_;
    for (const std::string& id : ids) {
      ASSIGN_OR_RETURN(Context * context, all_.Find(caller, id));
      context->is_held = true;
      contexts.push_back(context);
    }
    return absl::OkStatus();
  }

  // A new context, without an id, that shares the first tokens of the one that a request names.
  template <typename Request>
  absl::StatusOr<Context> Prefix(const std::string& caller, const Request& request,
                                 KeepWaiting keep_waiting) {
    RETURN_IF_ERROR(Take(caller, {request.id()}, keep_waiting));
    const Context& parent = *contexts[0];
    const int64_t length = request.has_length() ? request.length() : parent.table.length();
    RETURN_IF_ERROR(parent.CheckPrefix(request, length));
    return Context{.owner = caller, .spec = parent.spec, .table = parent.table.Prefix(length)};
  }

  std::vector<Context*> contexts;

 private:
  Contexts& all_;
  bool is_counted_ = false;
};

Contexts::Contexts(Metrics& metrics, double ttl_seconds)
    : metrics_(metrics),
      ttl_seconds_(ttl_seconds),
      replica_(RandomHex(8)),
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

void Contexts::Adopt(const std::shared_ptr<Scheduler>& scheduler) {
  const absl::MutexLock lock(mutex_);
  is_adopting_ = true;
  // The last epoch's steps are failing, and the other calls are brief.
  const auto is_quiet = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return holds_ == 0; };
  mutex_.Await(absl::Condition(&is_quiet));
  is_adopting_ = false;
  const bool has_lost_slabs = slabs_.Adopt(scheduler);
  const std::shared_ptr<const Epoch> former = std::exchange(epoch_, scheduler->epoch);
  if (all_.empty()) return;

  const absl::Status loss = absl::DataLossError(
      absl::StrCat("the context was lost with a worker's memory: ", former->status().message()));
  int64_t recovered = 0, lost = 0;
  for (const auto& [id, context] : all_) {
    if (!context->loss.ok()) continue;
    if (has_lost_slabs && context->table.HasLostPages()) context->loss = loss;
    ++(context->loss.ok() ? recovered : lost);
  }
  metrics_.contexts_recovered.Increment(static_cast<double>(recovered));
  Log(lost > 0 ? LogLevel::kError : LogLevel::kInfo, "contexts carried over",
      {{"recovered", recovered}, {"lost", lost}});
}

absl::StatusOr<v1::ContextSpec> Contexts::Complete(v1::ContextSpec spec) const {
  RETURN_IF_ERROR(CompleteSpec(spec, ttl_seconds_));
  return spec;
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
  return Add(std::move(fork), keep_waiting, /*is_fork=*/true);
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
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(AwaitThaw(keep_waiting));
  if (removes) {
    Replace(context, table);
    context.retry_keys.clear();
    ++context.version;
    context.kept_length = length;
  }
  return Describe(context);
}

absl::Status Contexts::Drop(const std::string& caller, const std::string& id,
                            KeepWaiting keep_waiting) {
  std::unique_ptr<Context> dropped;
  Hold hold(*this);
  absl::Status status = hold.Take(caller, {id}, keep_waiting);
  if (absl::IsNotFound(status) || absl::IsDataLoss(status)) return absl::OkStatus();
  RETURN_IF_ERROR(status);
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(AwaitThaw(keep_waiting));
  dropped = Remove(id, metrics_.contexts_dropped);
  return absl::OkStatus();
}

v1::ListContextsResponse Contexts::List(const std::string& caller) {
  v1::ListContextsResponse response;
  const absl::MutexLock lock(mutex_);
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
                            absl::FunctionRef<absl::Status(Growth&)> run) {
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

  RETURN_IF_ERROR(run(growth));
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(AwaitThaw(keep_waiting));
  scheduler->admission.Keep(growth.reservation);
  for (int i = 0; i < header.contexts_size(); ++i) {
    Context& context = *hold.contexts[i];
    tables[i].KeepNewPages();
    // What the step began with stays, so that it can be sent again or taken back.
    if (context.spec.has_keep_tokens())
      tables[i].EvictBefore(spec.contexts(i).length() - context.spec.keep_tokens());
    Replace(context, tables[i]);
    if (header.contexts(i).appended() == 0) continue;
    context.retry_keys.assign(retry_keys.begin(), retry_keys.end());
    context.retry_length = spec.contexts(i).length();
  }
  return absl::OkStatus();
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

absl::StatusOr<v1::ContextInfo> Contexts::Add(Context context, KeepWaiting keep_waiting,
                                              bool is_fork) {
  context.id = absl::StrCat(replica_, "-", RandomHex(16));
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(AwaitThaw(keep_waiting));
  if (!is_fork) RETURN_IF_ERROR(closure_);
  RETURN_IF_ERROR(CheckRoom(1));
  // A later epoch may have been adopted since its pages were made.
  if (context.table.HasLostPages()) return absl::UnavailableError("the group has formed anew");
  return Describe(Insert(std::move(context)));
}

ContextState& Contexts::Insert(Context context) {
  context.last_used = Now();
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
  info.set_survives_restart(whereabouts_.survives_restart);
  return info;
}

void Contexts::Sweep() {
  while (true) {
    slabs_.Flush();  // For pages that were in no table.
    std::vector<std::unique_ptr<Context>> gone;
    const absl::MutexLock lock(mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&stopping_), absl::Seconds(1))) return;
    for (auto next = all_.begin(); next != all_.end();) {
      const Context& context = *(next++)->second;
      const absl::Status end = EndOf(context);
      if (context.is_held || end.ok()) continue;
      ends_[end_order_.emplace_back(context.id)] = end;
      for (; end_order_.size() > kMostEnds; end_order_.pop_front()) ends_.erase(end_order_.front());
      gone.push_back(Remove(
          context.id, context.loss.ok() ? metrics_.contexts_expired : metrics_.contexts_lost));
    }
  }
}

}  // namespace ringfold

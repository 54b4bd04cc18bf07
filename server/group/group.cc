#include "server/group/group.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "proto/rpc.h"
#include "server/common/await.h"
#include "server/common/hardware_messages.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

constexpr double kWatchSeconds = 0.25;
constexpr double kRejoinSeconds = 1;  // For sound workers, after an epoch.
// A worker takes or gives a chunk at once, unless it is planning millions of sequences.
constexpr double kAnswerFactor = 5;  // Times GroupOptions::progress_seconds.

// So that the cost model holds for every rank, and a result's bits do not depend on which ran it.
absl::StatusOr<std::vector<KernelTraits>> CommonKernels(const Epoch& epoch) {
  ASSIGN_OR_RETURN(std::vector<KernelTraits> common,
                   ReadKernels(epoch.member(0).hello().kernels()));
  for (int rank = 1; rank < epoch.world(); ++rank) {
    ASSIGN_OR_RETURN(const std::vector<KernelTraits> own,
                     ReadKernels(epoch.member(rank).hello().kernels()));
    std::erase_if(common,
                  [&](const KernelTraits& kernel) { return std::ranges::count(own, kernel) == 0; });
  }
  return common;
}

}  // namespace

Group::Group(GroupOptions options, Metrics& metrics, StartWorkload start)
    : options_(std::move(options)),
      metrics_(metrics),
      start_(std::move(start)),
      spares_wait_until_(Now() + options_.silence_seconds / 2) {
  former_ = std::thread(&Group::FormEpochs, this);
  watchdog_ = std::thread(&Group::Watch, this);
}

Group::~Group() {
  Stop();
  former_.join();
  watchdog_.join();
}

absl::Status Group::CheckNewcomer(const rpc::Hello& hello) const {
  const auto refuse = [&](const auto&... why) {
    return absl::FailedPreconditionError(absl::StrCat("a worker on ", Quote(hello.host()), why...));
  };
  if (hello.version() != kVersion)
    return refuse(" of version ", Quote(hello.version()), "; expected ", kVersion);
  if (hello.backend() != options_.backend)
    return refuse(" with the backend ", Quote(hello.backend()), "; expected ", options_.backend);
  if (hello.loopback_only() && options_.spans_hosts)
    return refuse(" that joined over loopback; expected an address that other hosts can reach");
  return absl::OkStatus();
}

absl::Status Group::Enrol(const std::shared_ptr<Member>& member) {
  const absl::MutexLock lock(mutex_);
  if (absl::Status refusal = CheckNewcomer(member->hello()); !refusal.ok()) {
    last_refusal_ = refusal.message();
    Log(LogLevel::kError, "worker refused", {{"reason", last_refusal_}});
    return refusal;
  }
  if (stopping_) return absl::UnavailableError("the coordinator is stopping");
  const int64_t alike = std::ranges::count(
      members_, member->is_local(), [](const MemberState& s) { return s.member->is_local(); });
  const int room =
      member->is_local() ? options_.local_workers : options_.world - options_.local_workers;
  const auto has_its_slab = [&](const MemberState& joined) {
    return joined.member->hello().slab() == member->hello().slab();
  };
  if (workload_ && epoch_->status().ok() && std::ranges::none_of(members_, has_its_slab))
    return absl::AbortedError("the group is full");
  if (epoch_ || alike == room) return absl::UnavailableError("the group is full");
  // It must not take the place of a worker that is only restarting, and still has its pages.
  if (member->hello().is_spare() && Now() < spares_wait_until_)
    return absl::UnavailableError("the group waits for its former workers");
  members_.push_back({member, Now()});
  std::ranges::stable_sort(members_, {}, [](const MemberState& joined) {
    return std::tuple<std::string_view, int>(joined.member->hello().host(),
                                             joined.member->hello().slot());
  });
  return absl::OkStatus();
}

void Group::Hear(const Member& member, const rpc::JoinRequest& event) {
  std::shared_ptr<Epoch> epoch;
  bool calibrating = false;
  {
    const absl::MutexLock lock(mutex_);
    MemberState* joined = StateOf(member);
    if (joined == nullptr) return;
    joined->last_heard = Now();
    if (event.has_heartbeat()) HearHeartbeat(*joined, event.heartbeat());
    if (!epoch_ || event.epoch() != epoch_->id()) return;
    if (event.has_opened()) joined->opened = event.opened();
    joined->connected |= event.has_connected();
    if (event.has_slice_done()) progress_->NoteProgress(joined->last_heard);
    epoch = epoch_;
    calibrating = !workload_;
  }
  const int rank = epoch->RankOf(member);
  if (event.has_failure())
    epoch->Blame({rank}, absl::StrCat("failed: ", event.failure())).IgnoreError();
  if (event.has_answer()) epoch->OnAnswer(event.answer());
  if (!event.has_slice_done()) return;
  // The metrics come first, so that they are current by the time that a reply goes.
  const v1::RankUsage& usage =
      calibrating ? v1::RankUsage::default_instance() : event.slice_done().usage();
  metrics_.ranks[rank].compute.Increment(usage.compute_seconds());
  metrics_.ranks[rank].exposed_communication.Increment(usage.exposed_communication_seconds());
  metrics_.ranks[rank].sent_bytes.Increment(static_cast<double>(usage.sent_bytes()));
  metrics_.transport_bytes.Increment(static_cast<double>(usage.sent_bytes()));
  epoch->OnSliceDone(rank, event.slice_done());
}

void Group::HearHeartbeat(MemberState& joined, const rpc::Heartbeat& heartbeat) {
  joined.resident_bytes = heartbeat.resident_bytes();
  if (!epoch_) {
    if (heartbeat.leaving()) joined.member->Dismiss();
    return;
  }
  const int rank = epoch_->RankOf(*joined.member);
  progress_->Hear(rank, heartbeat.activity(),
                  heartbeat.has_slice() ? std::optional(heartbeat.slice()) : std::nullopt,
                  joined.last_heard);
  if (heartbeat.leaving() && leaver_.empty()) {
    leaver_ = epoch_->Name({rank});
    SetState(v1::GROUP_STATE_FORMING);
  }
}

void Group::Leave(const Member& member) {
  const absl::MutexLock lock(mutex_);
  if (StateOf(member) == nullptr) return;
  if (epoch_) epoch_->Blame({epoch_->RankOf(member)}, "died or lost its connection").IgnoreError();
  std::erase_if(members_,
                [&](const MemberState& joined) { return joined.member.get() == &member; });
}

absl::StatusOr<std::shared_ptr<Workload>> Group::Acquire(bool while_draining) const {
  const absl::MutexLock lock(mutex_);
  if (while_draining && workload_ && (leaver_.empty() || workload_->HasPages())) return workload_;
  if (state_ != v1::GROUP_STATE_READY) return absl::UnavailableError(WhyNotReady());
  return workload_;
}

void Group::Describe(v1::GetStatusResponse& status) const {
  const absl::MutexLock lock(mutex_);
  status.set_state(state_);
  if (state_ != v1::GROUP_STATE_READY) status.set_reason(WhyNotReady());
  status.set_version(kVersion);
  status.set_backend(options_.backend);
  status.set_world_size(options_.world);
  status.set_epoch(epochs_);
  for (const MemberState& joined : members_) {
    v1::WorkerStatus& worker = *status.add_workers();
    worker.set_rank(status.workers_size() - 1);
    worker.set_host(joined.member->hello().host());
    worker.set_pid(joined.member->hello().pid());
    worker.set_device(joined.member->hello().device());
    worker.set_resident_bytes(joined.resident_bytes);
    if (joined.opened) worker.set_shard_address(joined.opened->shard_address());
    worker.set_memory_limit_bytes(joined.member->hello().memory_bytes());
  }
  if (workload_) workload_->Describe(status);
}

void Group::Drain() {
  const absl::MutexLock lock(mutex_);
  SetState(v1::GROUP_STATE_DRAINING);
}

void Group::Stop() {
  const absl::MutexLock lock(mutex_);
  SetState(v1::GROUP_STATE_DRAINING);
  stopping_ = true;
  if (epoch_) epoch_->Abort(absl::UnavailableError("the server is stopping")).IgnoreError();
}

void Group::FormEpochs() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const auto is_complete = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return stopping_ || std::ssize(members_) == options_.world;
  };
  // However an epoch ends, its members are dismissed, and so one of them leaves.
  const auto has_ended = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return stopping_ || std::ssize(members_) < options_.world;
  };
  const absl::MutexLock lock(mutex_);
  while (true) {
    mutex_.Await(absl::Condition(&is_complete));
    if (stopping_) return;
    std::vector<std::shared_ptr<Member>> members;
    members.reserve(members_.size());
    for (const MemberState& joined : members_) members.push_back(joined.member);
    const auto epoch = epoch_ = std::make_shared<Epoch>(++epochs_, std::move(members),
                                                        kAnswerFactor * options_.progress_seconds);
    progress_.emplace(options_.world, Now());

    mutex_.unlock();
    absl::StatusOr<Capabilities> offered = Connect(*epoch);
    absl::StatusOr<std::shared_ptr<Workload>> workload =
        offered.ok() ? start_(epoch, *std::move(offered)) : offered.status();
    if (!workload.ok()) epoch->Abort(workload.status()).IgnoreError();
    mutex_.lock();
    if (epoch->status().ok()) {
      workload_ = *std::move(workload);
      last_fault_ = absl::OkStatus();
      last_refusal_.clear();
      if (leaver_.empty()) SetState(v1::GROUP_STATE_READY);
      Log(LogLevel::kInfo, "group ready",
          {{"epoch", epoch->id()}, {"workers", int64_t{options_.world}}});
      mutex_.Await(absl::Condition(&has_ended));
    }
    if (stopping_) return;

    const bool was_planned = !std::exchange(leaver_, "").empty();
    last_fault_ = epoch->status();
    spares_wait_until_ = Now() + (was_planned ? kRejoinSeconds : options_.silence_seconds / 2);
    members_.clear();
    workload_.reset();
    epoch_.reset();
    SetState(v1::GROUP_STATE_FORMING);
    if (!was_planned) metrics_.restarts.Increment();
    Log(was_planned ? LogLevel::kInfo : LogLevel::kError, "group lost",
        {{"epoch", epoch->id()}, {"reason", last_fault_.message()}});
  }
}

absl::StatusOr<Capabilities> Group::Connect(Epoch& epoch) {
  const double deadline = Now() + options_.connect_seconds;
  const auto await_all = [&](auto MemberState::* step) {
    const absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(Await(
        mutex_,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          return std::ranges::all_of(members_, [&](const MemberState& s) { return !!(s.*step); });
        },
        [&] {
          if (Now() < deadline) return epoch.status();
          const absl::MutexLock blaming(mutex_);
          return epoch.Blame(Unconnected(), absl::StrCat("did not connect to the others within ",
                                                         options_.connect_seconds, " s"));
        }));
    return epoch.status();
  };

  rpc::JoinResponse order;
  order.set_epoch(epoch.id());
  Capabilities offered{.memory_bytes = epoch.member(0).hello().memory_bytes()};
  ASSIGN_OR_RETURN(offered.kernels, CommonKernels(epoch));
  *order.mutable_assign()->mutable_kernels() = ToMessages(offered.kernels);
  order.mutable_assign()->set_world(epoch.world());
  for (int rank = 0; rank < epoch.world(); ++rank) {
    const HostPort at{epoch.member(rank).host()};
    if (order.assign().remote_host().empty() || (!at.host.empty() && !at.IsLoopback()))
      order.mutable_assign()->set_remote_host(at.host);
  }
  for (int rank = 0; rank < epoch.world(); ++rank) {
    metrics_.ranks[rank].vendor_kernel_disabled.Set(
        epoch.member(rank).hello().vendor_kernel_disabled() ? 1 : 0);
    offered.memory_bytes =
        std::min(offered.memory_bytes, epoch.member(rank).hello().memory_bytes());
    order.mutable_assign()->set_rank(rank);
    epoch.member(rank).Send(order);
  }
  RETURN_IF_ERROR(await_all(&MemberState::opened));
  {
    const absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(epoch.status());  // If it is OK, no member has left.
    for (const MemberState& joined : members_) {
      order.mutable_form()->add_transport_addresses(joined.opened->transport_address());
      offered.shard_addresses.push_back(joined.opened->shard_address());
    }
  }
  if (std::ranges::count(offered.shard_addresses, "") > 0) offered.shard_addresses.clear();
  for (int rank = 0; rank < epoch.world(); ++rank) epoch.member(rank).Send(order);
  RETURN_IF_ERROR(await_all(&MemberState::connected));
  return offered;
}

void Group::Watch() {
  const absl::MutexLock lock(mutex_);
  for (double last = Now(), awake_since = last;
       !mutex_.AwaitWithTimeout(absl::Condition(&stopping_), absl::Seconds(kWatchSeconds));) {
    const double now = Now();
    // If this process was itself stopped for a while, it is not the workers that were silent.
    if (now - std::exchange(last, now) >
        std::min(options_.silence_seconds, options_.progress_seconds) / 2)
      awake_since = now;
    for (const MemberState& joined : members_) {
      if (now - std::max(joined.last_heard, awake_since) < options_.silence_seconds) continue;
      if (epoch_) {
        epoch_
            ->Blame({epoch_->RankOf(*joined.member)},
                    absl::StrCat("sent no heartbeat for ", options_.silence_seconds, " s"))
            .IgnoreError();
      }
      joined.member->Dismiss();
      if (joined.member->is_local()) options_.on_frozen(joined.member->hello());
    }
    if (epoch_) WatchEpoch(now, awake_since);
  }
}

void Group::WatchEpoch(double now, double awake_since) {
  const double seconds = options_.progress_seconds;
  if (const std::vector<int> stuck = progress_->StuckSince(now - seconds);
      !stuck.empty() && now - awake_since > seconds)
    epoch_->Blame(stuck, absl::StrCat("made no progress for ", seconds, " s")).IgnoreError();
  if (!leaver_.empty() && workload_.use_count() <= 1 && !(workload_ && workload_->HasPages()))
    epoch_->Abort(absl::UnavailableError(absl::StrCat(leaver_, " left"))).IgnoreError();
}

std::vector<int> Group::Unconnected() const {
  const bool all_open =
      std::ranges::all_of(members_, [](const MemberState& s) { return s.opened.has_value(); });
  std::vector<int> ranks;
  for (const MemberState& joined : members_) {
    if (all_open ? !joined.connected : !joined.opened)
      ranks.push_back(epoch_->RankOf(*joined.member));
  }
  return ranks;
}

void Group::SetState(v1::GroupState state) {
  if (state_ == v1::GROUP_STATE_DRAINING) return;
  state_ = state;
  metrics_.ready.Set(state == v1::GROUP_STATE_READY ? 1 : 0);
  options_.on_readiness(state == v1::GROUP_STATE_READY ? absl::OkStatus()
                                                       : absl::UnavailableError(WhyNotReady()));
}

std::string Group::WhyNotReady() const {
  if (state_ == v1::GROUP_STATE_DRAINING) return "the server is draining";
  if (!leaver_.empty()) return absl::StrCat("the group will form anew: ", leaver_, " is leaving");
  std::string why = absl::StrCat("the group is forming: ", members_.size(), " of ", options_.world,
                                 " workers have joined");
  if (epoch_) {
    const std::vector<int> ranks = Unconnected();
    if (!ranks.empty())
      absl::StrAppend(&why, ", and it waits for ", epoch_->Name(ranks), " to connect");
  } else {
    std::map<std::string_view, int> hosts;
    int local = 0;
    for (const MemberState& joined : members_) {
      ++hosts[joined.member->hello().host()];
      local += joined.member->is_local() ? 1 : 0;
    }
    if (!hosts.empty())
      absl::StrAppend(&why, " (", absl::StrJoin(hosts, ", ", absl::PairFormatter(": ")), ")");
    absl::StrAppend(&why, "; ", options_.local_workers - local, " local and ",
                    options_.world - options_.local_workers - (std::ssize(members_) - local),
                    " remote are missing");
  }
  if (!last_fault_.ok()) absl::StrAppend(&why, "; before that, ", last_fault_.message());
  if (!last_refusal_.empty()) absl::StrAppend(&why, "; it refused ", last_refusal_);
  return why;
}

Group::MemberState* Group::StateOf(const Member& member) {
  const auto joined =
      std::ranges::find(members_, &member, [](const MemberState& s) { return s.member.get(); });
  return joined == members_.end() ? nullptr : &*joined;
}

}  // namespace ringfold

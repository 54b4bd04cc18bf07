#include "server/coordinator/group.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "server/common/await.h"
#include "server/common/hardware_messages.h"
#include "server/coordinator/calibration.h"
#include "server/telemetry/log.h"

namespace ringfold {
namespace {

constexpr double kWatchSeconds = 0.25;
// A worker takes or gives a chunk at once, unless it is planning millions of sequences.
constexpr double kBlockedFactor = 5;  // Times GroupOptions::progress_seconds.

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

Group::Group(GroupOptions options, Metrics& metrics)
    : options_(std::move(options)), metrics_(metrics) {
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
  if (state_ == v1::GROUP_STATE_DRAINING)
    return absl::UnavailableError("the coordinator is stopping");
  const int64_t alike = std::ranges::count(seats_, member->is_local(),
                                           [](const Seat& s) { return s.member->is_local(); });
  const int room =
      member->is_local() ? options_.local_workers : options_.world - options_.local_workers;
  if (epoch_ || alike == room) return absl::UnavailableError("the group is full");
  seats_.push_back({member, Now()});
  std::ranges::stable_sort(seats_, {}, [](const Seat& seat) {
    return std::tuple<std::string_view, int>(seat.member->hello().host(),
                                             seat.member->hello().slot());
  });
  return absl::OkStatus();
}

void Group::Hear(const Member& member, const rpc::JoinRequest& news) {
  std::shared_ptr<Epoch> epoch;
  bool calibrating = false;
  {
    const absl::MutexLock lock(mutex_);
    Seat* seat = SeatOf(member);
    if (seat == nullptr) return;
    seat->last_heard = Now();
    if (news.has_heartbeat()) HearHeartbeat(*seat, news.heartbeat());
    if (!epoch_ || news.epoch() != epoch_->id()) return;
    if (news.has_opened()) seat->opened = news.opened();
    seat->connected |= news.has_connected();
    if (news.has_slice_done()) progress_->NoteProgress(seat->last_heard);
    epoch = epoch_;
    calibrating = !lease_;
  }
  const int rank = epoch->RankOf(member);
  if (news.has_failure())
    epoch->Blame({rank}, absl::StrCat("failed: ", news.failure())).IgnoreError();
  if (!news.has_slice_done()) return;
  // The metrics come first, so that they are current by the time the sequencer lets a reply go.
  const v1::RankUsage& usage =
      calibrating ? v1::RankUsage::default_instance() : news.slice_done().usage();
  metrics_.ranks[rank].compute.Increment(usage.compute_seconds());
  metrics_.ranks[rank].exposed_communication.Increment(usage.exposed_communication_seconds());
  metrics_.ranks[rank].sent_bytes.Increment(static_cast<double>(usage.sent_bytes()));
  metrics_.transport_bytes.Increment(static_cast<double>(usage.sent_bytes()));
  epoch->sequencer().OnSliceDone(rank, news.slice_done());
}

void Group::HearHeartbeat(Seat& seat, const rpc::Heartbeat& heartbeat) {
  seat.resident_bytes = heartbeat.resident_bytes();
  if (!epoch_) {
    if (heartbeat.leaving()) seat.member->Dismiss();
    return;
  }
  const int rank = epoch_->RankOf(*seat.member);
  progress_->Hear(rank, heartbeat.activity(),
                  heartbeat.has_slice() ? std::optional(heartbeat.slice()) : std::nullopt,
                  seat.last_heard);
  if (heartbeat.leaving() && leaver_.empty()) {
    leaver_ = epoch_->Name({rank});
    SetState(v1::GROUP_STATE_FORMING);
  }
}

void Group::Leave(const Member& member) {
  const absl::MutexLock lock(mutex_);
  if (SeatOf(member) == nullptr) return;
  if (epoch_) epoch_->Blame({epoch_->RankOf(member)}, "died or lost its connection").IgnoreError();
  std::erase_if(seats_, [&](const Seat& seat) { return seat.member.get() == &member; });
}

absl::StatusOr<std::shared_ptr<Group::Lease>> Group::Acquire() const {
  const absl::MutexLock lock(mutex_);
  if (state_ != v1::GROUP_STATE_READY) return absl::UnavailableError(WhyNotReady());
  return lease_;
}

void Group::Describe(v1::GetStatusResponse& status) const {
  const absl::MutexLock lock(mutex_);
  status.set_state(state_);
  if (state_ != v1::GROUP_STATE_READY) status.set_reason(WhyNotReady());
  status.set_version(kVersion);
  status.set_backend(options_.backend);
  status.set_world_size(options_.world);
  status.set_epoch(epochs_);
  if (rates_) *status.mutable_hardware() = ToMessage(lease_ ? lease_->hardware : *rates_);
  const Admission::Load load = lease_ ? lease_->admission.load() : Admission::Load{};
  status.set_direct(lease_ && !lease_->shard_addresses.empty());
  status.set_running_requests(load.running);
  status.set_waiting_requests(load.waiting);
  for (const Seat& seat : seats_) {
    v1::WorkerStatus& worker = *status.add_workers();
    worker.set_rank(status.workers_size() - 1);
    worker.set_host(seat.member->hello().host());
    worker.set_pid(seat.member->hello().pid());
    worker.set_device(seat.member->hello().device());
    worker.set_resident_bytes(seat.resident_bytes);
    worker.set_memory_limit_bytes(lease_ ? lease_->hardware.memory_bytes
                                         : seat.member->hello().memory_bytes());
    if (!lease_) continue;
    worker.set_reserved_bytes(load.reserved[worker.rank()]);
    worker.set_context_bytes(load.kept[worker.rank()]);
  }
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
    return stopping_ || std::ssize(seats_) == options_.world;
  };
  // However an epoch ends, its members are dismissed, and so one of them leaves.
  const auto has_ended = [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return stopping_ || std::ssize(seats_) < options_.world;
  };
  const absl::MutexLock lock(mutex_);
  while (true) {
    mutex_.Await(absl::Condition(&is_complete));
    if (stopping_) return;
    std::vector<std::shared_ptr<Member>> members;
    members.reserve(seats_.size());
    for (const Seat& seat : seats_) members.push_back(seat.member);
    const auto epoch = epoch_ = std::make_shared<Epoch>(++epochs_, std::move(members));
    progress_.emplace(options_.world, Now());

    mutex_.unlock();
    const absl::Status connected = Connect(*epoch);
    const absl::StatusOr<Hardware> hardware = connected.ok() ? FindHardware(*epoch) : connected;
    if (!hardware.ok()) epoch->Abort(hardware.status()).IgnoreError();
    mutex_.lock();
    if (epoch->status().ok()) {
      // NOLINTNEXTLINE(modernize-make-shared): an Admission cannot be moved.
      lease_.reset(new Lease{
          epoch, *hardware, {options_.world, hardware->memory_bytes, options_.max_waiting}});
      for (const Seat& seat : seats_)
        lease_->shard_addresses.push_back(seat.opened->shard_address());
      if (std::ranges::count(lease_->shard_addresses, "") > 0) lease_->shard_addresses.clear();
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
    seats_.clear();
    lease_.reset();
    epoch_.reset();
    SetState(v1::GROUP_STATE_FORMING);
    if (!was_planned) metrics_.restarts.Increment();
    Log(was_planned ? LogLevel::kInfo : LogLevel::kError, "group lost",
        {{"epoch", epoch->id()}, {"reason", last_fault_.message()}});
  }
}

absl::Status Group::Connect(Epoch& epoch) {
  const double deadline = Now() + options_.connect_seconds;
  const auto await_all = [&](auto Seat::* step) {
    const absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(Await(
        mutex_,
        [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
          return std::ranges::all_of(seats_, [&](const Seat& s) { return !!(s.*step); });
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
  ASSIGN_OR_RETURN(const std::vector<KernelTraits> kernels, CommonKernels(epoch));
  *order.mutable_assign()->mutable_kernels() = ToMessages(kernels);
  order.mutable_assign()->set_world(epoch.world());
  for (int rank = 0; rank < epoch.world(); ++rank) {
    metrics_.ranks[rank].vendor_kernel_disabled.Set(
        epoch.member(rank).hello().vendor_kernel_disabled() ? 1 : 0);
    order.mutable_assign()->set_rank(rank);
    epoch.member(rank).Send(order);
  }
  RETURN_IF_ERROR(await_all(&Seat::opened));
  {
    const absl::MutexLock lock(mutex_);
    RETURN_IF_ERROR(epoch.status());  // If it is OK, no seat has been given up.
    for (const Seat& seat : seats_)
      order.mutable_form()->add_transport_addresses(seat.opened->transport_address());
  }
  for (int rank = 0; rank < epoch.world(); ++rank) epoch.member(rank).Send(order);
  return await_all(&Seat::connected);
}

absl::StatusOr<Hardware> Group::FindHardware(Epoch& epoch) {
  absl::ReleasableMutexLock reading(mutex_);
  const bool is_known = rates_ || !options_.measure_hardware;
  Hardware hardware = rates_.value_or(options_.hardware);
  reading.Release();
  ASSIGN_OR_RETURN(hardware.kernels, CommonKernels(epoch));
  if (!is_known) {
    ASSIGN_OR_RETURN(hardware, Calibrate(epoch, hardware));
  }
  const absl::MutexLock lock(mutex_);
  rates_ = hardware;
  for (int rank = 0; rank < epoch.world(); ++rank) {
    const int64_t limit = epoch.member(rank).hello().memory_bytes();
    if (hardware.memory_bytes == 0 || limit < hardware.memory_bytes) hardware.memory_bytes = limit;
  }
  return hardware;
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
    for (const Seat& seat : seats_) {
      if (now - std::max(seat.last_heard, awake_since) < options_.silence_seconds) continue;
      if (epoch_) {
        epoch_
            ->Blame({epoch_->RankOf(*seat.member)},
                    absl::StrCat("sent no heartbeat for ", options_.silence_seconds, " s"))
            .IgnoreError();
      }
      seat.member->Dismiss();
      if (seat.member->is_local()) options_.on_frozen(seat.member->hello());
    }
    if (epoch_) WatchEpoch(now, awake_since);
  }
}

void Group::WatchEpoch(double now, double awake_since) {
  const auto blame = [&](const std::vector<int>& ranks, std::string_view what, double seconds) {
    if (!ranks.empty() && now - awake_since > seconds)
      epoch_->Blame(ranks, absl::StrCat(what, " for ", seconds, " s")).IgnoreError();
  };
  blame(progress_->StuckSince(now - options_.progress_seconds), "made no progress",
        options_.progress_seconds);
  const double longest_block = kBlockedFactor * options_.progress_seconds;
  for (int rank = 0; rank < epoch_->world(); ++rank) {
    if (epoch_->member(rank).BlockedSince() < now - longest_block)
      blame({rank}, "took and gave no data", longest_block);
  }
  if (!leaver_.empty() && lease_.use_count() <= 1)
    epoch_->Abort(absl::UnavailableError(absl::StrCat(leaver_, " left"))).IgnoreError();
}

std::vector<int> Group::Unconnected() const {
  const bool all_open =
      std::ranges::all_of(seats_, [](const Seat& s) { return s.opened.has_value(); });
  std::vector<int> ranks;
  for (const Seat& seat : seats_) {
    if (all_open ? !seat.connected : !seat.opened) ranks.push_back(epoch_->RankOf(*seat.member));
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
  std::string why = absl::StrCat("the group is forming: ", seats_.size(), " of ", options_.world,
                                 " workers have joined");
  if (epoch_) {
    const std::vector<int> ranks = Unconnected();
    if (!ranks.empty())
      absl::StrAppend(&why, ", and it waits for ", epoch_->Name(ranks), " to connect");
  } else {
    std::map<std::string_view, int> hosts;
    int local = 0;
    for (const Seat& seat : seats_) {
      ++hosts[seat.member->hello().host()];
      local += seat.member->is_local() ? 1 : 0;
    }
    if (!hosts.empty())
      absl::StrAppend(&why, " (", absl::StrJoin(hosts, ", ", absl::PairFormatter(": ")), ")");
    absl::StrAppend(&why, "; ", options_.local_workers - local, " local and ",
                    options_.world - options_.local_workers - (std::ssize(seats_) - local),
                    " remote are missing");
  }
  if (!last_fault_.ok()) absl::StrAppend(&why, "; before that, ", last_fault_.message());
  if (!last_refusal_.empty()) absl::StrAppend(&why, "; it refused ", last_refusal_);
  return why;
}

Group::Seat* Group::SeatOf(const Member& member) {
  const auto seat =
      std::ranges::find(seats_, &member, [](const Seat& s) { return s.member.get(); });
  return seat == seats_.end() ? nullptr : &*seat;
}

}  // namespace ringfold

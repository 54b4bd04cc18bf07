#include "engine/transport/nccl_transport.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <thread>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "kernels/cuda/driver/cuda_stream.h"

namespace ringfold::cuda {
namespace {

// Transfers run as kernels. This leaves nearly all the multiprocessors to attention.
constexpr int kMostBlocks = 16;
// NCCL shows nothing of a transfer until it is over, so one counts as advancing for as long as it
// would take at this many bytes a second.
constexpr double kSlowestLink = 200e6;
constexpr absl::Duration kAbortDeadline = absl::Seconds(20);

struct GroupCall {
  std::vector<Transport::Message> sends, receives;
};

// Up to version 2.29.6, NCCL cuts a large group call into several kernels, each of which starts
// again with the first peer. Two ranks that cut at different places then wait for different
// messages, for ever. So the i-th call has only the i-th message of each pair.
std::vector<GroupCall> ToGroupCalls(const GroupCall& all) {
  std::vector<GroupCall> calls;
  for (const auto side : {&GroupCall::sends, &GroupCall::receives}) {
    absl::flat_hash_map<int, size_t> counts;
    for (const Transport::Message& message : all.*side) {
      const size_t index = counts[message.peer]++;
      if (index == calls.size()) calls.emplace_back();
      (calls[index].*side).push_back(message);
    }
  }
  return calls;
}

// The communicator is non-blocking, since only such a one can be aborted safely, and that only
// while no other thread is inside NCCL. So every call returns promptly, and is made under one
// mutex.
class NcclTransport final : public Transport {
 public:
  NcclTransport(const NcclApi& api, Gpu gpu, const NcclOptions& options)
      : api_(api), gpu_(std::move(gpu)), options_(options) {}

  ~NcclTransport() override {
    Abort();
    if (monitor_.joinable()) monitor_.join();
    if (aborter_.joinable()) aborter_.join();
  }

  absl::Status Open() {
    RETURN_IF_ERROR(gpu_.MakeCurrent());
    if (options_.is_root) {
      ncclUniqueId id;
      RETURN_IF_ERROR(Check(api_.ncclGetUniqueId(&id), "to make an id"));
      address_.assign(id.internal, sizeof(id.internal));
    }
    monitor_ = std::thread(&NcclTransport::Monitor, this);
    return absl::OkStatus();
  }

  std::string address() const override { return address_; }

  absl::Status Connect(uint64_t /*epoch*/, int rank,
                       std::span<const std::string> addresses) override {
    ncclUniqueId id;  // Each epoch has a new one.
    const auto root = std::ranges::find(addresses, sizeof(id.internal), &std::string::size);
    if (root == addresses.end()) return absl::InternalError("no rank has made an id for NCCL");
    std::memcpy(id.internal, root->data(), sizeof(id.internal));
    RETURN_IF_ERROR(gpu_.MakeCurrent());
    return Complete("to connect", options_.connect_seconds, [&] {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      config.maxCTAs = kMostBlocks;
      config.cgaClusterSize = 0;  // A cluster would wait for several free multiprocessors at once.
      return api_.ncclCommInitRankConfig(&communicator_, static_cast<int>(addresses.size()), id,
                                         rank, &config);
    });
  }

  void Exchange(Stream& stream, std::vector<Message> sends,
                std::vector<Message> receives) override {
    // Nothing may ask about a caller's stream, which may be capturing.
    const std::shared_ptr<Pending> pending =
        stream.is_callers() ? nullptr : Watch(stream, sends, receives);
    static_cast<GpuStream&>(stream).FailWith(is_broken_);
    if (!pending) has_callers_streams_ = true;
    stream.Launch([this, pending, handle = static_cast<GpuStream&>(stream).handle(),
                   calls = ToGroupCalls({std::move(sends), std::move(receives)})] {
      // A transfer is on the stream, and the next event may be recorded, only once it is complete.
      for (const GroupCall& call : calls) {
        RETURN_IF_ERROR(Complete("to start an exchange", options_.exchange_seconds, [&] {
          if (pending && &call == calls.data()) pending_.push_back(pending);
          return Start(call, handle);
        }));
      }
      return absl::OkStatus();
    });
    if (!pending) return;
    stream.Notify([this, pending](const absl::Status&) {
      const absl::MutexLock lock(mutex_);
      std::erase(pending_, pending);
    });
  }

  int64_t activity() const override { return activity_; }

  void Abort() override {
    const absl::MutexLock lock(mutex_);
    Break(absl::AbortedError("the transport was aborted"));
  }

 private:
  // An exchange that has been given to NCCL and is not known to be over.
  struct Pending {
    Stream* stream;
    std::shared_ptr<const Event> begin;
    double longest_seconds = 0;
    double due = 0;  // Once it has begun.
  };

  static std::shared_ptr<Pending> Watch(Stream& stream, std::span<const Message> sends,
                                        std::span<const Message> receives) {
    auto pending = std::make_shared<Pending>(&stream, stream.Record());
    for (const auto messages : {sends, receives}) {
      for (const Message& m : messages)
        pending->longest_seconds += static_cast<double>(m.bytes.size()) / kSlowestLink;
    }
    return pending;
  }

  static bool IsWell(ncclResult_t result) {
    return result == ncclSuccess || result == ncclInProgress;
  }

  absl::Status Check(ncclResult_t result, std::string_view doing) const {
    if (IsWell(result)) return absl::OkStatus();
    const std::string_view reason = api_.ncclGetLastError(communicator_);
    return absl::UnavailableError(absl::StrCat("NCCL failed ", doing, ": ",
                                               api_.ncclGetErrorString(result),
                                               reason.empty() ? "" : ": ", reason));
  }

  ncclResult_t Start(const GroupCall& call, CUstream stream) const {
    ncclResult_t result = api_.ncclGroupStart();
    if (result != ncclSuccess) return result;
    const auto note = [&](ncclResult_t next) { result = IsWell(result) ? next : result; };
    for (const Message& m : call.sends)
      note(api_.ncclSend(m.bytes.data(), m.bytes.size(), ncclUint8, m.peer, communicator_, stream));
    for (const Message& m : call.receives)
      note(api_.ncclRecv(m.bytes.data(), m.bytes.size(), ncclUint8, m.peer, communicator_, stream));
    note(api_.ncclGroupEnd());
    return result;
  }

  ncclResult_t State() const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t asked = api_.ncclCommGetAsyncError(communicator_, &state);
    return asked == ncclSuccess ? state : asked;
  }

  // Starts something, and polls until the communicator has done it.
  template <typename Start>
  absl::Status Complete(std::string_view doing, double seconds, Start start) {
    const double deadline = Now() + seconds;
    const absl::MutexLock lock(mutex_);
    if (!failure_.ok()) return failure_;
    Break(Check(start(), doing));
    while (failure_.ok()) {
      const ncclResult_t state = State();
      if (state == ncclSuccess) break;
      Break(Check(state, doing));
      if (Now() > deadline)
        Break(
            absl::UnavailableError(absl::StrCat("NCCL failed ", doing, " within ", seconds, " s")));
      ++activity_;  // A pair's first exchange connects it, which can take long.
      mutex_.AwaitWithTimeout(absl::Condition(this, &NcclTransport::IsBroken),
                              absl::Microseconds(50));
    }
    return failure_;
  }

  bool IsBroken() const { return !failure_.ok(); }

  // Does nothing for OK. The streams fail before the abort lets their kernels end, so that nobody
  // takes a transfer that was cut short for a good one.
  void Break(const absl::Status& reason) {
    if (reason.ok() || IsBroken()) return;
    failure_ = reason;
    *is_broken_ = true;
    for (const auto& pending : pending_) pending->stream->Fail(reason);
    if (communicator_ == nullptr) return;
    const auto aborted = std::make_shared<absl::Notification>();
    aborter_ = std::thread([this, aborted, communicator = std::exchange(communicator_, nullptr)] {
      gpu_.MakeCurrent().IgnoreError();
      api_.ncclCommAbort(communicator);
      aborted->Notify();
    });
    if (!options_.exits_if_abort_hangs || aborted->WaitForNotificationWithTimeout(kAbortDeadline))
      return;
    std::fputs("ringfold: ncclCommAbort hangs, so the worker exits\n", stderr);
    std::_Exit(EXIT_FAILURE);
  }

  void Monitor() {
    gpu_.MakeCurrent().IgnoreError();
    const absl::MutexLock lock(mutex_);
    while (!mutex_.AwaitWithTimeout(absl::Condition(this, &NcclTransport::IsBroken),
                                    absl::Milliseconds(20))) {
      if (!pending_.empty() || has_callers_streams_) Break(Check(State(), "in an exchange"));
      if (pending_.empty()) continue;
      const std::shared_ptr<Pending> oldest = pending_.front();
      if (oldest->due == 0) {
        mutex_.unlock();  // The driver can block, and Abort must not wait for it.
        if (oldest->begin->reached()) oldest->due = Now() + oldest->longest_seconds;
        mutex_.lock();
      } else if (Now() < oldest->due) {
        ++activity_;
      } else if (Now() > oldest->due + options_.exchange_seconds) {
        Break(absl::UnavailableError(
            absl::StrCat("NCCL did not end an exchange within ", options_.exchange_seconds, " s")));
      }
    }
  }

  const NcclApi api_;
  const Gpu gpu_;
  const NcclOptions options_;
  std::string address_;
  std::atomic<int64_t> activity_ = 0;
  std::atomic<bool> has_callers_streams_ = false;
  const std::shared_ptr<std::atomic<bool>> is_broken_ = std::make_shared<std::atomic<bool>>();

  absl::Mutex mutex_;  // Guards all below, and every call into NCCL.
  ncclComm_t communicator_ = nullptr;
  absl::Status failure_;
  std::deque<std::shared_ptr<Pending>> pending_;
  std::thread monitor_, aborter_;
};

}  // namespace

absl::StatusOr<NcclApi> LoadNccl() { return LoadTable<NcclApi>("libnccl.so.2"); }

std::string NcclVersion(const NcclApi& api) {
  int code = 0;
  api.ncclGetVersion(&code);
  return absl::StrCat(code / 10000, ".", code / 100 % 100, ".", code % 100);
}

void SetNcclDefaults() {
  setenv("NCCL_NVLS_ENABLE", "0", /*replace=*/0);
  // NVLink between hosts stops the group from forming where there is no IMEX channel.
  if (!std::filesystem::exists("/dev/nvidia-caps-imex-channels"))
    setenv("NCCL_MNNVL_ENABLE", "0", /*replace=*/0);
}

constexpr char kInterfaceVariable[] = "NCCL_SOCKET_IFNAME";

NcclInterface::NcclInterface() : is_ours_(std::getenv(kInterfaceVariable) == nullptr) {
  Choose("lo");
}

void NcclInterface::Choose(const std::string& name) const {
  // Without the sign, NCCL takes the name for a prefix.
  if (is_ours_) setenv(kInterfaceVariable, ("=" + name).c_str(), /*replace=*/1);
}

absl::StatusOr<std::unique_ptr<Transport>> CreateNcclTransport(const NcclApi& api, const Gpu& gpu,
                                                               const NcclOptions& options) {
  auto transport = std::make_unique<NcclTransport>(api, gpu, options);
  RETURN_IF_ERROR(transport->Open());
  return transport;
}

}  // namespace ringfold::cuda

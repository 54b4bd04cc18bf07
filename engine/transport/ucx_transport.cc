#include "engine/transport/ucx_transport.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <thread>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "engine/base/dynamic_library.h"
#include "engine/base/status.h"
#include "engine/transport/listener_guard.h"

namespace ringfold {
namespace {

// clang-format off
#define RINGFOLD_UCX_FUNCTIONS(F) \
  F(ucp_cleanup) F(ucp_config_modify) F(ucp_config_read) \
  F(ucp_config_release) F(ucp_ep_close_nbx) F(ucp_ep_create) \
  F(ucp_init_version) F(ucp_request_cancel) F(ucp_request_check_status) \
  F(ucp_request_free) F(ucp_tag_recv_nbx) F(ucp_tag_send_nbx) F(ucp_tag_send_sync_nbx) \
  F(ucp_worker_arm) F(ucp_worker_create) F(ucp_worker_destroy) \
  F(ucp_worker_get_efd) F(ucp_worker_progress) F(ucp_worker_query) \
  F(ucp_worker_release_address) F(ucs_status_string)
// clang-format on

struct UcxApi {
  RINGFOLD_FUNCTION_TABLE(RINGFOLD_UCX_FUNCTIONS)
};

// Only ranks with peers load UCX. As it loads it takes over signals and, by default, spends some
// tenths of a second patching the memory allocator; a client or a coordinator has no use for
// either.
const absl::StatusOr<UcxApi>& LoadUcx() {
  static const absl::NoDestructor<absl::StatusOr<UcxApi>> api(LoadTable<UcxApi>("libucp.so.0"));
  return *api;
}

const UcxApi& Ucx() { return *LoadUcx(); }

absl::Status Check(ucs_status_t status, std::string_view doing) {
  if (status == UCS_OK) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("UCX failed ", doing, ": ", Ucx().ucs_status_string(status)));
}

// Each address follows its length, and a length of 0 ends the list.
std::string Pack(const std::set<IpAddress>& addresses) {
  std::string packed;
  for (const IpAddress& address : addresses) packed += static_cast<char>(address.size()) + address;
  return packed + '\0';
}

std::set<IpAddress> Unpack(std::string_view& packed) {
  std::set<IpAddress> addresses;
  while (!packed.empty()) {
    const std::string_view address = packed.substr(1, static_cast<unsigned char>(packed[0]));
    packed.remove_prefix(1 + address.size());
    if (address.empty()) break;
    addresses.emplace(address);
  }
  return addresses;
}

// The thread of an exchange drives UCX itself, which saves a short one two wake-ups. UCX owes its
// peers replies between exchanges too, so a *tender* thread then takes over, and sleeps when idle.
class UcxTransport final : public Transport {
 public:
  ~UcxTransport() override {
    if (thread_.joinable()) {
      Abort();
      closing_ = true;
      eventfd_write(tender_wake_fd_, 1);
      thread_.join();
      CloseEndpoints();
    }
    if (worker_ != nullptr) Ucx().ucp_worker_destroy(worker_);
    if (context_ != nullptr) Ucx().ucp_cleanup(context_);
    for (const int fd : {abort_fd_, tender_wake_fd_, tender_fd_}) {
      if (fd >= 0) close(fd);
    }
  }

  absl::Status Open(const UcxOptions& options) {
    ucp_config_t* config = nullptr;
    RETURN_IF_ERROR(
        Check(Ucx().ucp_config_read(nullptr, nullptr, &config), "to read its settings"));
    const absl::Cleanup release = [config] { Ucx().ucp_config_release(config); };
    // Without this, asking for peer failures to be reported rules out shared memory.
    RETURN_IF_ERROR(
        Check(Ucx().ucp_config_modify(config, "MM_ERROR_HANDLING", "y"), "to take a setting"));
    if (!options.interface.empty() && std::getenv("UCX_NET_DEVICES") == nullptr) {
      RETURN_IF_ERROR(
          Check(Ucx().ucp_config_modify(config, "NET_DEVICES", options.interface.c_str()),
                "to take a setting"));
    }
    const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                              .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    RETURN_IF_ERROR(
        Check(Ucx().ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context_),
              "to start"));
    const ucp_worker_params_t worker_params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                            .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    RETURN_IF_ERROR(
        Check(Ucx().ucp_worker_create(context_, &worker_params, &worker_), "to start a worker"));
    RETURN_IF_ERROR(Check(Ucx().ucp_worker_get_efd(worker_, &event_fd_), "to give a descriptor"));

    ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    RETURN_IF_ERROR(Check(Ucx().ucp_worker_query(worker_, &attributes), "to give its address"));
    const std::string own(reinterpret_cast<const char*>(attributes.address),
                          attributes.address_length);
    Ucx().ucp_worker_release_address(worker_, attributes.address);
    guard_.Take(own);
    is_on_loopback_ = options.interface == "lo";
    if (getentropy(&secret_, sizeof(secret_)) != 0)
      return absl::ErrnoToStatus(errno, "cannot get random bytes");
    address_ = Pack(guard_.addresses()) +
               std::string(reinterpret_cast<const char*>(&secret_), sizeof(secret_)) + own;

    abort_fd_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    tender_wake_fd_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    tender_fd_ = epoll_create1(EPOLL_CLOEXEC);
    if (std::min({abort_fd_, tender_wake_fd_, tender_fd_}) < 0 ||
        !Subscribe(EPOLL_CTL_ADD, tender_wake_fd_, EPOLLIN) ||
        !Subscribe(EPOLL_CTL_ADD, event_fd_, 0))
      return absl::ErrnoToStatus(errno, "cannot make the descriptors that UCX is waited on by");
    thread_ = std::thread(&UcxTransport::Tend, this);
    return absl::OkStatus();
  }

  std::string address() const override { return address_; }

  absl::Status Connect(uint64_t epoch, int rank, std::span<const std::string> addresses) override {
    return Drive([&]() -> absl::Status {
      epoch_ = epoch;
      rank_ = rank;
      peers_.resize(addresses.size());
      std::vector<std::string_view> workers(addresses.begin(), addresses.end());
      for (size_t peer = 0; peer < workers.size(); ++peer) {
        members_.merge(Unpack(workers[peer]));
        workers[peer].remove_prefix(
            workers[peer].copy(reinterpret_cast<char*>(&peers_[peer].secret), sizeof(secret_)));
      }
      stage_ = Stage::kGreeting;
      for (int peer = 0; peer < std::ssize(addresses); ++peer) {
        if (peer == rank) continue;
        peers_[peer].transport = this;
        const ucp_ep_params_t params{
            .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER,
            .address = reinterpret_cast<const ucp_address_t*>(workers[peer].data()),
            .err_mode = UCP_ERR_HANDLING_MODE_PEER,
            .err_handler = {OnPeerFailure, &peers_[peer]}};
        RETURN_IF_ERROR(Check(Ucx().ucp_ep_create(worker_, &params, &peers_[peer].endpoint),
                              absl::StrCat("to reach rank ", peer)));
      }
      // After the first round this rank has its connections, and after the second all have theirs.
      absl::Status greeted = GreetAll();
      if (greeted.ok()) greeted = GreetAll();
      // A group on one host also runs on a kernel that cannot do this.
      if (absl::Status sealed = guard_.Seal(); !sealed.ok() && !is_on_loopback_) return sealed;
      RETURN_IF_ERROR(greeted);
      RETURN_IF_ERROR(guard_.CheckSealed(members_));
      stage_ = Stage::kSealed;
      return absl::OkStatus();
    });
  }

  void Exchange(Stream& stream, std::vector<Message> sends,
                std::vector<Message> receives) override {
    stream.Launch([this, sends = std::move(sends), receives = std::move(receives)] {
      return Drive([&] { return Transfer(sends, receives); });
    });
  }

  int64_t activity() const override { return activity_; }

  void Abort() override {
    aborted_ = true;
    eventfd_write(abort_fd_, 1);
  }

 private:
  enum class Stage : uint8_t { kUnconnected, kGreeting, kSealed };

  struct Peer {
    UcxTransport* transport = nullptr;
    ucp_ep_h endpoint = nullptr;
    uint64_t secret = 0;
    uint32_t sent = 0, received = 0;
  };

  struct Operation {
    UcxTransport* transport = nullptr;
    const Message* message = nullptr;
    void* request = nullptr;  // Null once it is over.
  };

  // A message of a past epoch, out of its turn or without the receiver's secret matches nothing.
  ucp_tag_t Tag(int sender, uint32_t count, uint64_t secret) const {
    return (epoch_ << 48 | static_cast<uint64_t>(sender) << 32 | count) ^ secret;
  }

  // A send that waits for its answer makes UCX finish wiring the pair up.
  absl::Status GreetAll() {
    std::vector<std::byte> bytes(peers_.size());
    std::vector<Message> sends, receives;
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer == rank_) continue;
      sends.push_back({peer, {&bytes[rank_], 1}});
      receives.push_back({peer, {&bytes[peer], 1}});
    }
    return Transfer(sends, receives, Ucx().ucp_tag_send_sync_nbx);
  }

  absl::Status Transfer(std::span<const Message> sends, std::span<const Message> receives,
                        decltype(&ucp_tag_send_nbx) send = Ucx().ucp_tag_send_nbx) {
    std::vector<Operation> operations;
    operations.reserve(sends.size() + receives.size());  // UCX keeps pointers to them.
    ucp_request_param_t param{.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                              UCP_OP_ATTR_FIELD_USER_DATA |
                                              UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    param.cb.recv = [](void* request, ucs_status_t status, const ucp_tag_recv_info_t* info,
                       void* data) {
      auto& operation = *static_cast<Operation*>(data);
      const bool is_short = status == UCS_OK && info->length != operation.message->bytes.size();
      End(operation, request, is_short ? UCS_ERR_MESSAGE_TRUNCATED : status);
    };
    for (const Message& message : receives) {
      Post(operations.emplace_back(this, &message), param, [&] {
        return Ucx().ucp_tag_recv_nbx(worker_, message.bytes.data(), message.bytes.size(),
                                      Tag(message.peer, peers_[message.peer].received++, secret_),
                                      ~ucp_tag_t{0}, &param);
      });
    }
    param.cb.send = [](void* request, ucs_status_t status, void* data) {
      End(*static_cast<Operation*>(data), request, status);
    };
    for (const Message& message : sends) {
      Peer& peer = peers_[message.peer];
      Post(operations.emplace_back(this, &message), param, [&] {
        return send(peer.endpoint, message.bytes.data(), message.bytes.size(),
                    Tag(rank_, peer.sent++, peer.secret), &param);
      });
    }

    ProgressUntil([&] { return pending_ == 0 || !Health().ok(); });
    if (pending_ > 0) {
      // UCX may touch the buffers until each operation has ended. A receive outlives its sender
      // unless it is cancelled, and a send ends only when its endpoint closes.
      for (const Operation& operation : std::span(operations).first(receives.size())) {
        if (operation.request != nullptr) Ucx().ucp_request_cancel(worker_, operation.request);
      }
      CloseEndpoints();
      ProgressUntil([&] { return pending_ == 0; });
    }
    return Health();
  }

  // The callback may come before `start` returns.
  void Post(Operation& operation, ucp_request_param_t& param,
            absl::FunctionRef<ucs_status_ptr_t()> start) {
    if (!Health().ok()) return;
    param.user_data = &operation;
    ++pending_;
    ucs_status_ptr_t request = start();
    if (!UCS_PTR_IS_PTR(request)) {
      End(operation, nullptr, UCS_PTR_STATUS(request));
    } else if (operation.message != nullptr) {
      operation.request = request;
    }
  }

  static void End(Operation& operation, void* request, ucs_status_t status) {
    UcxTransport& self = *operation.transport;
    if (status != UCS_OK)
      self.failure_.Update(
          Check(status, absl::StrCat("to exchange with rank ", operation.message->peer)));
    --self.pending_;
    operation = {};
    if (request != nullptr) Ucx().ucp_request_free(request);
  }

  static void OnPeerFailure(void* data, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    auto* peer = static_cast<Peer*>(data);
    UcxTransport& self = *peer->transport;
    self.failure_.Update(
        Check(status, absl::StrCat("to stay in touch with rank ", peer - self.peers_.data())));
  }

  absl::Status Health() {
    if (aborted_) failure_.Update(absl::AbortedError("the transport was aborted"));
    return failure_;
  }

  void CloseEndpoints() {
    const ucp_request_param_t param{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                    .flags = UCP_EP_CLOSE_FLAG_FORCE};
    for (Peer& peer : peers_) {
      if (peer.endpoint == nullptr) continue;
      ucs_status_ptr_t request =
          Ucx().ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &param);
      if (!UCS_PTR_IS_PTR(request)) continue;
      ProgressUntil([&] { return Ucx().ucp_request_check_status(request) != UCS_INPROGRESS; });
      Ucx().ucp_request_free(request);
    }
  }

  // UCX reads its sockets only as it progresses. A stranger's is emptied first, and fails the
  // group. One may be accepted just after, but UCX's first read of it takes only a fixed greeting.
  bool Progress() {
    if (stage_ == Stage::kGreeting) failure_.Update(guard_.ExpelStrangers(members_));
    return Ucx().ucp_worker_progress(worker_) > 0;
  }

  // It cannot be armed while a peer's queue is full. Spinning then would take the processor from
  // the kernels, or from that very peer, so the thread naps.
  bool Arm() { return Ucx().ucp_worker_arm(worker_) == UCS_OK; }
  static constexpr timespec kNap{.tv_nsec = 50'000};

  void ProgressUntil(absl::FunctionRef<bool()> condition) {
    while (!condition()) {
      if (Progress()) {
        if (pending_ > 0) ++activity_;
        continue;
      }
      if (condition()) return;  // Progress can end an operation and yet report that it did nothing.
      const bool armed = Arm();
      std::array<pollfd, 2> fds = {{{armed ? event_fd_ : -1, POLLIN, 0}, {abort_fd_, POLLIN, 0}}};
      eventfd_t count = 0;
      if (ppoll(fds.data(), fds.size(), armed ? nullptr : &kNap, nullptr) > 0 &&
          fds[1].revents != 0)
        eventfd_read(abort_fd_, &count);
    }
  }

  bool Subscribe(int operation, int fd, uint32_t events) const {
    epoll_event event{.events = events};
    return epoll_ctl(tender_fd_, operation, fd, &event) == 0;
  }

  // Calls `run`, which leaves UCX connected or connecting. The tender sleeps meanwhile.
  absl::Status Drive(absl::FunctionRef<absl::Status()> run) {
    const absl::MutexLock lock(driving_);
    Subscribe(EPOLL_CTL_MOD, event_fd_, 0);
    absl::Status status = run();
    if (Progress() || !Arm()) eventfd_write(tender_wake_fd_, 1);
    Subscribe(EPOLL_CTL_MOD, event_fd_, EPOLLIN);
    return status;
  }

  // Nothing wakes it before the first Drive, but the destructor.
  void Tend() {
    pthread_setname_np(pthread_self(), "ucx");
    for (bool armed = true;;) {
      pollfd events{armed ? tender_fd_ : -1, POLLIN, 0};
      if (ppoll(&events, 1, armed ? nullptr : &kNap, nullptr) < 0) continue;
      eventfd_t count = 0;
      eventfd_read(tender_wake_fd_, &count);
      if (closing_) return;
      const absl::MutexLock lock(driving_);
      while (Progress()) {
      }
      armed = Arm();
    }
  }

  ListenerGuard guard_;
  bool is_on_loopback_ = false;
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  int event_fd_ = -1;  // UCX's.
  int abort_fd_ = -1, tender_wake_fd_ = -1;
  int tender_fd_ = -1;   // An epoll set of the last and, between exchanges, of UCX's.
  uint64_t secret_ = 0;  // It is in the address, which only members are given.
  std::string address_;

  absl::Mutex driving_;  // Guards UCX, and these.
  Stage stage_ = Stage::kUnconnected;
  std::set<IpAddress> members_;
  uint64_t epoch_ = 0;
  int rank_ = 0;
  std::vector<Peer> peers_;
  int64_t pending_ = 0;
  absl::Status failure_;

  std::atomic<int64_t> activity_ = 0;
  std::atomic<bool> aborted_ = false, closing_ = false;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> CreateUcxTransport(const UcxOptions& options) {
  RETURN_IF_ERROR(LoadUcx().status());
  auto transport = std::make_unique<UcxTransport>();
  RETURN_IF_ERROR(transport->Open(options));
  return transport;
}

std::vector<const char*> SetUcxDefaults() {
  constexpr std::pair<const char*, const char*> kDefaults[] = {
      {"UCX_DEBUG_SIGNO", "0"},   // Leave SIGHUP alone.
      {"UCX_ERROR_SIGNALS", ""},  // And SIGSEGV, SIGBUS, SIGILL and SIGFPE.
      // The allocator's patches serve a cache of RDMA registrations, which never hits here: each
      // request maps its workspace anew.
      {"UCX_MEM_EVENTS", "n"},
      {"UCX_RCACHE_ENABLE", "n"},
      // Shared memory moves data through a queue. Larger segments wake the two ends less often.
      // From 64K on, their length overflows its field and messages are cut short.
      {"UCX_MM_SEG_SIZE", "60K"},
      {"UCX_MM_FIFO_SIZE", "64"},
      {"UCX_MM_RX_BUFS_GROW", "128"},
  };
  std::vector<const char*> names;
  for (const auto& [name, value] : kDefaults) {
    if (std::getenv(name) == nullptr) setenv(names.emplace_back(name), value, /*replace=*/0);
  }
  return names;
}

}  // namespace ringfold

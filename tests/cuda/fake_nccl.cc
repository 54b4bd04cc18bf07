#include <cstring>
#include <memory>
#include <tuple>
#include <utility>

#include "gtest/gtest.h"
#include "tests/cuda/fake_world.h"

namespace ringfold::cuda::fake {
namespace {

constexpr int kWorksPerKernel = 3;  // Far fewer than NCCL has, so that small tests fill a kernel.

struct Message {
  bool is_send;
  int peer;
  void* data;
  size_t bytes;
};

struct Communicator;

// One group call, or one of the kernels that it becomes.
struct Transfer {
  std::shared_ptr<Communicator> communicator;
  CUstream stream = nullptr;
  std::vector<Message> messages;
  bool posted = false;
  size_t matched = 0;
};

struct Clique {
  int joined = 0;
  // By sender, receiver, and whether they are sends. There are no tags: they match in order.
  std::map<std::tuple<int, int, bool>, std::deque<std::pair<Message, std::shared_ptr<Transfer>>>>
      posted;
};

struct Communicator {
  std::shared_ptr<Clique> clique;
  int rank = 0, size = 0;
  int polls_left = 0;
  std::shared_ptr<Transfer> owed;
  ncclResult_t error = ncclSuccess;
  bool aborted = false;
};

std::map<int, std::shared_ptr<Clique>> cliques;  // By id.
thread_local std::shared_ptr<Transfer> open_group;

std::shared_ptr<Communicator>& From(ncclComm_t handle) {
  return *reinterpret_cast<std::shared_ptr<Communicator>*>(handle);
}

void Post(const std::shared_ptr<Transfer>& transfer, const Message& message) {
  const Communicator& self = *transfer->communicator;
  const int from = message.is_send ? self.rank : message.peer,
            to = message.is_send ? message.peer : self.rank;
  auto& others = self.clique->posted[{from, to, !message.is_send}];
  if (others.empty()) {
    self.clique->posted[{from, to, message.is_send}].emplace_back(message, transfer);
    return;
  }
  const auto [other, others_transfer] = others.front();
  if (others_transfer->communicator->aborted) return;  // A dead peer raises no error.
  others.pop_front();
  ASSERT_EQ(message.bytes, other.bytes) << "a send and its receive differ in size";
  for (void* data : {message.data, other.data})
    ASSERT_TRUE(world.IsAllocated(reinterpret_cast<uint64_t>(data), message.bytes));
  std::memcpy(message.is_send ? other.data : message.data,
              message.is_send ? message.data : other.data, message.bytes);
  world.connected_pairs.emplace(from, to);
  ++transfer->matched;
  ++others_transfer->matched;
}

// The kernel: it spins until all its messages are matched, or it is aborted.
bool Spin(const std::shared_ptr<Transfer>& transfer) {
  Communicator& self = *transfer->communicator;
  if (self.aborted) return true;
  if (!std::exchange(transfer->posted, true)) {
    if (world.ShouldFail("transfer")) self.error = ncclRemoteError;
    for (const Message& message : transfer->messages) {
      if (self.error == ncclSuccess) Post(transfer, message);
    }
  }
  return transfer->matched == transfer->messages.size();
}

// The scheduler of versions up to 2.29.6. It goes through the peers by distance, taking the next
// send and receive of each, over and over. When a kernel is full, the next starts at distance 0.
std::vector<std::shared_ptr<Transfer>> ToKernels(const Transfer& call) {
  const Communicator& self = *call.communicator;
  std::vector<Message> left = call.messages;
  std::vector<std::shared_ptr<Transfer>> kernels;
  while (!left.empty()) {
    Transfer& kernel =
        *kernels.emplace_back(std::make_shared<Transfer>(call.communicator, call.stream));
    for (int turn = 0, works = 0; !left.empty() && works < kWorksPerKernel; ++turn) {
      const size_t before = left.size();
      for (const bool is_send : {true, false}) {
        const int peer = (self.rank + (is_send ? turn : self.size - turn % self.size)) % self.size;
        const auto next = std::ranges::find_if(
            left, [&](const Message& m) { return m.is_send == is_send && m.peer == peer; });
        if (next == left.end()) continue;
        kernel.messages.push_back(*next);
        left.erase(next);
      }
      works += left.size() < before ? 1 : 0;
    }
  }
  return kernels;
}

ncclResult_t Add(const Message& message, ncclDataType_t type, ncclComm_t handle, CUstream stream) {
  const std::scoped_lock lock(world.mutex);
  const Communicator& self = *From(handle);
  EXPECT_TRUE(open_group) << "ungrouped messages can deadlock";
  EXPECT_TRUE(self.polls_left == 0 && !self.owed) << "the communicator is still in progress";
  EXPECT_TRUE(type == ncclUint8 && message.peer >= 0 && message.peer < self.size &&
              message.peer != self.rank);
  if (world.ShouldFail("ncclSend")) return ncclInternalError;
  open_group->communicator = From(handle);
  open_group->stream = stream;
  open_group->messages.push_back(message);
  return ncclSuccess;
}

ncclResult_t State(Communicator& self) {
  if (self.error != ncclSuccess) return self.error;
  if (self.clique->joined < self.size) return ncclInProgress;
  if (self.polls_left > 0) --self.polls_left;
  if (self.polls_left > 0) return ncclInProgress;
  if (const std::shared_ptr<Transfer> transfer = std::exchange(self.owed, nullptr)) {
    transfer->stream->owes_transfer = false;
    for (const std::shared_ptr<Transfer>& kernel : ToKernels(*transfer))
      transfer->stream->queue.emplace_back([kernel] { return Spin(kernel); });
  }
  return ncclSuccess;
}

}  // namespace

NcclApi Nccl() {
  NcclApi api;
  api.ncclGetErrorString = [](ncclResult_t) { return "a fake error"; };
  api.ncclGetLastError = [](ncclComm_t) { return "its fake reason"; };
  api.ncclGetVersion = [](int* code) { return *code = 22906, ncclSuccess; };
  api.ncclGetUniqueId = [](ncclUniqueId* id) {
    const std::scoped_lock lock(world.mutex);
    const int number = static_cast<int>(cliques.size());
    cliques[number] = std::make_shared<Clique>();
    *id = {};
    std::memcpy(id->internal, &number, sizeof(number));
    return ncclSuccess;
  };
  api.ncclCommInitRankConfig = [](ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                  ncclConfig_t* config) {
    const std::scoped_lock lock(world.mutex);
    EXPECT_EQ(config->blocking, 0);
    int number = 0;
    std::memcpy(&number, id.internal, sizeof(number));
    ++cliques.at(number)->joined;
    ++world.live_objects;
    *handle = reinterpret_cast<ncclComm_t>(
        new std::shared_ptr(std::make_shared<Communicator>(cliques.at(number), rank, size, 3)));
    return ncclInProgress;
  };
  api.ncclCommGetAsyncError = [](ncclComm_t handle, ncclResult_t* state) {
    const std::scoped_lock lock(world.mutex);
    return *state = State(*From(handle)), ncclSuccess;
  };
  api.ncclCommAbort = [](ncclComm_t handle) {
    const std::scoped_lock lock(world.mutex);
    From(handle)->aborted = true;
    if (const auto owed = std::exchange(From(handle)->owed, nullptr))
      owed->stream->owes_transfer = false;
    delete &From(handle);
    --world.live_objects;
    return ncclSuccess;
  };
  api.ncclGroupStart = [] { return open_group = std::make_shared<Transfer>(), ncclSuccess; };
  api.ncclSend = [](const void* data, size_t bytes, ncclDataType_t type, int peer,
                    ncclComm_t handle, cudaStream_t stream) {
    return Add({true, peer, const_cast<void*>(data), bytes}, type, handle, stream);
  };
  api.ncclRecv = [](void* data, size_t bytes, ncclDataType_t type, int peer, ncclComm_t handle,
                    cudaStream_t stream) {
    return Add({false, peer, data, bytes}, type, handle, stream);
  };
  api.ncclGroupEnd = [] {
    const std::scoped_lock lock(world.mutex);
    const std::shared_ptr<Transfer> transfer = std::exchange(open_group, nullptr);
    if (transfer->messages.empty()) return ncclSuccess;
    transfer->stream->owes_transfer = true;
    transfer->communicator->owed = transfer;
    transfer->communicator->polls_left = 2 + static_cast<int>(world.random() % 3);
    return ncclInProgress;
  };
  return api;
}

}  // namespace ringfold::cuda::fake

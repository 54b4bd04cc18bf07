// Workers' sessions on a client's GPU memory, with the test as both coordinator and client.

#include <algorithm>
#include <utility>

#include "engine/reference/feed.h"
#include "gmock/gmock.h"
#include "kernels/cuda/driver/cuda_stream.h"
#include "proto/convert.h"
#include "server/common/secrets.h"
#include "server/worker/session.h"
#include "tests/cuda/fixture.h"

namespace ringfold::cuda {
namespace {

using reference::Array;
using reference::Case;
using testing::HasSubstr;

// A client's allocations and event, on one GPU.
class Exporter {
 public:
  explicit Exporter(int gpu) : gpu_(OpenGpu(gpu)) {
    EXPECT_EQ(gpu_.MakeCurrent(), absl::OkStatus());
    EXPECT_EQ(gpu_.api().cuEventCreate(&ready, CU_EVENT_INTERPROCESS), CUDA_SUCCESS);
  }
  ~Exporter() {
    gpu_.MakeCurrent().IgnoreError();
    gpu_.api().cuEventDestroy(ready);
    FreeAll();
  }

  void FreeAll() {
    for (const CUdeviceptr address : std::exchange(allocations_, {})) cuMemFree(address);
  }

  std::byte* Add(std::span<const std::byte> bytes, v1::DeviceBytes& place) {
    constexpr int64_t kOffset = 512;
    gpu_.MakeCurrent().IgnoreError();
    EXPECT_EQ(cuMemAlloc(&allocations_.emplace_back(), kOffset + bytes.size()), CUDA_SUCCESS);
    CUipcMemHandle handle;
    EXPECT_EQ(cuIpcGetMemHandle(&handle, allocations_.back()), CUDA_SUCCESS);
    place.set_handle(std::string(handle.reserved, sizeof(handle.reserved)));
    place.set_offset(kOffset);
    auto* data = reinterpret_cast<std::byte*>(allocations_.back() + kOffset);
    std::ranges::copy(bytes, data);
    return data;
  }

  // A causal call on the case's tensors, whose results go to `results`.
  v1::AttendHeader HeaderOf(const Case& c) {
    v1::AttendHeader header;
    header.mutable_options()->set_causal(true);
    for (const auto& [name, array] : c.tensors) {
      WriteTensorInfo(array.info, *header.add_tensors());
      Add(array.data, *header.mutable_tensors()->rbegin()->mutable_device());
    }
    v1::DeviceTransfer& transfer = *header.mutable_transfer()->mutable_device();
    outputs_ = reference::BlankOutputs(c.ToProblem());
    results_.clear();
    for (Array* array : {&outputs_.out, &outputs_.lse, &outputs_.dk, &outputs_.dv}) {
      if (array->data.empty()) continue;
      v1::TensorInfo& result = *transfer.add_results();
      WriteTensorInfo(array->info, result);
      results_.emplace_back(array, Add(array->data, *result.mutable_device()));
    }
    transfer.set_gpu_uuid(gpu_.facts().uuid);
    transfer.set_key(std::string(32, 'k'));
    const std::string digest = Digest(transfer.key());
    Add(std::as_bytes(std::span(digest)), *transfer.mutable_proof());
    CUipcEventHandle handle;
    EXPECT_EQ(cuIpcGetEventHandle(&handle, ready), CUDA_SUCCESS);
    transfer.set_ready(std::string(handle.reserved, sizeof(handle.reserved)));
    return header;
  }

  const reference::Outputs& Results() {
    for (const auto& [array, data] : results_)
      std::copy_n(data, array->data.size(), array->data.data());
    return outputs_;
  }

  CUevent ready = nullptr;

 private:
  const Gpu gpu_;
  std::vector<CUdeviceptr> allocations_;
  reference::Outputs outputs_;
  std::vector<std::pair<Array*, std::byte*>> results_;
};

// Workers on the GPUs from 0 on.
class Workers {
 public:
  explicit Workers(int world) {
    for (std::unique_ptr<Transport>& transport : Connect(world)) {
      const auto rank = static_cast<int>(sessions_.size());
      sessions_.push_back(std::make_unique<Session>(
          1, rank, Device{std::move(transport), CreateBackend(OpenGpu(rank), {}).value()}, vault_,
          [this](rpc::JoinRequest event) {
            const absl::MutexLock lock(mutex_);
            events_.push_back(std::move(event));
          }));
    }
  }
  ~Workers() {
    for (const auto& session : sessions_) session->Close();
  }

  // Starts a job, and gives the last rank to answer its seal.
  rpc::Answer Load(const v1::AttendHeader& header, Strategy::Kind strategy = Strategy::kRing) {
    rpc::JobOrder order;
    order.set_job(++job_);
    rpc::StartJob& start = *order.mutable_start();
    const bool is_backward = header.tensors_size() > 3;
    *(is_backward ? start.mutable_spec()->mutable_backward()
                  : start.mutable_spec()->mutable_attend()) = header;
    start.set_job(job_);
    start.set_strategy(strategy);
    start.set_subgroup_size(static_cast<int>(sessions_.size()));
    return Seal(order);
  }

  rpc::Answer Seal(rpc::JobOrder order = {}) {
    order.set_job(job_);
    order.set_seal(true);
    order.set_question(1);
    rpc::JoinResponse message;
    *message.mutable_job() = std::move(order);
    return Broadcast(message).answer();
  }

  void Run(const Case& c, Strategy::Kind strategy = Strategy::kRing) {
    rpc::JoinResponse message;
    rpc::RunSlice& slice = *message.mutable_run_slice();
    slice.set_job(job_);
    const Problem problem = c.ToProblem();
    slice.set_end_round(
        MakePlanner(problem, {strategy}, static_cast<int>(sessions_.size()))(0).rounds);
    slice.set_portions(1);
    slice.mutable_after()->set_drop(true);
    EXPECT_TRUE(Broadcast(message).has_slice_done());
  }

 private:
  rpc::JoinRequest Broadcast(const rpc::JoinResponse& message) {
    for (const auto& session : sessions_) EXPECT_EQ(session->Follow(message), absl::OkStatus());
    const auto all_came = [this] { return events_.size() == sessions_.size(); };
    const absl::MutexLock lock(mutex_, absl::Condition(&all_came));
    return std::exchange(events_, {}).back();
  }

  absl::Mutex mutex_;
  std::vector<rpc::JoinRequest> events_;
  const Vault vault_;
  std::vector<std::unique_ptr<Session>> sessions_;
  int64_t job_ = 0;
};

Case Causal() {
  return reference::MakeCase({.batch = 2,
                              .queries = 48,
                              .heads = 4,
                              .kv_heads = 2,
                              .head_dim = 64,
                              .dtype = DType::kBFloat16},
                             {.causal = true});
}

TEST_F(CudaTest, NoTensorCrossesTheHostAndARepeatedCallPlansAndOpensNothing) {
  for (const auto& [world, clients_gpu] : {std::pair{1, 0}, {1, 3}, {2, 0}}) {
    for (const Case& c : {Causal(), reference::Oracle::MakeBackward(Causal())}) {
      for (const Strategy::Kind strategy :
           {Strategy::kZigzag, Strategy::kUlysses, Strategy::kHeads}) {
        const reference::Outputs through_the_host = MakeGroup(world).Attend(c, {strategy});
        Workers workers(world);
        Exporter client(clients_gpu);
        const v1::AttendHeader header = client.HeaderOf(c);
        for (const bool is_repeat : {false, true}) {
          fake::Behave({});
          ASSERT_EQ(workers.Load(header, strategy).error(), "");
          workers.Run(c, strategy);
          EXPECT_TRUE(HaveTheSameBits(client.Results(), through_the_host));
          EXPECT_EQ(fake::DriverCalls().contains("cuIpcOpenMemHandle"), !is_repeat);
          // The first call also sends a plan's table. Each reads the proof.
          EXPECT_LT(fake::HostBytes(), std::ssize(c.tensors.at("k").data));
        }
      }
    }
  }
}

TEST_F(CudaTest, ARepeatedCallSendsOnlyItsProofOverTheBus) {
  Workers workers(1);
  Exporter client(0);
  const Case c = Causal();
  // A plan comes back to the cache a moment after its job has reported, so two may take turns.
  for (int call = 0; call < 3; ++call) {
    ASSERT_EQ(workers.Load(client.HeaderOf(c)).error(), "");
    workers.Run(c);
  }
  int64_t least = INT64_MAX;
  for (int call = 0; call < 3; ++call) {
    const v1::AttendHeader header = client.HeaderOf(c);
    fake::Behave({});
    ASSERT_EQ(workers.Load(header).error(), "");
    workers.Run(c);
    EXPECT_EQ(Judge(c, client.Results()), "");
    least = std::min(least, fake::HostBytes());
  }
  EXPECT_EQ(least, 32);
}

TEST_F(CudaTest, AJobWaitsForTheClientsEventAndOutlivesItsMemory) {
  Workers workers(1);
  Exporter client(0), other(0);
  const Case c = Causal();
  const v1::AttendHeader header = client.HeaderOf(c);
  const Gpu gpu = OpenGpu(0);
  const std::shared_ptr<CUstream_st> stream(CreateStream(gpu, false).value(),
                                            gpu.api().cuStreamDestroy);
  const fake::Graph held =
      fake::Capture(stream.get(), [&] { gpu.api().cuEventRecord(client.ready, stream.get()); });
  EXPECT_TRUE(workers.Load(header).is_waiting());
  EXPECT_TRUE(workers.Seal().is_waiting());
  held[0]();
  EXPECT_FALSE(workers.Seal().is_waiting());
  client.FreeAll();
  workers.Run(c);

  // One whose event never comes holds up no other.
  fake::Capture(stream.get(), [&] { gpu.api().cuEventRecord(client.ready, stream.get()); });
  EXPECT_TRUE(workers.Load(client.HeaderOf(c)).is_waiting());
  ASSERT_EQ(workers.Load(other.HeaderOf(c)).error(), "");
  workers.Run(c);
  EXPECT_EQ(Judge(c, other.Results()), "");
}

TEST_F(CudaTest, ACallerCanNameOnlyWhatItCouldReadItself) {
  Workers workers(1);
  Exporter client(0), unreachable(7), gone(0);
  const Case c = Causal();
  const v1::AttendHeader good = client.HeaderOf(c), stale = gone.HeaderOf(c);
  gone.FreeAll();
  const auto refusal =
      [&](const std::function<void(v1::TensorInfo&, v1::DeviceTransfer&)>& change) {
        v1::AttendHeader header = good;
        change(*header.mutable_tensors(0), *header.mutable_transfer()->mutable_device());
        const rpc::Answer answer = workers.Load(header);
        return absl::Status(static_cast<absl::StatusCode>(answer.code()), answer.error())
            .ToString();
      };
  EXPECT_THAT(refusal([](auto&, auto& t) { t.set_key(std::string(32, 'x')); }),
              HasSubstr("FAILED_PRECONDITION: the proof: it is not the key's digest"));
  EXPECT_THAT(refusal([](auto&, auto& t) { t.clear_proof(); }), HasSubstr("the proof"));
  EXPECT_THAT(refusal([&](auto& k, auto&) { k = stale.tensors(0); }),
              HasSubstr("FAILED_PRECONDITION: 'k': its handle is stale or wrong"));
  EXPECT_THAT(refusal([](auto& k, auto&) { k.mutable_device()->set_handle("short"); }),
              HasSubstr("INVALID_ARGUMENT: 'k': its handle has 5 bytes"));
  EXPECT_THAT(refusal([](auto&, auto& t) { t.set_ready(std::string(64, '\0')); }),
              HasSubstr("the ready event: its handle is stale"));
  for (const int64_t offset : {int64_t{-16}, int64_t{528}, INT64_MAX}) {
    EXPECT_THAT(refusal([&](auto& k, auto&) { k.mutable_device()->set_offset(offset); }),
                HasSubstr("but its allocation has"));
  }
  for (const int64_t stride : {int64_t{-128}, int64_t{129}, INT64_MAX}) {
    EXPECT_THAT(refusal([&](auto& k, auto&) {
                  for (const int64_t each : {int64_t{48} * 128, stride, int64_t{64}, int64_t{1}})
                    k.add_strides(each);
                }),
                HasSubstr("its allocation"));
  }
  EXPECT_THAT(refusal([](auto&, auto& t) { t.mutable_results(0)->set_shape(1, 47); }),
              HasSubstr("expected bfloat16[2,48,4,64]"));
  EXPECT_THAT(refusal([](auto& k, auto&) { k.clear_device(); }),
              HasSubstr("expected 'k' there too"));
  EXPECT_THAT(workers.Load(unreachable.HeaderOf(c)).error(),
              HasSubstr("that this worker can reach"));

  ASSERT_EQ(workers.Load(good).error(), "");
  workers.Run(c);
  EXPECT_EQ(Judge(c, client.Results()), "");
}

TEST_F(CudaTest, AnIdleAllocationIsClosed) {
  const auto backend = CreateBackend(OpenGpu(0), {}).value();
  DeviceImports imports(*backend, absl::Milliseconds(20));
  Exporter client(0);
  rpc::JobSpec spec;
  *spec.mutable_attend() = client.HeaderOf(Causal());
  auto tensors = imports.Open(ReadRequest(spec).value()).value();
  const auto await_closed = [](int count) {
    while (fake::DriverCalls()["cuIpcCloseMemHandle"] < count)
      absl::SleepFor(absl::Milliseconds(5));
    EXPECT_EQ(fake::DriverCalls()["cuIpcCloseMemHandle"], count);
  };
  await_closed(1);  // The proof. The others are in use.
  tensors.reset();
  await_closed(6);
}

}  // namespace
}  // namespace ringfold::cuda

// The real NCCL transport, on the doubles.

#include <cstdlib>
#include <future>
#include <random>
#include <vector>

#include "engine/reference/self_test.h"
#include "gmock/gmock.h"
#include "kernels/cuda/driver/cuda_stream.h"
#include "tests/cuda/fixture.h"

namespace ringfold::cuda {
namespace {

using reference::MakeCase;
using test::LocalGroup;
using testing::HasSubstr;

// An exchange in which each pair of 6 ranks has from 0 to 3 messages, and neighbours have 3.
// Returns whether it ends.
bool UnevenExchangeEnds(uint32_t seed, const NcclApi& api, double patience_seconds) {
  constexpr int kWorld = 6;
  const auto transports = Connect(kWorld, patience_seconds, api);
  std::vector<std::unique_ptr<Backend>> backends;
  std::vector<std::shared_ptr<std::byte>> memory;
  for (int rank = 0; rank < kWorld; ++rank) {
    backends.push_back(OpenBackend(rank));
    memory.push_back(backends.back()->NewWorkspace(8).value());
  }
  std::mt19937 random(seed);
  std::vector<std::vector<Transport::Message>> sends(kWorld), receives(kWorld);
  for (int from = 0; from < kWorld; ++from) {
    for (int to = 0; to < kWorld; ++to) {
      const size_t count = to == (from + 1) % kWorld ? 3 : random() % 4;
      for (size_t size = from == to ? 0 : count; size > 0; --size) {
        sends[from].push_back({to, {memory[from].get(), size}});
        receives[to].push_back({from, {memory[to].get() + 4, size}});
      }
    }
  }
  const auto stream = [&](int rank) -> auto& {
    return static_cast<CudaStream&>(backends[rank]->stream(kCommunicationLane));
  };
  for (int rank = 0; rank < kWorld; ++rank)
    transports[rank]->Exchange(stream(rank), sends[rank], receives[rank]);
  absl::Status status;
  for (int rank = 0; rank < kWorld; ++rank) status.Update(stream(rank).Finish());
  return status.ok();
}

TEST_F(CudaTest, UnevenExchangesEnd) {
  for (uint32_t seed = 0; seed < 40; ++seed)
    ASSERT_TRUE(UnevenExchangeEnds(seed, fake::Nccl(), 20)) << seed;
}

TEST_F(CudaTest, AllOfAnExchangeInOneGroupCallWouldHang) {
  // Joins a feeder's next three calls into one, which are all those of the exchange.
  static thread_local int calls = 0;
  NcclApi api = fake::Nccl();
  api.ncclGroupStart = [] { return calls++ == 0 ? fake::Nccl().ncclGroupStart() : ncclSuccess; };
  api.ncclGroupEnd = [] { return calls == 3 ? fake::Nccl().ncclGroupEnd() : ncclSuccess; };
  int ended = 0;
  for (uint32_t seed = 0; seed < 12; ++seed) ended += UnevenExchangeEnds(seed, api, 1) ? 1 : 0;
  EXPECT_GT(ended, 0);
  EXPECT_LT(ended, 12);
}

TEST_F(CudaTest, TheSelfTestConnectsEveryPair) {
  constexpr int kWorld = 5;
  const auto transports = Connect(kWorld);
  std::vector<std::future<absl::Status>> ranks(kWorld);
  for (int rank = 0; rank < kWorld; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      return reference::CheckExchange(*OpenBackend(rank), *transports[rank], rank, kWorld);
    });
  }
  for (auto& rank : ranks) EXPECT_EQ(rank.get(), absl::OkStatus());
  EXPECT_EQ(fake::ConnectedPairs(), kWorld * (kWorld - 1));
}

TEST_F(CudaTest, AnErrorGivesTheReasonThatNcclKept) {
  LocalGroup group = MakeGroup(2, {}, /*exchange_seconds=*/0.5);
  const LocalGroup::Job job = group.Load(MakeCase({.queries = 8}), {Strategy::kRing});
  fake::Behave({.failing_call = "ncclSend"});
  EXPECT_THAT(LocalGroup::Run(job, LocalGroup::SlicesOf(job, 1)).message(),
              HasSubstr("a fake error: its fake reason"));
}

// The real NCCL needs no GPU to make an id, which has the address that it listens on. It chooses
// its interface once, so each case has a process.
TEST(RealNcclDeathTest, ListensOnlyOnTheChosenInterfaceOrTheUsers) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const absl::StatusOr<NcclApi> nccl = LoadNccl();
  if (!nccl.ok()) GTEST_SKIP() << nccl.status();
  const auto listen = [&](const char* users, const char* chosen) {
    unsetenv("NCCL_SOCKET_IFNAME");
    if (users != nullptr) setenv("NCCL_SOCKET_IFNAME", users, /*replace=*/1);
    NcclInterface().Choose(chosen);
    ncclUniqueId id = {};
    if (nccl->ncclGetUniqueId(&id) != ncclSuccess) std::_Exit(2);
    const std::string_view bytes(id.internal, sizeof(id.internal)), loopback("\x7f\0\0\1", 4);
    std::_Exit(bytes.find(loopback) != std::string_view::npos ? 0 : 1);
  };
  EXPECT_EXIT(listen(nullptr, "lo"), testing::ExitedWithCode(0), "");
  EXPECT_EXIT(listen(nullptr, "l"), testing::ExitedWithCode(2), "");
  EXPECT_EXIT(listen("lo", "absent"), testing::ExitedWithCode(0), "");
}

TEST_F(CudaTest, AnAbsentPeerEndsInADeadlineOrAnAbort) {
  const auto lonely =
      CreateNcclTransport(fake::Nccl(), OpenGpu(0), {.is_root = true, .connect_seconds = 0.05})
          .value();
  EXPECT_THAT(lonely->Connect(1, 0, std::vector<std::string>{lonely->address(), ""}).message(),
              HasSubstr("to connect within"));

  for (const bool aborts : {false, true}) {
    LocalGroup group = MakeGroup(2, {}, aborts ? 1e6 : 0.1);
    LocalGroup::Job job = group.Load(MakeCase({.queries = 8}), {Strategy::kRing});
    job.executions.pop_back();
    const absl::Status first = LocalGroup::Run(job, {{.rounds = {0, 1}}});
    if (aborts) {
      ASSERT_EQ(first, absl::OkStatus());
      group.transport(0).Abort();
    }
    EXPECT_THAT(LocalGroup::Run(job, {{.rounds = {1, 2}}}).message(),
                HasSubstr(aborts ? "aborted" : "did not end an exchange"));
  }
}

}  // namespace
}  // namespace ringfold::cuda

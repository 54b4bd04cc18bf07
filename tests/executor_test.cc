// Schedules, the executor, the CPU backend and the transports together, in one process.

#include <future>
#include <string>
#include <vector>

#include "absl/synchronization/notification.h"
#include "engine/runtime/execution.h"
#include "engine/transport/ucx_transport.h"
#include "gmock/gmock.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/local_group.h"
#include "tests/support/local_transport.h"

namespace ringfold::test {
namespace {

using reference::MakeCase;
using reference::Oracle;
using reference::RandomCase;

std::unique_ptr<Backend> OneThread(int /*rank*/) { return cpu::CreateBackend(1); }

std::vector<std::unique_ptr<Transport>> MakeUcxTransports(int world) {
  SetUcxDefaults();
  std::vector<std::unique_ptr<Transport>> transports;
  std::vector<std::string> addresses;
  for (int rank = 0; rank < world; ++rank) {
    transports.push_back(CreateUcxTransport({}).value());
    addresses.push_back(transports.back()->address());
  }
  std::vector<std::future<absl::Status>> connected(world);
  for (int rank = 0; rank < world; ++rank)
    connected[rank] = std::async(
        std::launch::async, [&, rank] { return transports[rank]->Connect(1, rank, addresses); });
  for (auto& status : connected) EXPECT_EQ(status.get(), absl::OkStatus());
  return transports;
}

TEST(ExecutorTest, GradientsWithDropoutAreRightOnEveryStrategy) {
  for (const int world : {1, 2, 3, 4, 6}) {
    LocalGroup group(MakeLocalTransports(world), OneThread);
    for (int seed = 1000 * world; seed < 1000 * world + 30; ++seed) {
      const Case c =
          Oracle::MakeBackward(RandomCase(seed, {.longest = 100, .with_dropout = true}), seed);
      const Oracle oracle(c);
      for (const Strategy strategy : AllStrategies(world)) {
        ASSERT_EQ(oracle.Judge(group.Attend(c, strategy, 1 + seed % 3)), "")
            << strategy.Label() << ", seed " << seed << ": " << c.ToString();
      }
    }
  }
}

TEST(ExecutorTest, StepsOfContextsAreRightWhateverTravels) {
  for (const int world : {1, 2, 3, 5}) {
    LocalGroup group(MakeLocalTransports(world), OneThread);
    for (int seed = 1000 * world; seed < 1000 * world + 40; ++seed) {
      Case c = reference::RandomStepCase(seed);
      if (seed % 7 < 2) reference::AddTreeMask(c, seed % 50, seed);
      const Oracle oracle(c);
      for (const Strategy strategy : {Strategy{Strategy::kPassQueries}, {Strategy::kPassKeys}}) {
        ASSERT_EQ(oracle.Judge(group.Step(c, strategy, seed % 50, 1 + seed % 23, 1 + seed % 3)), "")
            << strategy.Label() << ", seed " << seed << ": " << c.ToString();
      }
    }
  }
}

TEST(ExecutorTest, RandomRequestsAreRightOnEveryStrategy) {
  for (const int world : {1, 2, 3, 4, 5, 6, 8}) {
    LocalGroup group(MakeLocalTransports(world), OneThread);
    for (int seed = 1000 * world; seed < 1000 * world + 40; ++seed) {
      const bool many = seed % 8 == 0;
      const Case c =
          RandomCase(seed, {.longest = many ? 6 : 100, .most_sequences = many ? 400 : 4});
      const Oracle oracle(c);
      for (const Strategy strategy : AllStrategies(world)) {
        ASSERT_EQ(oracle.Judge(group.Attend(c, strategy, 1 + seed % 3)), "")
            << strategy.Label() << " on " << world << ", seed " << seed << ": " << c.ToString();
      }
    }
  }
}

TEST(ExecutorTest, UcxGivesTheSameBitsAsTheLocalTransport) {
  const Case c = MakeCase({.queries = 5, .keys = 3000, .heads = 6, .kv_heads = 3, .head_dim = 64});
  LocalGroup local(MakeLocalTransports(3), OneThread), ucx(MakeUcxTransports(3), OneThread);
  for (const Strategy strategy : AllStrategies(3)) {
    EXPECT_TRUE(ucx.Attend(c, strategy).out.data == local.Attend(c, strategy).out.data)
        << strategy.Label();
  }
}

TEST(ExecutorTest, ComputeGoesOnWhileTheNextBlockIsInFlight) {
  absl::Notification release;
  LocalGroup group(MakeLocalTransports(2, [&] { release.WaitForNotification(); }), OneThread);
  const Case c = MakeCase({.queries = 64});
  const LocalGroup::Job job = group.Load(c, {Strategy::kRing});
  // The first round's compute ends although its exchange cannot.
  EXPECT_EQ(LocalGroup::Run(job, {{.rounds = {0, 1}}}), absl::OkStatus());
  release.Notify();
  EXPECT_EQ(LocalGroup::Run(job, {{.rounds = {1, 2}}}), absl::OkStatus());
  EXPECT_EQ(Oracle(c).Judge(LocalGroup::Collect(job)), "");
}

TEST(ExecutorTest, JobsInterleaveAndCanBeDroppedAfterAnySlice) {
  LocalGroup group(MakeUcxTransports(3), OneThread);
  const Case c = MakeCase({.queries = 200, .heads = 3}, {.causal = true});
  const Oracle oracle(c);
  const LocalGroup::Job patient = group.Load(c, {Strategy::kZigzag});
  const std::vector<Slice> slices = LocalGroup::SlicesOf(patient, 2);
  for (auto slice = slices.begin(); slice != slices.end(); ++slice) {
    ASSERT_EQ(LocalGroup::Run(patient, {*slice}), absl::OkStatus());
    ASSERT_EQ(LocalGroup::Run(group.Load(c, {Strategy::kZigzag}), {slices.begin(), slice}),
              absl::OkStatus());
    ASSERT_EQ(oracle.Judge(group.Attend(c, {Strategy::kUlysses})), "");
  }
  EXPECT_EQ(oracle.Judge(LocalGroup::Collect(patient)), "");
}

TEST(ExecutorTest, AbortEndsAnExchangeWithAPeerThatNeverComes) {
  LocalGroup group(MakeUcxTransports(2), OneThread);
  LocalGroup::Job job = group.Load(MakeCase({.queries = 4, .keys = 20'000}), {Strategy::kRing});
  job.executions.pop_back();
  ASSERT_EQ(LocalGroup::Run(job, {{.rounds = {0, 1}}}), absl::OkStatus());
  group.transport(0).Abort();
  EXPECT_FALSE(LocalGroup::Run(job, {{.rounds = {1, 2}}}).ok());
}

}  // namespace
}  // namespace ringfold::test

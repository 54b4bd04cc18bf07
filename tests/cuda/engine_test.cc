// engine/api.h, on the doubles of the driver and of NCCL.

#include <future>

#include "gmock/gmock.h"
#include "tests/cuda/fixture.h"
#include "tests/support/engines.h"

namespace ringfold::cuda {
namespace {

using reference::Case;
using reference::MakeCase;
using reference::Oracle;
using test::ShardedCall;
using testing::Contains;
using testing::Each;
using testing::Key;
using testing::Not;

Case Causal(uint64_t seed = 1) {
  return MakeCase({.batch = 2, .queries = 40, .heads = 4, .kv_heads = 2, .dtype = DType::kBFloat16},
                  {.causal = true}, seed);
}

std::string JudgeCall(const Case& c, ShardedCall& call) {
  reference::Outputs outputs = reference::BlankOutputs(c.ToProblem());
  call.Collect(outputs);
  return Judge(c, outputs);
}

TEST_F(CudaTest, AnyRequestOnAnyShardsAndStrides) {
  for (const int world : {1, 2, 4}) {
    const Ranks ranks(world);
    const std::vector<Strategy> strategies = test::AllStrategies(world);
    for (uint32_t seed = 0; seed < 30; ++seed) {
      fake::Behave({.seed = seed, .starves_high_priority = seed % 2 == 0});
      const Case forward = reference::RandomCase(seed + 100 * world, {.longest = 40});
      const Case c = seed % 3 == 2 ? Oracle::MakeBackward(forward) : forward;
      const auto stream_of = [&](int rank) -> Stream& {
        return seed % 7 == 6 ? ranks.engines[rank]->stream() : *ranks.streams[rank];
      };
      const Strategy strategy = strategies[seed / 2 % strategies.size()];
      ASSERT_EQ(Judge(c, test::RunSharded(ranks.engines, c, strategy, seed, stream_of)), "")
          << world << " ranks, " << strategy.Label() << ", seed " << seed << ": " << c.ToString();
    }
  }
}

TEST_F(CudaTest, OneRankWithContiguousTensorsCopiesNoInput) {
  const Ranks ranks(1);
  for (const Case& c : {Causal(), Oracle::MakeBackward(Causal())}) {
    ShardedCall call(*ranks.engines[0], c, test::RandomSharding(c, 1, 0), 0, 0);
    const auto plan = call.MakePlan({}).value();
    const Schedule& schedule = plan->schedule();
    for (const Buffer& buffer : schedule.buffers) {
      if (buffer.content == Content::kQueries || buffer.content == Content::kKeyValues) {
        EXPECT_TRUE(buffer.bound);
      }
    }
    fake::Behave({});
    ASSERT_EQ(call.Run(*plan, *ranks.streams[0]), absl::OkStatus());
    ASSERT_EQ(ranks.streams[0]->Finish(), absl::OkStatus());
    EXPECT_EQ(JudgeCall(c, call), "");
    EXPECT_EQ(fake::HostBytes(), 0);
    // That one is of results: it transposes the lse, or parts dk from dv.
    EXPECT_EQ(fake::LaunchedKernels()["copy_rows"], 1);
    EXPECT_THAT(fake::DriverCalls(), Not(Contains(Key("cuMemcpyDtoDAsync"))));
  }
}

TEST_F(CudaTest, ARepeatedRunOnlyQueuesWork) {
  for (const int world : {1, 3}) {
    const Ranks ranks(world);
    const Case c = Causal();
    std::vector<std::unique_ptr<ShardedCall>> calls(world);
    std::vector<std::unique_ptr<Plan>> plans(world);
    const auto on_all = [&](const std::function<absl::Status(int)>& act) {
      std::vector<std::future<absl::Status>> all(world);
      for (int rank = 0; rank < world; ++rank)
        all[rank] = std::async(std::launch::async, act, rank);
      for (auto& one : all) EXPECT_EQ(one.get(), absl::OkStatus());
    };
    for (int rank = 0; rank < world; ++rank) {
      calls[rank] = std::make_unique<ShardedCall>(*ranks.engines[rank], c,
                                                  test::RandomSharding(c, world, 0), rank, 0);
      plans[rank] = calls[rank]->MakePlan({Strategy::kRing}).value();
    }
    const auto run = [&](int rank) { return calls[rank]->Run(*plans[rank], *ranks.streams[rank]); };
    on_all(run);
    fake::Behave({});
    on_all(run);
    EXPECT_THAT(fake::DriverCalls(),
                Each(Key(testing::AnyOf("cuLaunchKernelEx", "cuMemsetD32Async", "cuEventRecord",
                                        "cuStreamWaitEvent"))));
    EXPECT_EQ(fake::DriverCalls().contains("cuEventRecord"), world > 1);
    on_all([&](int rank) { return ranks.streams[rank]->Finish(); });
    reference::Outputs outputs = reference::BlankOutputs(c.ToProblem());
    for (const auto& call : calls) call->Collect(outputs);
    EXPECT_EQ(Judge(c, outputs), "");
  }
}

TEST_F(CudaTest, GraphsOfOnePlanEachKeepTheirOwnTensors) {
  const Ranks ranks(1);
  Stream& stream = *ranks.streams[0];
  const Case first = Causal(1), second = Causal(2);
  ShardedCall a(*ranks.engines[0], first, test::RandomSharding(first, 1, 0), 0, 0),
      b(*ranks.engines[0], second, test::RandomSharding(second, 1, 0), 0, 0);
  const auto plan = a.MakePlan({}).value();
  std::vector<fake::Graph> graphs;
  for (ShardedCall* call : {&a, &b}) {
    ASSERT_EQ(call->Run(*plan, stream), absl::OkStatus());  // Which makes its workspace.
    ASSERT_EQ(stream.Finish(), absl::OkStatus());
    ASSERT_EQ(JudgeCall(call == &a ? first : second, *call), "");
    graphs.push_back(fake::Capture(ranks.handles[0].get(),
                                   [&] { EXPECT_EQ(call->Run(*plan, stream), absl::OkStatus()); }));
  }
  for (const int which : {0, 1, 1, 0}) {
    for (const auto& node : graphs[which]) fake::LaunchOnStream(ranks.handles[0].get(), node);
    ASSERT_EQ(stream.Finish(), absl::OkStatus());
    EXPECT_EQ(which == 0 ? JudgeCall(first, a) : JudgeCall(second, b), "");
  }
}

TEST_F(CudaTest, ALongAttendIsCompiledAStretchAtATime) {
  const BackendOptions options{.stretch_seconds = 1e-9};
  test::LocalGroup group = MakeGroup(2, options);
  for (uint32_t seed = 0; seed < 12; ++seed) {
    const Case forward = seed < 2 ? Causal() : reference::RandomCase(seed, {.longest = 60});
    const Case c = seed % 2 == 1 ? Oracle::MakeBackward(forward) : forward;
    const reference::Outputs whole = group.Attend(c, {Strategy::kZigzag});
    EXPECT_EQ(Judge(c, whole), "") << c.ToString();
    EXPECT_TRUE(HaveTheSameBits(whole, group.Attend(c, {Strategy::kZigzag}, /*portions=*/7)));
  }
  EXPECT_GT(fake::DriverCalls()["cuMemcpyHtoDAsync"], 100);

  const Ranks ranks(1, {.stretch_seconds = 1e-10});
  const Case c = Causal();
  ShardedCall call(*ranks.engines[0], c, test::RandomSharding(c, 1, 0), 0, 0);
  const auto plan = call.MakePlan({}).value();
  ASSERT_EQ(call.Run(*plan, *ranks.streams[0]), absl::OkStatus());
  ASSERT_EQ(ranks.streams[0]->Finish(), absl::OkStatus());
  EXPECT_EQ(JudgeCall(c, call), "");
  fake::Capture(ranks.handles[0].get(), [&] {
    EXPECT_THAT(call.Run(*plan, *ranks.streams[0]).message(), testing::HasSubstr("CUDA graph"));
  });
  ASSERT_EQ(call.Run(*plan, *ranks.streams[0]), absl::OkStatus());
  ASSERT_EQ(ranks.streams[0]->Finish(), absl::OkStatus());
  EXPECT_EQ(JudgeCall(c, call), "");
}

TEST_F(CudaTest, AnAbortedExchangeOnACallersStreamIsAFailure) {
  const Ranks ranks(2);
  const Case c = Causal();
  ShardedCall call(*ranks.engines[0], c, test::RandomSharding(c, 2, 0), 0, 0);
  const auto plan = call.MakePlan({Strategy::kRing}).value();
  ASSERT_EQ(call.Run(*plan, *ranks.streams[0]), absl::OkStatus());
  ranks.engines[0]->Abort();
  EXPECT_EQ(ranks.streams[0]->Finish().code(), absl::StatusCode::kAborted);
}

}  // namespace
}  // namespace ringfold::cuda

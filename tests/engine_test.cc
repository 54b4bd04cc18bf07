// engine/api.h, on the CPU.

#include <algorithm>

#include "engine/schedule/verifier.h"
#include "gmock/gmock.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/engines.h"
#include "tests/support/local_group.h"
#include "tests/support/local_transport.h"

namespace ringfold {
namespace {

using reference::Case;
using reference::MakeCase;
using reference::Oracle;
using test::ShardedCall;
using testing::HasSubstr;

std::vector<std::unique_ptr<Engine>> Engines(int world) {
  return test::MakeEngines(test::MakeLocalTransports(world),
                           [](int) { return cpu::CreateBackend(2); });
}

Case RandomPass(uint32_t seed) {
  const Case forward = reference::RandomCase(seed, {.with_dropout = true});
  return seed % 3 == 2 ? Oracle::MakeBackward(forward) : forward;
}

TEST(EngineTest, AnyRequestOnAnyShardsAndStrides) {
  for (const int world : {1, 2, 4}) {
    const auto engines = Engines(world);
    std::vector<Strategy> strategies = test::AllStrategies(world);
    strategies.push_back({});
    for (uint32_t seed = 0; seed < 154; ++seed) {
      const Case c = RandomPass(seed + 1000 * world);
      const Strategy strategy = strategies[seed / 4 % strategies.size()];
      const auto stream_of = [&](int rank) -> Stream& { return engines[rank]->stream(); };
      ASSERT_EQ(Oracle(c).Judge(test::RunSharded(engines, c, strategy, seed, stream_of)), "")
          << world << " ranks, " << strategy.Label() << ", seed " << seed << ": " << c.ToString();
    }
  }
}

TEST(EngineTest, TheVerifierProvesPlansOnTheCallersTensors) {
  constexpr int kWorld = 4;
  const auto engines = Engines(kWorld);
  for (const Case& forward :
       {MakeCase({2, 50, 50, 8, 2}, {.causal = true}), MakeCase({0, 9, 70, 3})}) {
    for (const Case& c : {forward, Oracle::MakeBackward(forward)}) {
      for (const Strategy strategy : test::AllStrategies(kWorld)) {
        for (uint32_t seed = 0; seed < 4; ++seed) {
          std::vector<Schedule> schedules(kWorld);
          for (int rank = 0; rank < kWorld; ++rank) {
            ShardedCall call(*engines[rank], c, test::RandomSharding(c, kWorld, seed), rank, seed);
            schedules[rank] = call.MakePlan(strategy).value()->schedule();
          }
          EXPECT_EQ(Verify(c.ToProblem(), schedules), absl::OkStatus()) << strategy.Label() << seed;
        }
      }
    }
  }
}

TEST(EngineTest, OneRankGivesTheServicesBitsAndCopiesNoInput) {
  const auto engines = Engines(1);
  test::LocalGroup service(test::MakeLocalTransports(1), [](int) { return cpu::CreateBackend(1); });
  for (uint32_t seed = 0; seed < 60; ++seed) {
    const Case c = RandomPass(seed);
    ShardedCall call(*engines[0], c, test::RandomSharding(c, 1, 0), 0, /*layout=*/seed % 4);
    const auto plan = call.MakePlan({}).value();
    for (const Step& step : plan->schedule().steps) {
      const auto* copy = std::get_if<Copy>(&step.operation);
      for (const Copy::Move move : copy != nullptr ? copy->moves : std::vector<Copy::Move>())
        EXPECT_FALSE(plan->schedule().buffers[move.from].bound) << c.ToString();
    }
    ASSERT_EQ(call.Run(*plan, engines[0]->stream()), absl::OkStatus());
    ASSERT_EQ(engines[0]->stream().Finish(), absl::OkStatus());
    const reference::Outputs want = service.Attend(c, {Strategy::kRing});
    reference::Outputs got = reference::BlankOutputs(c.ToProblem());
    call.Collect(got);
    EXPECT_TRUE(got.out.data == want.out.data && got.lse.data == want.lse.data &&
                got.dk.data == want.dk.data && got.dv.data == want.dv.data)
        << c.ToString();
  }
}

TEST(EngineTest, OnePlanRunsOnManyTensorsWithNoWaitBetween) {
  const auto engines = Engines(1);
  std::vector<Case> cases(5);
  std::vector<std::unique_ptr<ShardedCall>> calls(cases.size());
  for (size_t i = 0; i < cases.size(); ++i) {
    cases[i] = MakeCase({.queries = 200, .heads = 4, .kv_heads = 2}, {.causal = true}, i);
    calls[i] = std::make_unique<ShardedCall>(*engines[0], cases[i],
                                             test::RandomSharding(cases[i], 1, 0), 0, 0);
  }
  const auto plan = calls[0]->MakePlan({}).value();
  // Only the state: float32 out and lse.
  EXPECT_EQ(plan->workspace_bytes(), 200 * 4 * (16 + 1) * 4);
  for (const auto& call : calls)
    ASSERT_EQ(call->Run(*plan, engines[0]->stream()), absl::OkStatus());
  ASSERT_EQ(engines[0]->stream().Finish(), absl::OkStatus());
  for (size_t i = 0; i < cases.size(); ++i) {
    reference::Outputs outputs = reference::BlankOutputs(cases[i].ToProblem());
    calls[i]->Collect(outputs);
    EXPECT_EQ(Oracle(cases[i]).Judge(outputs), "");
  }
}

TEST(EngineTest, MistakesAreNamed) {
  const auto engines = Engines(2);
  Engine& engine = *engines[0];
  const Case c = MakeCase({.queries = 8, .heads = 2});
  const Sharding sharding = test::RandomSharding(c, 2, 1);
  ShardedCall call(engine, c, sharding, 0, 0);
  const auto plan = call.MakePlan({}).value();
  const auto with = [&](const std::function<void(Bindings&)>& change) {
    Bindings changed = call.bindings();
    change(changed);
    return changed;
  };
  const auto planning = [&](const Bindings& like, const Sharding& shards) {
    const absl::Status status = engine.MakePlan({}, shards, like).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
    return status.ToString();
  };
  const auto refusal = [&](const std::function<void(Bindings&)>& change) {
    return planning(with(change), sharding);
  };
  EXPECT_THAT(refusal([](Bindings& b) { b.v = {}; }), HasSubstr("'v' is missing"));
  EXPECT_THAT(refusal([](Bindings& b) { b.dq = b.q; }), HasSubstr("also needs 'dout'"));
  EXPECT_THAT(refusal([](Bindings& b) { b.q.shape[1] = 8; }),
              HasSubstr("the 4 tokens that rank 0 holds"));
  EXPECT_THAT(refusal([](Bindings& b) { b.k.strides[3] = 2; }), HasSubstr("stride of 1"));
  EXPECT_THAT(refusal([](Bindings& b) { b.k.strides[1] = -32; }), HasSubstr("negative"));
  EXPECT_THAT(refusal([](Bindings& b) { b.out.strides[2] = 0; }), HasSubstr("positive strides"));
  EXPECT_THAT(refusal([](Bindings& b) { b.lse.strides = {1}; }),
              HasSubstr("a stride for each axis"));
  EXPECT_THAT(planning(call.bindings(), {}), HasSubstr("one for each of the 2 ranks"));
  EXPECT_THAT(planning(call.bindings(), {{IndexSet({0, 4}), IndexSet({3, 7})}}),
              HasSubstr("overlap"));

  const int64_t bytes = plan->workspace_bytes();
  const std::shared_ptr<std::byte> memory = engine.Allocate(bytes).value();
  const auto running = [&](const Bindings& bindings, int64_t size) {
    return plan->Run(bindings, {memory.get(), memory.get() + size}, engine.stream()).ToString();
  };
  EXPECT_THAT(running(call.bindings(), bytes - 1), HasSubstr("the workspace has"));
  EXPECT_THAT(running(with([](Bindings& b) { b.q.strides[1] *= 2; }), bytes),
              HasSubstr("in the plan"));
  EXPECT_THAT(running(with([](Bindings& b) { b.k.data = nullptr; }), bytes), HasSubstr("not null"));
  EXPECT_THAT(
      running(with([](Bindings& b) { b.v.data = static_cast<float*>(b.v.data) + 1; }), bytes),
      HasSubstr("multiple of 16"));
  EXPECT_THAT(engine.Adopt(nullptr).status().ToString(), HasSubstr("not a GPU"));
}

TEST(EngineTest, AbortFreesARankWhosePeerNeverComes) {
  const auto engines = Engines(2);
  const Case c = MakeCase({.queries = 8});
  ShardedCall call(*engines[0], c, test::RandomSharding(c, 2, 0), 0, 0);
  const auto plan = call.MakePlan({Strategy::kRing}).value();
  ASSERT_EQ(call.Run(*plan, engines[0]->stream()), absl::OkStatus());
  engines[0]->Abort();
  EXPECT_FALSE(engines[0]->stream().Finish().ok());
}

}  // namespace
}  // namespace ringfold

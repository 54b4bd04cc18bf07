// Block masks and key indices: results on the CPU, and what their plans cost.

#include <cmath>
#include <cstdlib>
#include <functional>

#include "engine/problem/visibility.h"
#include "engine/schedule/verifier.h"
#include "engine/strategy/plan.h"
#include "gmock/gmock.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/local_group.h"
#include "tests/support/local_transport.h"

namespace ringfold::test {
namespace {

using reference::MakeCase;
using reference::MakeOutline;
using reference::Oracle;
using reference::RandomCase;

LocalGroup MakeGroup(int world, int threads = 1) {
  return {MakeLocalTransports(world), [threads](int) { return cpu::CreateBackend(threads); }};
}

using Rule = std::function<bool(int64_t query_block, int64_t key_block)>;

Case WithBlocks(Case c, int64_t size, const Rule& sees) {
  const int64_t down = CeilDiv(c.tensors.at("q").info.shape[1], size),
                across = CeilDiv(c.tensors.at("k").info.shape[1], size);
  c.options.block_size = {size, size};
  c.Add({"block_mask", DType::kBool, {down, across}},
        [&](int64_t i) { return sees(i / across, i % across); });
  return c;
}

GroupPlan PlanOf(const Problem& problem, Strategy strategy, int world) {
  return ChoosePlan(problem, strategy, world, HardwareNamed("h100-infiniband").value_or(Hardware{}))
      .value();
}

TEST(SparseTest, EveryStrategyIsRightBothWays) {
  for (const int world : {1, 2, 3, 4}) {
    LocalGroup group = MakeGroup(world);
    for (int seed = 1000 * world; seed < 1000 * world + 60; ++seed) {
      Case c = RandomCase(
          seed,
          {.longest = seed % 10 == 0 ? 500 : 100, .with_dropout = true, .sparse_percent = 100});
      if (seed % 3 == 0) c = Oracle::MakeBackward(c, seed);
      const Oracle oracle(c);
      for (const Strategy strategy : AllStrategies(world)) {
        ASSERT_EQ(oracle.Judge(group.Attend(c, strategy, 1 + seed % 3)), "")
            << strategy.Label() << " on " << world << ", seed " << seed << ": " << c.ToString();
      }
    }
  }
}

TEST(SparseTest, NeitherThreadsNorPortionsChangeABit) {
  LocalGroup one = MakeGroup(2, 1), three = MakeGroup(2, 3);
  for (int seed = 0; seed < 30; ++seed) {
    Case c = RandomCase(seed, {.longest = 600, .dims = {8}, .sparse_percent = 100});
    if (seed % 2 == 0) c = Oracle::MakeBackward(c, seed);
    const Outputs a = one.Attend(c, {Strategy::kZigzag}),
                  b = three.Attend(c, {Strategy::kZigzag}, 5);
    EXPECT_TRUE(a.out.data == b.out.data && a.lse.data == b.lse.data && a.dk.data == b.dk.data &&
                a.dv.data == b.dv.data)
        << seed << ": " << c.ToString();
  }
}

TEST(SparseTest, AHiddenNanReachesNoResult) {
  LocalGroup group = MakeGroup(2);
  Case c = WithBlocks(MakeCase({.queries = 300}), 23,
                      [](int64_t i, int64_t j) { return j != 5 && (i + j) % 3 != 0; });
  const Outputs clean = group.Attend(c, {Strategy::kRing});
  for (const char* name : {"k", "v"}) {
    for (int64_t key = 115; key < 138; ++key) c.tensors.at(name).Set(16 * key, NAN);
  }
  EXPECT_TRUE(group.Attend(c, {Strategy::kRing}).out.data == clean.out.data);
}

TEST(SparseTest, FlopsAreThoseOfTheVisiblePairs) {
  constexpr int64_t kTokens = 333, kPicks = 7;
  const Rule sees = [](int64_t i, int64_t j) { return (7 * i + 3 * j) % 5 < 2; };
  const auto pick = [](int64_t i) { return i % 4 == 0 ? -1 : i * 31 % kTokens; };
  Case c = WithBlocks(
      MakeOutline({.queries = kTokens, .heads = 3}, {.causal = true, .window_left = 100}), 20,
      sees);
  const auto is_seen = [&](int64_t i, int64_t j) {
    return j >= 0 && j <= i && i - j <= 100 && sees(i / 20, j / 20);
  };
  int64_t in_blocks = 0, picked = 0;
  for (int64_t i = 0; i < kTokens * kTokens; ++i)
    in_blocks += is_seen(i / kTokens, i % kTokens) ? 1 : 0;
  for (int64_t i = 0; i < kTokens * kPicks; ++i) picked += is_seen(i / kPicks, pick(i)) ? 1 : 0;
  EXPECT_EQ(CountFlops(c.ToProblem()), in_blocks * 3 * 4 * 16);
  c.Add({"key_indices", DType::kInt32, {1, kTokens, kPicks}}, pick);
  EXPECT_EQ(CountFlops(c.ToProblem()), picked * 3 * 4 * 16);
}

TEST(SparseTest, WhatAMaskWouldGrowToIsRefusedFromItsShape) {
  const auto check = [](int64_t batch, int64_t heads, std::vector<TensorInfo> tensors) {
    for (const char* name : {"q", "k", "v"})
      tensors.push_back({name, DType::kFloat16, {batch, 32768, heads, 1}});
    AttendOptions options;
    options.block_size = {1, 32768};
    options.memory_limit = 1024 * kMiB;
    return CheckAttend(tensors, options).status().code();
  };
  const TensorInfo shared{"block_mask", DType::kBool, {32768, 1}};
  EXPECT_EQ(check(2, 1, {shared}), absl::StatusCode::kOk);
  EXPECT_EQ(check(4096, 1, {shared}), absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(check(1, 1024,
                  {{"block_mask", DType::kInt8, {1024, 32768, 1}},
                   {"block_patterns", DType::kBool, {0, 1, 32768}}}),
            absl::StatusCode::kResourceExhausted);
}

TEST(SparseTest, NoKeyTravelsToARankThatDoesNotSeeIt) {
  const Rule sees = [](int64_t i, int64_t j) { return i == j || j == (i * i + 20) % 64; };
  const Problem problem = WithBlocks(MakeOutline({.queries = 8192}), 128, sees).ToProblem();
  for (const Strategy::Kind kind : {Strategy::kRing, Strategy::kZigzag, Strategy::kAllgather}) {
    int64_t moved = 0;
    for (const Schedule& schedule : PlanAllRanks(problem, {kind}, 8)) {
      const Port& port = *std::ranges::find(schedule.inputs, kQueryInput, &Port::tensor);
      IndexSet seen;
      for (const Range run : schedule.buffers[port.buffer].tokens.runs()) {
        for (int64_t i = run.begin / 128; i < CeilDiv(run.end, 128); ++i) {
          for (int64_t j = 0; j < 64; ++j) {
            if (sees(i, j)) seen = Union(seen, IndexSet(Range{128 * j, 128 * j + 128}));
          }
        }
      }
      for (const Step& step : schedule.steps) {
        const auto* exchange = std::get_if<Exchange>(&step.operation);
        if (exchange == nullptr) continue;
        for (const Exchange::Message& message : exchange->receives) {
          const IndexSet keys = schedule.buffers[message.buffer].tokens.Slice(message.offsets);
          EXPECT_TRUE(seen.Contains(keys)) << Strategy{kind}.Label();
          moved += keys.size();
        }
      }
    }
    EXPECT_GT(moved, 0);
  }
}

TEST(SparseTest, AutoBalancesUnevenMasks) {
  const std::vector<Rule> rules = {
      // 32 frames of 32 blocks, with a window in time and in space.
      [](int64_t i, int64_t j) {
        return std::abs(i / 32 - j / 32) <= 4 && std::abs(i % 32 - j % 32) <= 5;
      },
      // Global tokens, and a band.
      [](int64_t i, int64_t j) { return i < 4 || j < 4 || std::abs(i - j) <= 8; },
      // A shared prefix, and branches of growing lengths.
      [](int64_t i, int64_t j) { return j <= i && (j < 256 || std::ilogb(i) == std::ilogb(j)); }};
  for (size_t rule = 0; rule < rules.size(); ++rule) {
    const Problem problem =
        WithBlocks(MakeOutline({1, 128 << 10, 128 << 10, 32, 8, 128, 128, DType::kBFloat16}), 128,
                   rules[rule])
            .ToProblem();
    for (const int world : {8, 64}) {
      for (const Strategy strategy : {Strategy{}, {Strategy::kZigzag}}) {
        const GroupPlan plan = PlanOf(problem, strategy, world);
        EXPECT_LE(plan.estimate.balance, 1.05)
            << "rule " << rule << " on " << world << ": " << plan.strategy.Label();
        EXPECT_EQ(Verify(problem, plan.schedules), absl::OkStatus());
      }
    }
  }
}

TEST(SparseTest, TheVerifierFindsAVisibleBlockThatNobodyComputes) {
  const Case dense = MakeOutline({.queries = 1024});
  const Problem own =
      WithBlocks(dense, 128, [](int64_t i, int64_t j) { return i == j; }).ToProblem();
  const Problem more = WithBlocks(dense, 128, [](int64_t i, int64_t j) {
                         return i == j || (i == 1 && j == 6);
                       }).ToProblem();
  const std::vector<Schedule> schedules = PlanAllRanks(own, {Strategy::kRing}, 4);
  EXPECT_EQ(Verify(own, schedules), absl::OkStatus());
  EXPECT_FALSE(Verify(more, schedules).ok());
}

}  // namespace
}  // namespace ringfold::test

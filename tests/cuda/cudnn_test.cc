// The real backend, cuDNN's real frontend and our real graphs, on the double of cuDNN's engine.

#include <cmath>
#include <cstdlib>
#include <future>
#include <numeric>
#include <random>

#include "engine/reference/self_test.h"
#include "gmock/gmock.h"
#include "kernels/cuda/cudnn_graphs.h"
#include "kernels/cuda/cudnn_kernel.h"
#include "tests/cuda/fixture.h"
#include "tests/support/engines.h"

namespace ringfold::cuda {
namespace {

using reference::Case;
using reference::MakeCase;
using reference::Oracle;
using test::LocalGroup;
using testing::HasSubstr;

constexpr DType kBf16 = DType::kBFloat16;

class CudnnTest : public CudaTest {
 protected:
  void TearDown() override {
    unsetenv("FAKE_CUDNN_FAULT");
    CudaTest::TearDown();
  }

  // With tiles of 2 rows and heads of any size, so that small requests are cut in every way.
  static BackendOptions Options(int64_t scratch_bytes = 4 * kMiB, double speed = 1) {
    BackendOptions options{
        .scratch_bytes = scratch_bytes,
        .kernels = KernelSet(CudnnKernel(OpenCudnn(OpenGpu(0)).value(), {.tile = 2}))};
    for (KernelTraits& family : options.kernels.families) {
      if (family.kernel != "cudnn") continue;
      family.least_flops = 0;
      family.speed = speed;
      family.refuses = family.refuses.Without({Feature::kHeadsBelow64});
    }
    options.kernels.on_refusal = [](const absl::Status& status) { ADD_FAILURE() << status; };
    return options;
  }

  static std::string JudgeLibrary(const Case& c, const reference::Outputs& outputs) {
    return Oracle(c).Judge(outputs, /*weights_are_rounded=*/true, reference::PartialRoundings(c));
  }
  static int Launches(const std::string& kernel = "cudnn") {
    return fake::LaunchedKernels()[kernel];
  }

  // Packed sequences with any diagonal and band.
  static Case RandomBand(uint32_t seed, bool backward) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
    std::vector<int64_t> queries(1 + below(3)), keys;
    for (int64_t& count : queries) {
      count = below(70);
      keys.push_back(below(2) == 0 ? count : below(90));
    }
    queries.push_back(33);
    keys.push_back(40);
    const int64_t kv_heads = 1 + below(2);
    Case c = MakeCase(
        {0, std::reduce(queries.begin(), queries.end()), std::reduce(keys.begin(), keys.end()),
         kv_heads * (1 + below(3)), kv_heads, 8 * (1 + below(2)), 8 * (1 + below(2)),
         backward || below(2) == 0 ? kBf16 : DType::kFloat16},
        {.window_left = below(2) == 0 ? -1 : below(40),
         .window_right = below(3) == 0 ? -1 : below(2) * below(30)},
        seed);
    reference::AddBoundaries(c, "cu_seqlens_q", queries);
    reference::AddBoundaries(c, "cu_seqlens_k", keys);
    const int64_t heads = c.tensors["q"].info.shape[1];
    if (below(4) == 0) c.Add({"sinks", DType::kFloat32, {heads}}, [](int64_t h) { return h; });
    if (const int64_t extra = below(6); extra == 0) {
      c.options.softcap = 3;
    } else if (extra == 1) {
      c.Add({"alibi_slopes", DType::kFloat32, {heads}},
            [](int64_t h) { return 0.1 / static_cast<double>(h + 1); });
    }
    return backward ? Oracle::MakeBackward(c) : c;
  }

  static void TryRandomBands(bool backward) {
    int launches = 0;
    for (uint32_t seed = 0; seed < 72; ++seed) {
      const int world = 1 + static_cast<int>(seed % 3);
      // Little scratch memory, or a low rate, makes for many pieces.
      LocalGroup group = MakeGroup(world, Options(seed % 4 == 0 && backward ? 24 << 10 : 4 * kMiB,
                                                  seed % 4 == 1 ? 5e-9 : 1));
      group.sets_results_apart = seed % 2 == 0;
      const std::vector<Strategy> strategies = test::AllStrategies(world);
      const Strategy strategy = strategies[seed / 3 % strategies.size()];
      const Case c = RandomBand(seed, backward);
      fake::Behave({.seed = seed, .starves_high_priority = true});
      ASSERT_EQ(JudgeLibrary(c, group.Attend(c, strategy, 1 + seed % 2)), "")
          << "seed " << seed << ", " << strategy.Label() << ": " << c.ToString();
      const bool is_ours = !backward && c.Find("alibi_slopes") != nullptr;
      EXPECT_TRUE(!is_ours || Launches() == 0);
      launches += is_ours || Launches() > 0 ? 1 : 0;
    }
    EXPECT_GT(launches, 66);
  }
};

TEST_F(CudnnTest, RandomBandsForward) { TryRandomBands(/*backward=*/false); }

TEST_F(CudnnTest, RandomBandsBackward) { TryRandomBands(/*backward=*/true); }

TEST_F(CudnnTest, PrefillOverScatteredPages) {
  for (uint32_t seed = 0; seed < 30; ++seed) {
    LocalGroup group = MakeGroup(1 + static_cast<int>(seed % 3), Options());
    group.sets_results_apart = true;
    const Case c = RandomBand(seed, /*backward=*/false);
    fake::Behave({.starves_high_priority = true});
    const Strategy strategy{seed % 5 == 0 ? Strategy::kPassKeys : Strategy::kPassQueries};
    ASSERT_EQ(JudgeLibrary(c, group.Step(c, strategy, /*appended=*/9,
                                         /*page_tokens=*/seed % 2 == 0 ? 4 : 16)),
              "")
        << seed << ": " << c.ToString();
  }
  // Each rank's many pages are one piece.
  LocalGroup group = MakeGroup(2, Options());
  Case c = MakeCase({.batch = 0, .queries = 20, .keys = 400, .dtype = kBf16});
  reference::AddBoundaries(c, "cu_seqlens_q", {20});
  reference::AddBoundaries(c, "cu_seqlens_k", {400});
  fake::Behave({.starves_high_priority = true});
  EXPECT_EQ(JudgeLibrary(c, group.Step(c, {Strategy::kPassQueries}, 20, 4)), "");
  EXPECT_EQ(Launches(), 2);
}

TEST_F(CudnnTest, MoreKeysThanABucketHolds) {
  LocalGroup group = MakeGroup(1, Options());
  group.sets_results_apart = true;
  const Case c =
      MakeCase({.queries = 5, .keys = 4500, .head_dim = 8, .dtype = kBf16}, {.causal = true});
  EXPECT_EQ(JudgeLibrary(c, group.Attend(c, {Strategy::kRing})), "");
  EXPECT_EQ(Launches(), 3);
}

TEST_F(CudnnTest, WhatIsHiddenReachesNoResult) {
  LocalGroup group = MakeGroup(1, Options());
  for (const bool backward : {false, true}) {
    const Case forward = MakeCase({.batch = 2, .queries = 40, .head_dim = 8, .dtype = kBf16},
                                  {.causal = true, .window_left = 9});
    const Case clean = backward ? Oracle::MakeBackward(forward) : forward;
    const reference::Outputs want = group.Attend(clean, {Strategy::kRing});
    for (const auto& [name, array] : clean.tensors) {
      for (const double bad : {double{NAN}, HUGE_VAL, 3e38}) {
        Case c = clean;
        c.tensors[name].Set(name == "lse" ? 20 : 8 * 20, bad);
        group.sets_results_apart = std::isnan(bad);
        const reference::Outputs got = group.Attend(c, {Strategy::kRing});
        for (const auto part :
             {&reference::Outputs::out, &reference::Outputs::dk, &reference::Outputs::dv}) {
          for (int64_t i = 0; i < std::ssize((got.*part).data) / 2; ++i) {
            // Token 20 meets the 9 on either side. The other sequence keeps its very bits.
            if (i / 8 >= 40) {
              ASSERT_EQ((got.*part)[i], (want.*part)[i]) << name << " " << bad << " " << i;
            } else if (std::abs(i / 8 - 20) > 9) {
              ASSERT_TRUE(std::isfinite((got.*part)[i])) << name << " " << bad << " " << i;
            }
          }
        }
      }
    }
  }
}

TEST_F(CudnnTest, TheBitsDependNeitherOnSlicesNorOnWhoWritesTheResult) {
  LocalGroup group = MakeGroup(1, Options(4 * kMiB, 5e-9));
  for (const bool backward : {false, true}) {
    const Case c = RandomBand(2, backward);
    group.sets_results_apart = false;
    const reference::Outputs first = group.Attend(c, {Strategy::kRing});
    group.sets_results_apart = true;
    EXPECT_TRUE(HaveTheSameBits(first, group.Attend(c, {Strategy::kRing}, 5)));
  }
}

TEST_F(CudnnTest, ASoleBlockNeedsNoMerge) {
  LocalGroup group = MakeGroup(1, Options());
  group.sets_results_apart = true;
  const Case c = MakeCase({.batch = 3, .queries = 30, .dtype = kBf16}, {.causal = true});
  EXPECT_EQ(Judge(c, group.Attend(c, {Strategy::kHeads})), "");
  EXPECT_EQ(Launches(), 1);
  EXPECT_EQ(Launches("fold_rows") + Launches("merge_rows"), 0);
}

TEST_F(CudnnTest, OurKernelTakesWhatCudnnRefuses) {
  setenv("FAKE_CUDNN_FAULT", "refuse:forward", 1);
  BackendOptions options = Options();
  absl::Status refusal;
  options.kernels.on_refusal = [&](const absl::Status& status) { refusal = status; };
  LocalGroup group = MakeGroup(1, options);
  EXPECT_EQ(Try(group, MakeCase({.queries = 30, .dtype = kBf16}), {Strategy::kRing}), "");
  EXPECT_THAT(refusal.message(), HasSubstr("cuDNN failed to plan"));
}

TEST_F(CudnnTest, APlanThatIsBeingBuiltHoldsUpNoOtherRequest) {
  LocalGroup group = MakeGroup(1, Options());
  const Case forward = MakeCase({.queries = 30, .dtype = kBf16}),
             backward = Oracle::MakeBackward(forward);
  fake::HoldBackwardPlans(true);
  std::future<reference::Outputs> held =
      std::async(std::launch::async, [&] { return group.Attend(backward, {Strategy::kRing}); });
  fake::AwaitHeldPlan();
  EXPECT_EQ(JudgeLibrary(forward, group.Attend(forward, {Strategy::kRing})), "");
  fake::HoldBackwardPlans(false);
  EXPECT_EQ(JudgeLibrary(backward, held.get()), "");
}

TEST_F(CudnnTest, WorksOnTheCallersTensorsRunAfterRun) {
  for (uint32_t seed = 0; seed < 16; ++seed) {
    BackendOptions options = Options();
    if (seed % 4 >= 2) options.stretch_seconds = 1e-10;
    const auto engines = test::MakeEngines(
        Connect(1), [&](int) { return CreateBackend(OpenGpu(0), options).value(); });
    const Case c = RandomBand(seed, /*backward=*/seed % 2 == 1);
    test::ShardedCall call(*engines[0], c, test::RandomSharding(c, 1, seed), 0, seed / 4);
    const auto plan = call.MakePlan({}).value();
    for (int run = 0; run < 2; ++run) {
      test::ShardedCall other(*engines[0], c, test::RandomSharding(c, 1, seed), 0, seed / 4);
      const int before = Launches();
      ASSERT_EQ(other.Run(*plan, engines[0]->stream()), absl::OkStatus());
      ASSERT_EQ(engines[0]->stream().Finish(), absl::OkStatus());
      reference::Outputs outputs = reference::BlankOutputs(c.ToProblem());
      other.Collect(outputs);
      EXPECT_EQ(JudgeLibrary(c, outputs), "") << seed;
      EXPECT_EQ(Launches() > before, CountFlops(plan->problem()) > 0) << seed;
    }
  }
}

TEST_F(CudnnTest, TheSelfTestPassesEachFamilyAndCatchesAWrongOne) {
  const BackendOptions options = Options();
  const auto backend = CreateBackend(OpenGpu(0), options).value();
  for (const KernelTraits& family : options.kernels.families) {
    if (family.kernel != "cudnn") continue;
    fake::Behave({.starves_high_priority = true});
    // The wrong one writes nothing, so it goes before the scratch memory has the right results.
    setenv("FAKE_CUDNN_FAULT", "wrong:backward", 1);
    EXPECT_EQ(reference::CheckFamily(*backend, family, 16).ok(),
              !family.needs.HasAny({Feature::kBackward}))
        << family.family;
    unsetenv("FAKE_CUDNN_FAULT");
    const int before = Launches();
    EXPECT_EQ(reference::CheckFamily(*backend, family, 16), absl::OkStatus()) << family.family;
    EXPECT_GT(Launches(), before) << family.family;
  }
}

}  // namespace
}  // namespace ringfold::cuda

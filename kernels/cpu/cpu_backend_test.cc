// The kernels against the float64 oracle, on every instruction set that this processor has.

#include "kernels/cpu/cpu_backend.h"

#include <cmath>
#include <cstring>
#include <vector>

#include "engine/base/util.h"
#include "gmock/gmock.h"
#include "hwy/targets.h"
#include "kernels/cpu/amx.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/merge.h"
#include "tests/support/biases.h"
#include "tests/support/local_group.h"
#include "tests/support/local_transport.h"

namespace ringfold::cpu {
namespace {

using reference::Case;
using reference::MakeCase;
using reference::Oracle;

constexpr AttendOptions kCausal{.causal = true};
constexpr DType kTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
// Large enough for AMX, with several blocks of keys.
constexpr int64_t kLength = 600, kDim = 24;

class KernelTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_STREQ(InstructionSet(),
                 GetParam() == HWY_AVX3_SPR && HasAmx() ? "AMX" : hwy::TargetName(GetParam()));
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  static reference::Outputs Attend(const Case& c, int world = 1, int threads = 1,
                                   int64_t portions = 1) {
    test::LocalGroup group(test::MakeLocalTransports(world),
                           [&](int) { return CreateBackend(threads); });
    return group.Attend(c, {Strategy::kZigzag}, portions);
  }
};

TEST_P(KernelTest, RandomMixesOfEveryOption) {
  for (int seed = 0; seed < 250; ++seed) {
    // Some span several blocks of keys.
    const Case c =
        reference::RandomCase(seed, {.longest = seed % 5 == 0 ? 600 : 150, .with_dropout = true});
    ASSERT_EQ(Oracle(c).Judge(Attend(c, 1 + seed % 2)), "")
        << "seed " << seed << ": " << c.ToString();
  }
}

TEST_P(KernelTest, GradientsOfRandomMixes) {
  for (int seed = 0; seed < 120; ++seed) {
    const Case c = Oracle::MakeBackward(
        reference::RandomCase(seed, {.longest = seed % 10 == 0 ? 400 : 150, .with_dropout = true}),
        seed);
    ASSERT_EQ(Oracle(c).Judge(Attend(c, 1 + seed % 2)), "")
        << "seed " << seed << ": " << c.ToString();
  }
}

TEST_P(KernelTest, RandomMixesOfLargeTiles) {
  for (int seed = 0; seed < 40; ++seed) {
    const Case c = reference::RandomCase(
        seed, {.longest = kLength, .most_sequences = 1, .dims = {17, 33}, .with_dropout = true});
    const Case pass = seed % 3 == 0 ? Oracle::MakeBackward(c, seed) : c;
    ASSERT_EQ(Oracle(pass).Judge(Attend(pass)), "") << "seed " << seed << ": " << pass.ToString();
  }
}

TEST_P(KernelTest, DecodeStepsOfRandomContexts) {
  test::LocalGroup group(test::MakeLocalTransports(1), [](int) { return CreateBackend(2); });
  for (int seed = 0; seed < 120; ++seed) {
    const Case c = reference::RandomStepCase(seed, {.longest = 90, .dims = {1, 17, 64, 80}});
    ASSERT_EQ(Oracle(c).Judge(group.Step(c, {Strategy::kPassQueries}, seed % 3, 1 + seed)), "")
        << "seed " << seed << ": " << c.ToString();
  }
}

// AVX2 reads such values in another way.
TEST_P(KernelTest, DecodeStepsOfTokensOfFourKiB) {
  for (const auto& [head_dim, value_dim] : {std::pair{128, 128}, {192, 64}, {37, 219}, {250, 6}}) {
    for (const int64_t group : {1, 3, 5}) {
      const Case c = MakeCase({.queries = 1,
                               .keys = 77,
                               .heads = 8 * group,
                               .kv_heads = 8,
                               .head_dim = head_dim,
                               .value_dim = value_dim,
                               .dtype = DType::kBFloat16});
      EXPECT_EQ(Oracle(c).Judge(Attend(c)), "") << c.ToString();
    }
  }
}

TEST_P(KernelTest, HeadSizesAtEveryEdge) {
  for (const int64_t dim : {1, 2, 5, 7, 15, 16, 33, 63, 64, 65, 128, 255, 575, 576}) {
    for (const DType dtype : kTypes) {
      const Case c = MakeCase(
          {.queries = 67, .keys = 70, .head_dim = dim, .value_dim = 577 - dim, .dtype = dtype},
          kCausal);
      for (const Case& pass : {c, Oracle::MakeBackward(c)})
        ASSERT_EQ(Oracle(pass).Judge(Attend(pass)), "") << pass.ToString();
    }
  }
}

TEST_P(KernelTest, ManyTilesGiveTheSameBitsOnAnyThreadsAndPortions) {
  const auto make = [](int64_t queries, int64_t keys, int64_t dim = 4) {
    return MakeCase({.queries = queries, .keys = keys, .heads = 4, .kv_heads = 2, .head_dim = dim},
                    kCausal);
  };
  for (const Case& c :
       {make(230, 25'000), make(900, 9000), make(2, 25'000), Oracle::MakeBackward(make(230, 4500)),
        make(420, 700, 64), Oracle::MakeBackward(make(420, 420, 64))}) {
    const reference::Outputs plain = Attend(c);
    EXPECT_EQ(Oracle(c).Judge(plain), "");
    for (const auto& [threads, portions] : {std::pair{3, 1}, {1, 7}, {4, 100}}) {
      const reference::Outputs other = Attend(c, 1, threads, portions);
      EXPECT_TRUE(other.out.data == plain.out.data && other.lse.data == plain.lse.data &&
                  other.dk.data == plain.dk.data && other.dv.data == plain.dv.data)
          << threads << " threads, " << portions << " portions: " << c.ToString();
    }
  }
}

TEST(SweepTest, ManyWindowsGiveTheSameBitsInAnyPortions) {
  Case documents = MakeCase({.batch = 0, .queries = 40'000, .head_dim = 1}, kCausal);
  reference::AddBoundaries(documents, "cu_seqlens_q", std::vector<int64_t>(20'000, 2));
  // With so many heads, a tile has one token.
  const Case tall =
      MakeCase({.queries = 600, .keys = 3, .heads = 768, .kv_heads = 1, .head_dim = 1});
  for (const Case& c :
       {documents, tall, Oracle::MakeBackward(tall),
        MakeCase({.queries = 5, .keys = 2'200'000, .head_dim = 1}),
        Oracle::MakeBackward(MakeCase({.queries = 3, .keys = 600'000, .head_dim = 1}, kCausal))}) {
    test::LocalGroup group(test::MakeLocalTransports(1), [](int) { return CreateBackend(2); });
    const reference::Outputs whole = group.Attend(c, {Strategy::kRing}),
                             cut = group.Attend(c, {Strategy::kRing}, 13);
    EXPECT_EQ(Oracle(c).Judge(whole), "") << c.ToString();
    EXPECT_TRUE(cut.out.data == whole.out.data && cut.dk.data == whole.dk.data) << c.ToString();
  }
}

TEST_P(KernelTest, StackingTilesChangesNoBit) {
  for (int seed = 0; seed < 20; ++seed) {
    const Case c = reference::RandomCase(
        seed, {.longest = 2500, .most_sequences = 2, .dims = {2, 3}, .with_dropout = true});
    const int world = 1 + seed % 2;
    // With many threads and few tasks to a portion, each tile runs alone.
    const reference::Outputs stacked = Attend(c, world), apart = Attend(c, world, 16, 20);
    ASSERT_TRUE(stacked.out.data == apart.out.data && stacked.lse.data == apart.lse.data)
        << "seed " << seed << ": " << c.ToString();
  }
}

TEST_P(KernelTest, ScoresFarFromZero) {
  for (const double key : {-32.0, 32.0}) {
    Case c = MakeCase({.queries = 70, .keys = kLength, .head_dim = 64}, {.scale = 1});
    c.Add(c.tensors["q"].info, [](int64_t) { return 32; });
    c.Add(c.tensors["k"].info, [&](int64_t) { return key; });
    EXPECT_EQ(Oracle(c).Judge(Attend(c)), "");
  }
}

TEST_P(KernelTest, OneKeyThatStandsOutAnywhereRulesADecodeStep) {
  constexpr int64_t kKeys = 100;
  for (int64_t key = 0; key < kKeys; key += 3) {
    Case c = MakeCase({.queries = 1, .keys = kKeys, .head_dim = 1}, {.scale = 1});
    c.tensors["q"].Set(0, 1);
    c.tensors["k"].Set(key, 200);  // Its weight overflows under any other top.
    EXPECT_EQ(Oracle(c).Judge(Attend(c)), "") << "key " << key;
    c.tensors["k"].Set(key, NAN);
    EXPECT_TRUE(std::isnan(Attend(c).out[0])) << "key " << key;
  }
}

TEST_P(KernelTest, ALateKeyMayStandOutByAnyHeight) {
  for (const DType dtype : kTypes) {
    for (const double height : {3.0, 6.5, 12.0, 200.0}) {
      Case c = MakeCase({.queries = 70, .keys = 3 * 256, .head_dim = kDim, .dtype = dtype},
                        {.scale = 0.125});
      for (int64_t row = 0; row < 70; ++row) c.tensors["q"].Set(row * kDim, row % 5 == 0 ? 1 : 0);
      c.tensors["k"].Set(300 * kDim, 8 * height);
      EXPECT_EQ(Oracle(c).Judge(Attend(c)), "") << NameOf(dtype) << ", " << height;
    }
  }
}

TEST_P(KernelTest, WhatIsNotFiniteReachesOnlyTheRowsThatSeeIt) {
  constexpr int64_t kPoisoned = 341;
  for (const DType dtype : kTypes) {
    for (const auto& [name, poison] : {std::pair{"k", NAN}, {"v", NAN}, {"v", -INFINITY}}) {
      Case c = MakeCase({.queries = kLength, .head_dim = kDim, .dtype = dtype}, kCausal);
      c.tensors[name].Set(kPoisoned * kDim, poison);
      const reference::Outputs got = Attend(c);
      for (int64_t row = 0; row < kLength; ++row) {
        const double first = got.out[row * kDim];
        ASSERT_EQ(std::isnan(poison) ? std::isnan(first) : first == poison, row >= kPoisoned)
            << NameOf(dtype) << ", " << poison << " in " << name << ", row " << row;
        ASSERT_EQ(std::isfinite(got.out[row * kDim + 1]), row < kPoisoned || *name == 'v');
      }
    }
  }
}

TEST_P(KernelTest, AnInfiniteScoreIsCappedOrHidesItsKey) {
  for (const DType dtype : kTypes) {
    for (const auto& [name, softcap] : {std::pair{"k", 0.0}, {"k", 3.0}, {"q", 3.0}}) {
      Case c = MakeCase({.queries = 70, .keys = kLength, .head_dim = kDim, .dtype = dtype},
                        {.softcap = softcap});
      for (int64_t row = 0; row < 70; ++row) c.tensors["q"].Set(row * kDim, 1);
      c.tensors[name].Set((*name == 'k' ? 300 : 40) * kDim, kMinusInfinity);
      EXPECT_EQ(Oracle(c).Judge(Attend(c)), "") << name << ": " << c.ToString();
    }
  }
}

TEST_P(KernelTest, ARowChangesNoBitOfAnother) {
  for (const double poison : {1e3, double{NAN}}) {
    Case c = MakeCase({.queries = 70, .keys = 3 * 256, .head_dim = kDim});
    const reference::Outputs clean = Attend(c);
    c.tensors["q"].Set(40 * kDim, poison);
    const reference::Outputs got = Attend(c);
    for (int64_t i = 0; i < 70 * kDim; ++i)
      ASSERT_EQ(got.out[i] == clean.out[i], i / kDim != 40) << poison << ", " << i;
  }
}

TEST_P(KernelTest, NothingLingersFromAnEarlierRequest) {
  test::LocalGroup group(test::MakeLocalTransports(1), [](int) { return CreateBackend(1); });
  for (const DType dtype : kTypes) {
    Case dirty = Oracle::MakeBackward(MakeCase({.queries = 200, .head_dim = 96, .dtype = dtype}));
    for (const char* name : {"q", "k", "v", "dout"})
      dirty.Add(dirty.tensors[name].info, [](int64_t) { return NAN; });
    const Case c = MakeCase({.queries = 71, .keys = 99, .head_dim = 35, .dtype = dtype}, kCausal);
    for (const Case& pass : {c, Oracle::MakeBackward(c)}) {
      group.Attend(dirty, {Strategy::kRing});
      EXPECT_EQ(Oracle(pass).Judge(group.Attend(pass, {Strategy::kRing})), "") << pass.ToString();
    }
  }
}

TEST_P(KernelTest, NanInAMaskMakesItsRowNan) {
  for (const DType dtype : kTypes) {
    for (const DType mask : {dtype, DType::kFloat64}) {
      Case c =
          MakeCase({.queries = 40, .keys = 90, .head_dim = 64, .dtype = dtype}, {.causal = true});
      // Rows 0 and 1 have one each, but causality hides the first. Row 2 has nothing else to see.
      c.Add({"attn_mask", mask, {1, 1, 40, 90}}, [](int64_t i) {
        if (i == 89 || i == 95 || i == 185) return double{NAN};
        return i / 90 == 2 ? double{kMinusInfinity} : 0;
      });
      const reference::Outputs got = Attend(c, 2);
      for (int64_t row = 0; row < 40; ++row) {
        ASSERT_EQ(std::isnan(got.out[row * 64]), row == 1 || row == 2) << c.ToString();
        ASSERT_EQ(std::isnan(got.lse[row]), row == 1 || row == 2) << c.ToString();
      }
    }
  }
}

TEST_P(KernelTest, NoBiasMakesAResultDependOnThePlan) {
  test::LocalGroup group(test::MakeLocalTransports(4), [](int) { return CreateBackend(1); });
  int turn = 0;
  for (const Strategy strategy : test::AllStrategies(4)) {
    const DType dtype = kTypes[turn++ % 3];
    EXPECT_EQ(test::CheckHugeBiases(group, strategy, dtype), "") << strategy.Label();
    EXPECT_EQ(test::CheckWhatABiasHides(group, strategy, dtype), "") << strategy.Label();
  }
}

TEST_P(KernelTest, ARowMaskedWhollyByAHugeBiasIsTheMeanOfItsValues) {
  for (const double bias : {-1e9, -0x1.fffffep127}) {
    Case c = MakeCase({.queries = 5000, .head_dim = 1}, kCausal);
    c.Add(c.tensors["v"].info, [](int64_t key) { return key; });
    c.Add({"attn_mask", DType::kFloat32, {1, 1, 1, 5000}}, [&](int64_t) { return bias; });
    const reference::Outputs got = Attend(c, 3);
    for (int row = 0; row < 5000; ++row) {
      ASSERT_NEAR(got.out[row], row / 2.0, 1e-5 * row) << bias;
      ASSERT_EQ(got.lse[row], bias);
    }
  }
}

TEST_P(KernelTest, WhatAMaskHidesChangesNoBit) {
  for (const DType dtype : kTypes) {
    for (const TensorInfo& mask : {TensorInfo{"key_mask", DType::kBool, {1, kLength}},
                                   {"attn_mask", DType::kBool, {1, 1, 1, kLength}}}) {
      Case c = MakeCase({.queries = 70, .keys = kLength, .head_dim = kDim, .dtype = dtype});
      c.Add(mask, [](int64_t key) { return key != 300; });
      for (Case pass : {c, Oracle::MakeBackward(c)}) {
        const reference::Outputs clean = Attend(pass);
        for (const char* name : {"k", "v"}) pass.tensors[name].Set(300 * kDim, NAN);
        const reference::Outputs got = Attend(pass);
        EXPECT_TRUE(got.out.data == clean.out.data && got.dk.data == clean.dk.data &&
                    got.dv.data == clean.dv.data)
            << pass.ToString();
      }
    }
  }
}

TEST_P(KernelTest, AnOverflowedDoutReachesOnlyTheKeysThatItsRowSees) {
  constexpr int64_t kPoisoned = 141, kTokens = 300;
  for (const DType dtype : kTypes) {
    Case c = Oracle::MakeBackward(
        MakeCase({.queries = kTokens, .head_dim = kDim, .dtype = dtype}, kCausal));
    c.tensors["dout"].Set(kPoisoned * kDim, INFINITY);
    const reference::Outputs got = Attend(c, 2);
    for (int64_t i = 0; i < kTokens; ++i) {
      ASSERT_EQ(std::isfinite(got.out[i * kDim]), i != kPoisoned) << i;
      ASSERT_EQ(std::isfinite(got.dk[i * kDim]), i > kPoisoned) << i;
      ASSERT_EQ(std::isfinite(got.dv[i * kDim]), i > kPoisoned) << i;
    }
  }
}

TEST_P(KernelTest, ANaNInTheLseReachesTheKeysThatItsRowSees) {
  Case c = Oracle::MakeBackward(
      MakeCase({.queries = 70, .head_dim = kDim, .dtype = DType::kBFloat16}, kCausal));
  const uint32_t nan = 0x7fffffff;  // As CUDA writes it.
  std::memcpy(c.tensors["lse"].data.data(), &nan, sizeof(nan));
  const reference::Outputs got = Attend(c);
  for (const reference::Array* gradient : {&got.out, &got.dk, &got.dv})
    EXPECT_TRUE(std::isnan((*gradient)[0]) && std::isfinite((*gradient)[kDim]));
}

TEST_P(KernelTest, AScoreThatOverflowsOnceScaledIsNotDropped) {
  Case c = MakeCase({.queries = 70, .keys = kLength, .head_dim = kDim}, {.scale = 1e5});
  c.tensors["q"].Set(0, 1e17);
  c.tensors["k"].Set(300 * kDim, 1e17);
  EXPECT_TRUE(std::isnan(Attend(c, 1).out[0]));
}

TEST_P(KernelTest, MergeIgnoresEmptyRowsOfEitherSign) {
  constexpr int64_t kSize = 19;
  const auto rows = [](const std::vector<float>& values) {
    std::vector<float> out;
    for (const float value : values) out.insert(out.end(), kSize, value);
    return out;
  };
  std::vector<float> out = rows({NAN, NAN, 1, NAN}),
                     lse = {kMinusInfinity, kMinusInfinity, 0, kMinusInfinity};
  const std::vector<float> a = rows({NAN, 2, 5, 7}),
                           a_lse = {-kMinusInfinity, -1e30f, std::log(3.0f), 1};
  const std::vector<float> b = rows({NAN, NAN}), b_lse = {kMinusInfinity, kMinusInfinity};
  const auto bytes = [](const std::vector<float>& floats) {
    return reinterpret_cast<const std::byte*>(floats.data());
  };
  const std::vector<PartialRows> partials = {{{0, 4}, DType::kFloat32, bytes(a), a_lse.data()},
                                             {{1, 3}, DType::kFloat32, bytes(b), b_lse.data()}};
  MergeRows({out.data(), lse.data(), 4, kSize}, partials);
  EXPECT_THAT(out, testing::Pointwise(testing::FloatEq(), rows({0, 2, 4, 7})));
  EXPECT_THAT(lse, testing::Pointwise(testing::FloatEq(), std::vector<float>{kMinusInfinity, -1e30f,
                                                                             std::log(4.0f), 1}));
}

std::vector<int64_t> Targets() {
  std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  // Highway picks this one only on AMD's processors, but Sapphire Rapids can run it too.
  if (targets.front() == HWY_AVX3_SPR && targets[1] != HWY_AVX3_ZEN4)
    targets.push_back(HWY_AVX3_ZEN4);
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Targets, KernelTest, testing::ValuesIn(Targets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace ringfold::cpu

// Steps on the caller's paged cache, on the CPU.

#include <cmath>

#include "engine/runtime/host_stream.h"
#include "gmock/gmock.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/caches.h"
#include "tests/support/engines.h"
#include "tests/support/local_transport.h"

namespace ringfold {
namespace {

using reference::Case;
using reference::Oracle;
using reference::Outputs;
using testing::HasSubstr;

std::vector<std::unique_ptr<Engine>> Engines(int world, int threads = 2) {
  return test::MakeEngines(test::MakeLocalTransports(world),
                           [&](int) { return cpu::CreateBackend(threads); });
}

Outputs Step(const std::vector<std::unique_ptr<Engine>>& engines, const Case& c, int64_t appended,
             int64_t page_tokens, uint32_t seed, int64_t portions = 1) {
  return test::RunOnCaches(
      engines, c, appended, page_tokens, seed,
      [&](int rank) -> Stream& { return engines[rank]->stream(); }, portions);
}

TEST(CacheTest, AnyStepInAnyFormatOnAnyPages) {
  for (const int world : {1, 2, 3}) {
    const auto engines = Engines(world);
    for (uint32_t seed = 1000 * world; seed < 1000U * world + 150; ++seed) {
      Case c = reference::RandomStepCase(seed, {.longest = seed % 11 == 0 ? 700 : 90});
      c.options.diagonal = seed % 13 == 0 ? Diagonal::kGiven : Diagonal::kBottomRight;
      c.options.diagonal_offset = static_cast<int64_t>(seed % 31) - 5;
      if (seed % 7 < 2) reference::AddTreeMask(c, seed % 9, seed);
      ASSERT_EQ(Oracle(c).Judge(Step(engines, c, seed % 9, 1 + seed % 37, seed)), "")
          << world << " ranks, seed " << seed << ": " << c.ToString();
    }
  }
}

TEST(CacheTest, NeitherThreadsNorPortionsChangeABit) {
  const auto one = Engines(1, 1), three = Engines(1, 3);
  for (uint32_t seed = 0; seed < 8; ++seed) {
    const Case c = reference::RandomStepCase(seed, {.longest = 1500, .dims = {8}});
    const Outputs a = Step(one, c, 3, 100, seed), b = Step(three, c, 3, 100, seed, /*portions=*/5);
    EXPECT_TRUE(a.out.data == b.out.data && a.lse.data == b.lse.data) << seed;
  }
}

// With a window of one key, the output is the stored value itself.
TEST(CacheTest, EveryNumberOf16BitsIsRoundedAsTheFormatSays) {
  const auto engines = Engines(1);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    Case c = reference::MakeCase({0, 2048, 2048, 1, 1, 1, 33, dtype},
                                 {.causal = true, .window_left = 0});
    c.is_float8 = true;
    for (const char* name : {"cu_seqlens_q", "cu_seqlens_k"})
      reference::AddBoundaries(c, name, {2048});
    reference::Array& v = c.tensors.at("v");
    auto* bits = reinterpret_cast<uint16_t*>(v.data.data());
    for (int token = 0; token < 2048; ++token) {
      for (int d = 0; d < 32; ++d) *bits++ = 32 * token + d;
      // The last is up to 2^19 times as large, so that the others are subnormal codes, or none.
      v.Set(33 * token + 32, std::ldexp(v[33 * token], token % 20));
      ++bits;
    }
    const reference::Array expected = reference::RoundedToFloat8(v),
                           got = Step(engines, c, 5, 64, 0).out;
    for (int64_t i = 0; i < v.info.elements(); ++i) {
      // Processors may flush float32's subnormal numbers.
      if (std::abs(expected[i]) < 0x1p-126) continue;
      ASSERT_THAT(got[i], testing::NanSensitiveDoubleEq(expected[i]))
          << "from " << v[i] << " at " << i;
    }
  }
}

TEST(CacheTest, ALengthOrAPageOutOfRangeIsRefusedBeforeAnythingIsWritten) {
  const auto engines = Engines(1);
  Case c = reference::MakeCase({0, 2, 40});
  reference::AddBoundaries(c, "cu_seqlens_q", {1, 1});
  reference::AddBoundaries(c, "cu_seqlens_k", {20, 20});
  using B = CacheBindings;
  for (const auto& [member, index, value, words] :
       {std::tuple{&B::lengths, 1, 30, "sequence 1 has the length 30"},
        {&B::lengths, 1, -1, "sequence 1 has the length -1"},
        {&B::block_table, 7, 12, "block_table holds 12 at [1,1]"},
        {&B::block_table, 7, -1, "block_table holds -1 at [1,1]"},
        {&B::cu_seqlens_q, 2, 3, "cu_seqlens_q gives sequence 1 the tokens from 1 to 3"}}) {
    test::PagedCache cache(*engines[0], c, 8, 1, /*seed=*/1);
    const CachePlan plan = cache.Plan(20, 0, /*attends=*/true);
    static_cast<int32_t*>((cache.tensors().*member).data)[index] = value;
    InlineStream stream(engines[0]->stream());
    EXPECT_THAT(cache.Run(plan, stream).message(), HasSubstr(words));
    const TensorView& keys = cache.tensors().k_cache;
    EXPECT_THAT(std::span(static_cast<int32_t*>(keys.data), size_t{12} * 8 * 16),
                testing::Each(-1));
  }
}

}  // namespace
}  // namespace ringfold

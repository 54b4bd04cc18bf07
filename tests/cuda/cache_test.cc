// Steps on the caller's paged cache, under the emulator.

#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "tests/cuda/fixture.h"
#include "tests/support/caches.h"

namespace ringfold::cuda {
namespace {

using reference::Case;
using testing::Contains;
using testing::Key;
using testing::Pair;

reference::Outputs Step(const Ranks& ranks, const Case& c, int64_t appended, int64_t page_tokens,
                        uint32_t seed) {
  return test::RunOnCaches(ranks.engines, c, appended, page_tokens, seed,
                           [&](int rank) -> Stream& { return *ranks.streams[rank]; });
}

Case Decoding(int64_t head_dim, const std::vector<int64_t>& keys, DType dtype = DType::kBFloat16) {
  int64_t total = 0;
  for (const int64_t count : keys) total += count;
  Case c = reference::MakeCase({0, std::ssize(keys), total, 4, 2, head_dim, head_dim, dtype},
                               {.causal = true});
  reference::AddBoundaries(c, "cu_seqlens_q", std::vector<int64_t>(keys.size(), 1));
  reference::AddBoundaries(c, "cu_seqlens_k", keys);
  return c;
}

TEST_F(CudaTest, AnyStepInAnyFormatOnAnyPages) {
  for (const int world : {1, 2, 3}) {
    const Ranks ranks(world);
    for (uint32_t seed = 100 * world; seed < 100U * world + 36; ++seed) {
      Case c = reference::RandomStepCase(
          seed,
          {.longest = seed % 11 == 0 ? 200 : 70, .most_sequences = 3, .dims = {8, 24, 72, 16, 5}});
      if (seed % 7 < 2) reference::AddTreeMask(c, seed % 9, seed);
      fake::Behave({.seed = seed,
                    .starves_high_priority = seed % 3 > 0,
                    .kernels = {.backwards = seed % 2 == 1}});
      ASSERT_EQ(Judge(c, Step(ranks, c, seed % 9, 1 + seed % 37, seed)), "")
          << world << " ranks, seed " << seed << ": " << c.ToString();
    }
  }
}

TEST_F(CudaTest, EveryTensorCoreKernelReadsPagesInEveryFormat) {
  const Ranks ranks(2);
  uint32_t seed = 0;
  for (const auto& [dim, kernel] : {std::pair{64, "decode_f16_64"},
                                    {128, "decode_f16_128"},
                                    {200, "decode_f16_256"},
                                    {576, "decode_f16_576"}}) {
    for (const bool is_float8 : {false, true}) {
      Case c = Decoding(dim, {dim == 64 ? 900 : 150, 3}, DType::kFloat16);
      c.is_float8 = is_float8;
      c.is_latent = dim == 576;
      if (c.is_latent)
        c.Add(c.tensors.at("v").info, [&](int64_t i) { return c.tensors.at("k")[i]; });
      fake::Behave({.starves_high_priority = true});
      EXPECT_EQ(Judge(c, Step(ranks, c, 1, 16, ++seed)), "") << c.ToString();
      EXPECT_THAT(fake::LaunchedKernels(),
                  Contains(Key(absl::StrCat(kernel, is_float8 ? "_float8" : ""))));
    }
  }
}

TEST_F(CudaTest, AGraphOfThreeLaunchesDecodesWhileTheLengthsGrow) {
  const Ranks ranks(1);
  Stream& stream = *ranks.streams[0];
  // A sequence crosses pages, and comes to need a second split.
  const Case whole = Decoding(16, {259, 7});
  test::PagedCache cache(*ranks.engines[0], whole, 4, 1, /*seed=*/1);
  ASSERT_EQ(cache.Run(cache.Plan(kMaxTokens, 6, /*attends=*/false), stream), absl::OkStatus());
  ASSERT_EQ(stream.Finish(), absl::OkStatus());

  const CachePlan plan = cache.Plan(6, 5, /*attends=*/true);
  fake::Behave({});
  ASSERT_EQ(cache.Run(plan, stream), absl::OkStatus());
  EXPECT_THAT(fake::DriverCalls(), testing::ElementsAre(Pair("cuLaunchKernelEx", 3)));
  ASSERT_EQ(stream.Finish(), absl::OkStatus());
  const fake::Graph graph = fake::Capture(
      ranks.handles[0].get(), [&] { EXPECT_EQ(cache.Run(plan, stream), absl::OkStatus()); });
  EXPECT_EQ(graph.size(), 3);

  for (int32_t left = 4; left >= 0; --left) {
    const std::array<int32_t, 2> valid = {259 - left, 7 - left};
    for (const int n : {0, 1}) {
      static_cast<int32_t*>(cache.tensors().lengths.data)[n] = valid[n] - 1;
      for (const auto& [name, view] :
           {std::pair{"k", cache.tensors().k}, {"v", cache.tensors().v}}) {
        constexpr int64_t kTokenBytes = int64_t{2} * 16 * 2;
        std::memcpy(static_cast<std::byte*>(view.data) + n * kTokenBytes,
                    &whole.tensors.at(name).data[(259 * n + valid[n] - 1) * kTokenBytes],
                    kTokenBytes);
      }
    }
    for (const auto& node : graph) fake::LaunchOnStream(ranks.handles[0].get(), node);
    ASSERT_EQ(stream.Finish(), absl::OkStatus());
    Case c = whole;
    c.Add({"kv_valid_length", DType::kInt32, {2}}, [&](int64_t n) { return valid[n]; });
    EXPECT_EQ(Judge(c, cache.Results()), "") << left;
  }
}

TEST_F(CudaTest, ALengthOrAPageOutOfRangeMakesOnlyItsSequenceNaN) {
  const Ranks ranks(1);
  const Case c = Decoding(8, {20, 20});
  using B = CacheBindings;
  for (const auto& [member, index, value] : {std::tuple{&B::lengths, 1, 30},
                                             {&B::lengths, 1, -1},
                                             {&B::block_table, 7, 12},
                                             {&B::block_table, 7, -1}}) {
    test::PagedCache cache(*ranks.engines[0], c, 8, 1, /*seed=*/1);
    const CachePlan plan = cache.Plan(20, 0, /*attends=*/true);
    static_cast<int32_t*>((cache.tensors().*member).data)[index] = value;
    ASSERT_EQ(cache.Run(plan, *ranks.streams[0]), absl::OkStatus());
    ASSERT_EQ(ranks.streams[0]->Finish(), absl::OkStatus());
    const reference::Array out = cache.Results().out;
    for (int64_t i = 0; i < 64; ++i) EXPECT_EQ(std::isnan(out[i]), i >= 32) << i;
  }
}

}  // namespace
}  // namespace ringfold::cuda

// Contexts and decoding on the CUDA backend, under the emulator.

#include <unistd.h>

#include <map>
#include <numeric>
#include <vector>

#include "gmock/gmock.h"
#include "tests/cuda/fixture.h"

namespace ringfold::cuda {
namespace {

using reference::Case;
using reference::Outputs;
using test::LocalGroup;
using testing::Contains;
using testing::Key;
using testing::Pair;

constexpr DType kBf16 = DType::kBFloat16;
constexpr Strategy kPassQueries{Strategy::kPassQueries};

// Causal, with a context for each pair of lengths. They replace those of `shape`.
Case MakeStep(reference::Shape shape, const std::vector<int64_t>& queries,
              const std::vector<int64_t>& keys) {
  shape.batch = 0;
  shape.queries = std::reduce(queries.begin(), queries.end());
  shape.keys = std::reduce(keys.begin(), keys.end());
  Case c = reference::MakeCase(shape, {.causal = true});
  reference::AddBoundaries(c, "cu_seqlens_q", queries);
  reference::AddBoundaries(c, "cu_seqlens_k", keys);
  return c;
}

TEST_F(CudaTest, StepsOfContextsAreRightWhateverTravels) {
  for (const int world : {1, 2, 3}) {
    LocalGroup group = MakeGroup(world);
    for (uint32_t seed = 100 * world; seed < 100U * world + 14; ++seed) {
      Case c = reference::RandomStepCase(
          seed, {.longest = 60, .most_sequences = 3, .dims = {8, 24, 72, 5}});
      if (seed % 7 < 3) reference::AddTreeMask(c, seed % 5, seed);
      for (const Strategy strategy : {kPassQueries, {Strategy::kPassKeys}}) {
        fake::Behave({.seed = seed,
                      .starves_high_priority = seed % 3 > 0,
                      .kernels = {.backwards = seed % 2 == 1}});
        ASSERT_EQ(Judge(c, group.Step(c, strategy, seed % 5, 3 + seed % 37, 1 + seed % 3)), "")
            << strategy.Label() << ", seed " << seed << ": " << c.ToString();
      }
    }
  }
}

TEST_F(CudaTest, SplitsMergeToTheSameBitsInAnyOrderOfWarpsAndPortions) {
  LocalGroup group = MakeGroup(2);
  for (const DType dtype : {kBf16, DType::kFloat16, DType::kFloat32}) {
    // The contexts have 6, 18 and 3 rows for each KV head, and the last is not split.
    Case c = MakeStep({.heads = 6, .kv_heads = 2, .head_dim = 8, .value_dim = 16, .dtype = dtype},
                      {2, 6, 1}, {1500, 700, 9});
    c.options.window_left = 1300;
    c.options.softcap = 3;
    c.Add({"alibi_slopes", DType::kFloat32, {6}},
          [](int64_t h) { return 0.001 * static_cast<double>(h); });
    fake::Behave({.starves_high_priority = true});
    const Outputs first = group.Step(c, kPassQueries, 2, 100);
    EXPECT_EQ(Judge(c, first), "") << c.ToString();
    EXPECT_THAT(fake::LaunchedKernels(), Contains(Pair("merge_splits", 4)));
    fake::Behave({.kernels = {.backwards = true}});
    EXPECT_TRUE(HaveTheSameBits(first, group.Step(c, kPassQueries, 2, 100, 5)));
  }
}

TEST_F(CudaTest, AThousandPagesTakeOneLaunch) {
  LocalGroup group = MakeGroup(1);
  for (const auto& [queries, kernel] :
       {std::pair{1, "decode_bf16_64"}, {17, "attend_bf16_64_extras"}}) {
    const Case c = MakeStep({.head_dim = 8, .dtype = kBf16}, {queries}, {2000});
    fake::Behave({.starves_high_priority = true});
    EXPECT_EQ(Judge(c, group.Step(c, kPassQueries, 1, 2)), "");
    EXPECT_THAT(fake::LaunchedKernels(), Contains(Pair(kernel, 1)));
    EXPECT_THAT(fake::LaunchedKernels(), testing::Each(Pair(testing::_, testing::Le(2))));
  }
}

TEST_F(CudaTest, APrefillOverPagesGoesOnInLaterWaves) {
  LocalGroup group = MakeGroup(1);
  const Case c = MakeStep({.head_dim = 8, .dtype = kBf16}, {17, 70}, {32'780, 100});
  fake::Behave({.starves_high_priority = true});
  EXPECT_EQ(Judge(c, group.Step(c, kPassQueries, 17, 1000, 3)), "");
  EXPECT_THAT(fake::LaunchedKernels(), Contains(Pair("attend_bf16_64_extras", 2)));
}

TEST_F(CudaTest, PlainRequestsWithFewQueriesDecodeWithAnyGroupOfHeads) {
  LocalGroup group = MakeGroup(3);
  // Three ranks cut the groups unevenly. 70 heads are more than any tile's rows.
  for (const auto& [heads, kv_heads, dtype] :
       {std::tuple{10, 2, kBf16}, {140, 2, kBf16}, {40, 2, DType::kFloat32}}) {
    Case c = reference::MakeCase({.queries = 1,
                                  .keys = 800,
                                  .heads = heads,
                                  .kv_heads = kv_heads,
                                  .head_dim = 8,
                                  .dtype = dtype},
                                 {.dropout = 0.2});
    // A whole split is empty.
    c.Add({"key_mask", DType::kBool, {1, 800}}, [](int64_t j) { return j < 250 || j > 520; });
    for (const Strategy strategy : {Strategy{Strategy::kHeads}, {Strategy::kRing}}) {
      fake::Behave({.starves_high_priority = true});
      EXPECT_EQ(Try(group, c, strategy), "") << strategy.Label() << ": " << c.ToString();
      EXPECT_TRUE(fake::LaunchedKernels().contains("merge_splits"));
    }
  }
}

constexpr int64_t kChunk = PageSpace::kChunkBytes;

// Stands for a supervisor.
struct Holder {
  ~Holder() {
    for (const auto& [chunk, file] : files) close(file);
  }
  std::shared_ptr<PageSpace> NewSpace() {
    const auto hold = [this](int64_t chunk, int file) {
      if (const auto old = files.extract(chunk)) close(old.mapped());
      if (file >= 0 && status.ok()) files[chunk] = dup(file);
      return status;
    };
    return PageSpace::Create(OpenGpu(0), 3 * kChunk + 64, hold).value();
  }

  std::map<int64_t, int> files;
  absl::Status status;
};

TEST_F(CudaTest, KeptPagesOutliveTheirSpaceUntilTheyAreFreed) {
  Holder holder;
  const Range across{kChunk - 64, kChunk + 64}, last{3 * kChunk, 3 * kChunk + 64};
  const std::vector sevens(across.size(), std::byte{7});
  {
    const auto backend = CreateBackend(OpenGpu(0), {.pages = holder.NewSpace()}).value();
    Slab& slab = backend->slab();
    const Slab::Memory first = slab.New(across).value(), second = slab.New(last).value(),
                       unkept = slab.New({2 * kChunk, 2 * kChunk + 64}).value();
    ASSERT_EQ(slab.Write(sevens, first.get()), absl::OkStatus());
    ASSERT_EQ(slab.Copy({first.get(), 3}, second.get()), absl::OkStatus());
    slab.Keep(across);
    slab.Keep(last);
  }
  ASSERT_THAT(holder.files, testing::ElementsAre(Key(0), Key(1), Key(3)));

  const std::shared_ptr<PageSpace> space = holder.NewSpace();
  for (const auto& [chunk, file] : holder.files)
    ASSERT_EQ(space->Import(chunk, file), absl::OkStatus());
  // The fake GPUs' memory is the host's, and starts as 0xff.
  EXPECT_THAT(std::span(space->Find(last).value().get(), 4),
              testing::ElementsAre(std::byte{7}, std::byte{7}, std::byte{7}, std::byte{0xff}));
  Slab::Memory in_use = space->Find(across).value();
  space->Free({64, last.end});
  EXPECT_FALSE(space->Find(last).ok());
  EXPECT_TRUE(std::ranges::equal(std::span(in_use.get(), sevens.size()), sevens));
  in_use.reset();
  EXPECT_THAT(holder.files, testing::ElementsAre(Key(0)));
  EXPECT_EQ(space->backed_bytes(), kChunk);
}

TEST_F(CudaTest, APageThatCannotBeMadeOrHeldLeavesNothingBehind) {
  Holder holder;
  const std::shared_ptr<PageSpace> space = holder.NewSpace();
  const auto make = [&] { return space->New({0, 2 * kChunk}, [](int64_t) {}).status(); };
  for (const char* call :
       {"cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemExportToShareableHandle"}) {
    fake::Behave({.failing_call = call, .good_calls = 1});
    EXPECT_THAT(make().message(), testing::HasSubstr(call));
    EXPECT_TRUE(holder.files.empty() && space->backed_bytes() == 0) << call;
  }
  EXPECT_EQ(make(), absl::OkStatus());
  holder.status = absl::ResourceExhaustedError("no more files");
  EXPECT_TRUE(absl::IsResourceExhausted(make()));
  EXPECT_EQ(space->backed_bytes(), 0);
}

}  // namespace
}  // namespace ringfold::cuda

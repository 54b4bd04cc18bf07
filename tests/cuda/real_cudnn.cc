// The real cuDNN plans and compiles the backend's graphs, for GPUs that are only described. That
// proves that it takes them, and not what they compute. tests/e2e/test_cuda.py runs this program,
// with a driver that launches nothing.

#include <iostream>
#include <map>
#include <random>
#include <set>
#include <tuple>

#include "absl/strings/str_format.h"
#include "engine/reference/cases.h"
#include "engine/strategy/strategy.h"
#include "gmock/gmock.h"
#include "kernels/cuda/cudnn_graphs.h"
#include "kernels/cuda/cudnn_kernel.h"
#include "kernels/cuda/program.h"

namespace ringfold::cuda {
namespace {

struct Card {
  const char* name;
  int major, multiprocessors;
};

// Only the generation and the multiprocessors differ in what cuDNN's choice depends on.
std::shared_ptr<CudnnGraphs> GraphsFor(const Card& card) {
  const std::string device = absl::StrFormat(
      R"({"deviceName": "%s", "deviceVer": %d, "multiProcessorCount": %d, "driverVer": 13000,
          "cudaDeviceId": 0, "pciDeviceId": 0, "isTccDriver": 0, "supportCoopLaunch": 1,
          "warpSize": 32, "maxCtasPerSM": 32, "maxThreadsPerSM": 2048, "maxThreadsPerBlock": 1024,
          "maxBlockSize": [1024, 1024, 64], "maxGridSize": [2147483647, 65535, 65535],
          "maxRegistersPerSM": 65536, "regsPerBlock": 65536, "maxSharedMemoryPerBlock": 49152,
          "maxSharedMemoryPerBlockOptin": 232448, "reservedSharedMemoryPerBlock": 1024,
          "totalGlobalMem": 85899345920, "l2CacheSize": 52428800,
          "smClockRateKHz": 1980000, "memClockRateKHz": 2619000})",
      card.name, 100 * card.major, card.multiprocessors);
  return OpenCudnn(device, 10 * card.major).value();
}

struct Recorder final : CudnnGraphs {
  Pending Get(const CudnnShape& shape) override {
    shapes.insert(shape);
    std::promise<absl::StatusOr<std::shared_ptr<const CudnnGraph>>> none;
    none.set_value(nullptr);
    return none.get_future();
  }
  std::set<CudnnShape> shapes;
};

// What the backend asks for, over many requests with every option that cuDNN is given.
std::set<CudnnShape> ShapesOfManyRequests(const Card& card) {
  const auto recorder = std::make_shared<Recorder>();
  const KernelSet kernels(CudnnKernel(recorder, {.major = card.major}));
  std::mt19937 random(1);
  const auto one_of = [&]<typename T>(std::initializer_list<T> values) {
    return values.begin()[random() % values.size()];
  };
  for (int i = 0; i < 4000; ++i) {
    const auto [heads, kv_heads] = one_of({std::pair{32, 8}, {4, 1}, {8, 8}, {28, 4}});
    const auto [dim, value_dim] = one_of({std::pair{64, 64},
                                          {72, 72},
                                          {128, 128},
                                          {64, 128},
                                          {192, 128},
                                          {256, 256},
                                          {320, 320},
                                          {512, 512}});
    const int64_t queries = one_of({300, 1500, 5000, 40000});
    reference::Case c = reference::MakeOutline(
        {one_of({1, 1, 5}), queries, queries * one_of({1, 1, 4}), heads, kv_heads, dim, value_dim,
         one_of({DType::kBFloat16, DType::kBFloat16, DType::kFloat16})},
        {.window_left = one_of({-1, 255, 4095}), .window_right = one_of({-1, 0, 200})});
    const int extra = one_of({0, 0, 0, 0, 1, 2});
    if (extra == 1) c.options.softcap = 50;
    if (extra == 2) c.Add({"alibi_slopes", DType::kFloat32, {heads}}, [](int64_t) { return 0.1; });
    const Problem problem = (one_of({false, true}) ? reference::BackwardOutline(c) : c).ToProblem();
    const int world = one_of({1, 1, 3});
    const Strategy strategy{one_of({Strategy::kHeads, Strategy::kZigzag, Strategy::kAllgather})};
    Schedule schedule = MakePlanner(problem, strategy, world)(world / 2);
    if (!problem.is_backward()) SetResultApart(schedule);
    const Program rehearsal(problem, schedule, {}, kernels,
                            {.multiprocessors = card.multiprocessors,
                             .scratch_bytes = CudnnScratchBytes(int64_t{1} << one_of({32, 36}))});
  }
  return recorder->shapes;
}

std::string Describe(const CudnnShape& s) {
  return absl::StrFormat(
      "%s %s, mask %d, window %d, softcap %d, alibi %d, %d x %d x %d, %d:%d heads of %d/%d",
      NameOf(s.dtype), s.backward ? "backward" : "forward", static_cast<int>(s.mask), s.window,
      s.softcap, s.alibi, s.bucket.batch, s.bucket.queries, s.bucket.keys, s.heads, s.kv_heads,
      s.head_dim, s.value_dim);
}

class RealCudnn : public testing::TestWithParam<Card> {};

// There is no end to the counts of heads and the windows. So it builds each mask with every value
// of each other thing that a graph can differ in.
TEST_P(RealCudnn, BuildsEveryKindOfGraph) {
  const auto graphs = GraphsFor(GetParam());
  std::set<std::tuple<bool, CudnnMask, std::string>> seen;
  std::map<CudnnShape, CudnnGraphs::Pending> builds;
  for (const CudnnShape& s : ShapesOfManyRequests(GetParam())) {
    bool is_new = false;
    for (const std::string& trait :
         {absl::StrCat("dims ", s.head_dim, " ", s.value_dim),
          absl::StrCat("bucket ", s.bucket.queries, " ", s.bucket.batch > 1),
          absl::StrCat("scores ", s.softcap, s.alibi, NameOf(s.dtype)),
          absl::StrCat("groups ", s.kv_heads == 1, s.kv_heads == s.heads)})
      is_new |= seen.emplace(s.backward, s.mask, trait).second;
    if (is_new) builds[s] = graphs->Get(s);
  }
  for (const auto& [shape, graph] : builds)
    EXPECT_EQ(graph.get().status(), absl::OkStatus()) << Describe(shape);
  for (const CudnnMask mask :
       {CudnnMask::kNone, CudnnMask::kCausal, CudnnMask::kWindow, CudnnMask::kUpper}) {
    for (const char* trait :
         {"dims 512 512", "scores 10float16", "bucket 32768 1", "bucket 2048 0"})
      EXPECT_TRUE(seen.contains({false, mask, trait})) << trait;
    for (const char* trait : {"dims 192 128", "bucket 512 1", "bucket 8192 0"})
      EXPECT_TRUE(seen.contains({true, mask, trait})) << trait;
    for (const char* trait : {"scores 10bfloat16", "scores 01bfloat16"})
      EXPECT_EQ(seen.contains({true, mask, trait}), GetParam().major == 9) << trait;
  }
  std::cout << builds.size() << " graphs\n";
}

TEST_P(RealCudnn, RefusesAGraphThatIsWrongOnPurpose) {
  const auto graphs = GraphsFor(GetParam());
  const std::set<CudnnShape> shapes = ShapesOfManyRequests(GetParam());
  const CudnnShape right = *std::ranges::find(shapes, true, &CudnnShape::backward);
  ASSERT_EQ(graphs->Get(right).get().status(), absl::OkStatus());
  CudnnShape uneven = right, wide = right, cramped = right;
  uneven.heads = 3;
  uneven.kv_heads = 2;
  wide.head_dim = wide.value_dim = 512;
  cramped.most_workspace_bytes = 256;
  for (const CudnnShape& wrong : {uneven, wide, cramped})
    EXPECT_FALSE(graphs->Get(wrong).get().ok()) << Describe(wrong);
}

INSTANTIATE_TEST_SUITE_P(Cards, RealCudnn,
                         testing::Values(Card{"H100", 9, 132}, Card{"B200", 10, 148}),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace ringfold::cuda

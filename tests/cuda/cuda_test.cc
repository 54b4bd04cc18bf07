// The real CUDA backend, kernels and NCCL transport, on the emulator and the doubles.

#include <cmath>
#include <future>
#include <memory>
#include <vector>

#include "engine/reference/feed.h"
#include "engine/reference/self_test.h"
#include "gmock/gmock.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/driver/cuda_stream.h"
#include "kernels/cuda/kernel_table.h"
#include "tests/cuda/fixture.h"
#include "tests/support/biases.h"

namespace ringfold::cuda {
namespace {

using reference::Case;
using reference::MakeCase;
using reference::Oracle;
using test::LocalGroup;
using testing::HasSubstr;

constexpr AttendOptions kCausal{.causal = true};
constexpr DType kBf16 = DType::kBFloat16;

TEST_F(CudaTest, TheSelfTestPassesAndReachesEveryKernel) {
  const auto backend = CreateBackend(OpenGpu(0), {}).value();
  EXPECT_EQ(reference::CheckKernels(*backend, true), absl::OkStatus());
  std::vector<std::string> missed;
  for (const KernelInfo& kernel : kKernels) {
    if (!fake::LaunchedKernels().contains(kernel.name)) missed.emplace_back(kernel.name);
  }
  // Those go with cuDNN, and are checked with it. A worker never launches the last two.
  EXPECT_THAT(missed, testing::ElementsAre("screen_rows", "stage_lse", "fold_rows", "add_rows",
                                           "clear_lse", "begin_cache_step", "merge_cache_step"));
}

TEST_F(CudaTest, KernelsOnRandomMixesOfEveryOption) {
  LocalGroup group = MakeGroup(1);
  for (uint32_t seed = 0; seed < 120; ++seed) {
    fake::Behave(
        {.seed = seed, .starves_high_priority = true, .kernels = {.backwards = seed % 2 == 1}});
    const Case c = reference::RandomCase(seed, {.longest = 140,
                                                .most_sequences = 2,
                                                .dims = {8, 24, 64, 72, 136, 5},
                                                .with_dropout = true});
    ASSERT_EQ(Try(group, c, {Strategy::kRing}, 1 + seed % 2), "")
        << "seed " << seed << ": " << c.ToString();
  }
}

TEST_F(CudaTest, KernelsAtRaggedEdgesAndOnTheLargestHeads) {
  LocalGroup group = MakeGroup(1);
  for (const auto& [dim, value_dim] :
       {std::pair{64, 64}, {128, 128}, {192, 128}, {8, 256}, {576, 512}, {3, 575}}) {
    for (const auto& [queries, keys] : {std::pair{1, 1}, {129, 63}, {33, 193}}) {
      const Case c = MakeCase({.queries = queries,
                               .keys = keys,
                               .head_dim = dim,
                               .value_dim = value_dim,
                               .dtype = kBf16},
                              kCausal);
      ASSERT_EQ(Try(group, c, {Strategy::kRing}), "") << c.ToString();
    }
  }
}

TEST_F(CudaTest, PatchesMayBeginPast4GiB) {
  // Only the last keys are seen, so the rest of the buffer is never touched, or even backed by
  // memory.
  constexpr int64_t kKeys = (int64_t{1} << 24) + 100, kSeen = 70;
  for (const auto& [dtype, queries] : {std::pair{kBf16, 2}, {kBf16, 20}, {DType::kFloat32, 2}}) {
    const Case small = MakeCase({.queries = queries, .keys = kSeen, .head_dim = 64, .dtype = dtype},
                                {.window_left = kSeen - queries});
    const Problem problem =
        reference::MakeOutline({.queries = queries, .keys = kKeys, .head_dim = 64, .dtype = dtype},
                               small.options)
            .ToProblem();
    Schedule schedule = MakePlanner(problem, {Strategy::kRing}, 1)(0);
    Buffer& keys = *std::ranges::find(schedule.buffers, Content::kKeyValues, &Buffer::content);
    keys.tokens = IndexSet({0, kKeys});
    keys.offset = 1 << 20;
    schedule.workspace_bytes = keys.offset + keys.bytes();

    const auto backend = CreateBackend(OpenGpu(0), {}).value();
    const std::shared_ptr<Plan> plan =
        Plan::Create(std::make_shared<Problem>(problem), schedule, *backend, nullptr).value();
    const auto workspace = Execution::Create(plan, *backend).value();
    for (const Port& port : schedule.inputs) {
      const reference::Array& array = small.tensors.at(problem.inputs[port.tensor].info.name);
      const Buffer& buffer = schedule.buffers[port.buffer];
      const int64_t rows = array.info.shape[1];
      const Piece piece{0, buffer.RowOf(buffer.tokens.size() - rows, 0) + port.column, rows,
                        64 * SizeOf(dtype), buffer.row_bytes};
      ASSERT_EQ(workspace->Upload({&piece, 1}, array.data.data()), absl::OkStatus());
    }
    workspace->Launch({.rounds = {0, schedule.rounds}}, [](const absl::StatusOr<Usage>&) {});
    ASSERT_EQ(backend->stream(kComputeLane).Finish(), absl::OkStatus());
    reference::Outputs outputs = reference::BlankOutputs(problem);
    for (const Port& port : schedule.outputs) {
      const Piece piece{0, schedule.buffers[port.buffer].offset,
                        schedule.buffers[port.buffer].bytes(), 1, 1};
      ASSERT_EQ(
          workspace->Download({&piece, 1},
                              (port.tensor == kOutOutput ? outputs.out : outputs.lse).data.data()),
          absl::OkStatus());
    }
    EXPECT_EQ(Oracle(small).Judge(outputs, true), "");
  }
}

TEST_F(CudaTest, RemovingAnyBarrierOrWaitFromAKernelIsCaught) {
  std::vector<Case> cases;
  for (const DType dtype : {kBf16, DType::kFloat32}) {
    Case c = MakeCase({.queries = 140, .head_dim = 8, .dtype = dtype});
    c.Add({"sinks", DType::kFloat32, {1}}, [](int64_t) { return 5; });
    cases.push_back(c);
  }
  cases.push_back(MakeCase({.queries = 2, .keys = 600, .head_dim = 40, .dtype = kBf16},
                           {.format = {.out_dtype = DType::kFloat32}}));
  cases.push_back(Oracle::MakeBackward(MakeCase({.queries = 140, .head_dim = 8, .dtype = kBf16})));
  cases.push_back(MakeCase({.queries = 2, .keys = 100, .head_dim = 264, .dtype = kBf16},
                           {.format = {.out_dtype = DType::kFloat32}}));
  Case& spoilt =
      cases.emplace_back(MakeCase({.queries = 140, .head_dim = 8, .dtype = kBf16}, kCausal));
  for (const int key : {40, 70, 100}) spoilt.tensors["v"].Set(8 * key + key % 7, NAN);
  // By a failure, a wrong result, or bits that depend on the order of the warps.
  const auto is_caught = [](const Case& c, const std::string& site, std::set<std::string>* sites) {
    std::vector<reference::Outputs> results;
    for (const bool backwards : {false, true}) {
      fake::Behave({.starves_high_priority = true,
                    .kernels = {.backwards = backwards, .removed_site = site, .sites = sites}});
      LocalGroup group = MakeGroup(2);
      const LocalGroup::Job job = group.Load(c, {Strategy::kRing});
      if (!LocalGroup::Run(job, LocalGroup::SlicesOf(job, 1)).ok()) return true;
      if (!Judge(c, results.emplace_back(LocalGroup::Collect(job))).empty()) return true;
    }
    return !HaveTheSameBits(results[0], results[1]);
  };
  std::set<std::string> all, caught;
  for (const Case& c : cases) {
    std::set<std::string> sites;
    ASSERT_FALSE(is_caught(c, "", &sites));
    for (const std::string& site : sites) {
      if (!caught.contains(site) && is_caught(c, site, nullptr)) caught.insert(site);
    }
    all.merge(sites);
  }
  EXPECT_EQ(all.size(), 20);
  EXPECT_EQ(caught, all);
}

TEST_F(CudaTest, ABadAddressFailsTheJob) {
  {
    LocalGroup group = MakeGroup(1);
    fake::Behave({.kernels = {.is_allocated = [](uint64_t, size_t) { return false; }}});
    EXPECT_THAT(Try(group, MakeCase({}), {Strategy::kRing}), HasSubstr("(700)"));
  }
  fake::Heal();  // A failed context frees nothing one by one.
}

TEST_F(CudaTest, EveryStrategyIsRightInAdversarialStreamOrders) {
  for (const int world : {2, 3, 4}) {
    LocalGroup group = MakeGroup(world);
    for (uint32_t seed = 100 * world; seed < 100U * world + 6; ++seed) {
      const Case c =
          reference::RandomCase(seed, {.longest = 40, .most_sequences = 2, .dims = {8, 16, 3}});
      for (const Strategy strategy : test::AllStrategies(world)) {
        fake::Behave({.seed = seed, .starves_high_priority = seed % 2 == 0});
        ASSERT_EQ(Try(group, c, strategy, 1 + seed % 3), "")
            << strategy.Label() << " on " << world << ", seed " << seed << ": " << c.ToString();
      }
    }
  }
}

TEST_F(CudaTest, RemovingTheEventWaitsOfEitherLaneIsCaught) {
  const Case c = MakeCase({.queries = 24, .heads = 3});
  for (const bool of_communication : {false, true}) {
    bool caught = false;
    for (uint32_t seed = 0; seed < 50 && !caught; ++seed) {
      fake::Behave({.seed = seed,
                    .starves_high_priority = !of_communication,
                    .drops_waits_of = of_communication});
      LocalGroup group = MakeGroup(3);
      LocalGroup::Job job = group.Load(c, {Strategy::kUlysses});
      ASSERT_EQ(LocalGroup::Run(job, LocalGroup::SlicesOf(job, 1)), absl::OkStatus());
      caught = !Oracle(c).Judge(LocalGroup::Collect(job)).empty();
    }
    EXPECT_TRUE(caught) << of_communication;
  }
}

TEST_F(CudaTest, AnInjectedErrorFailsTheJobAndHangsNobody) {
  for (const char* call :
       {"ncclSend", "transfer", "cuLaunchKernelEx", "cuStreamWaitEvent", "cuMemsetD32Async"}) {
    for (const int good_calls : {0, 1}) {
      fake::Behave({});
      // The other rank gets no error, and leaves by its deadline.
      LocalGroup group = MakeGroup(2, {}, /*exchange_seconds=*/0.2);
      const LocalGroup::Job job =
          group.Load(MakeCase({.queries = 8, .heads = 2}), {Strategy::kUlysses});
      fake::Behave({.failing_call = call, .good_calls = good_calls});
      EXPECT_FALSE(LocalGroup::Run(job, LocalGroup::SlicesOf(job, 1)).ok()) << call;
    }
  }
}

TEST_F(CudaTest, ALackOfMemoryIsNotForGood) {
  const auto backend = CreateBackend(OpenGpu(0), {}).value();
  const Problem problem = MakeCase({}).ToProblem();
  const Schedule schedule = MakePlanner(problem, {Strategy::kRing}, 1)(0);
  fake::Behave({.failing_call = "cuMemAllocFromPoolAsync"});
  EXPECT_EQ(backend->Compile(problem, schedule, {}).status().code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(backend->Compile(problem, schedule, {}).status(), absl::OkStatus());
}

TEST_F(CudaTest, MemoryIsFreedAfterAFailure) {
  {
    const auto backend = CreateBackend(OpenGpu(0), {}).value();
    const auto page = backend->NewWorkspace(64).value();
    backend->stream(kComputeLane).Fail(absl::UnavailableError("a peer died"));
    EXPECT_FALSE(backend->NewWorkspace(64).ok());
  }
  EXPECT_EQ(fake::LiveObjects(), 0);
}

TEST_F(CudaTest, WhatTheTransportNeedsIsLeftFree) {
  const int64_t all = OpenGpu(0).facts().memory_bytes;
  EXPECT_THAT(CreateBackend(OpenGpu(0), {.spare_bytes = all - kMiB}).status().message(),
              HasSubstr("and NCCL needs"));
  EXPECT_EQ(CreateBackend(OpenGpu(0), {.spare_bytes = all / 2}).status(), absl::OkStatus());
}

TEST_F(CudaTest, ALongSliceShowsThatItAdvances) {
  // At this stated rate, a few pairs fill a batch.
  BackendOptions options;
  options.kernels.families.back().speed = 1e-7;
  Backend* backend = nullptr;
  LocalGroup group(Connect(1), [&](int) {
    auto made = CreateBackend(OpenGpu(0), options).value();
    backend = made.get();
    return made;
  });
  ASSERT_EQ(Try(group, MakeCase({.queries = 64}), {Strategy::kRing}), "");
  EXPECT_GE(backend->activity(), 3);
}

TEST_F(CudaTest, NoBiasMakesAResultDependOnThePlan) {
  LocalGroup group = MakeGroup(2);
  for (const auto& [strategy, dtype] :
       {std::pair{Strategy::kZigzag, kBf16}, {Strategy::kUlysses, DType::kFloat32}}) {
    EXPECT_EQ(test::CheckHugeBiases(group, {strategy}, dtype), "");
    EXPECT_EQ(test::CheckWhatABiasHides(group, {strategy}, dtype), "");
  }
}

TEST_F(CudaTest, NanInAMaskMakesItsRowNan) {
  LocalGroup group = MakeGroup(2);
  for (const DType dtype : {kBf16, DType::kFloat16, DType::kFloat32}) {
    for (const DType mask : {dtype, DType::kFloat64}) {
      Case c =
          MakeCase({.queries = 40, .keys = 90, .head_dim = 64, .dtype = dtype}, {.causal = true});
      // Rows 0 and 1 have one each, but causality hides the first. Row 2 has nothing else to see.
      c.Add({"attn_mask", mask, {1, 1, 40, 90}}, [](int64_t i) {
        if (i == 89 || i == 95 || i == 185) return double{NAN};
        return i / 90 == 2 ? double{kMinusInfinity} : 0;
      });
      const reference::Outputs got = group.Attend(c, {Strategy::kRing});
      for (int64_t row = 0; row < 40; ++row) {
        ASSERT_EQ(std::isnan(got.out[row * 64]), row == 1 || row == 2) << c.ToString();
        ASSERT_EQ(std::isnan(got.lse[row]), row == 1 || row == 2) << c.ToString();
      }
    }
  }
}

TEST_F(CudaTest, AHiddenValueReachesNoRowAndAVisibleOneOnlyItsOwnColumn) {
  LocalGroup group = MakeGroup(1);
  for (const DType dtype : {kBf16, DType::kFloat16, DType::kFloat32}) {
    for (const auto& [queries, dim] : {std::pair{70, 64}, {70, 136}, {3, 64}, {9, 64}, {18, 328}}) {
      for (const int rule : {0, 1, 2}) {
        constexpr int64_t kKeys = 90;
        Case c = MakeCase({.queries = queries,
                           .keys = kKeys,
                           .heads = 2,
                           .kv_heads = 1,
                           .head_dim = dim,
                           .dtype = dtype},
                          {.causal = rule == 0, .window_left = rule == 1 ? 1 : -1});
        if (rule == 2)
          c.Add({"attn_mask", DType::kBool, {1, 1, queries, kKeys}},
                [](int64_t i) { return i / kKeys % 2 == 0 || i % 3 == 0; });
        // The last and the first key that a row sees, and infinities of one sign and of both.
        for (const auto& [key, column, value] :
             {std::tuple<int64_t, int, double>{kKeys - 1, 0, NAN},
              {kKeys - queries - 1, 1, NAN},
              {kKeys - 2, dim - 1, INFINITY},
              {kKeys - 2, 3, -INFINITY},
              {kKeys - 1, 3, INFINITY}})
          c.tensors["v"].Set(key * dim + column, value);
        ASSERT_EQ(Try(group, c, {Strategy::kRing}), "") << c.ToString();
      }
    }
  }
}

}  // namespace
}  // namespace ringfold::cuda

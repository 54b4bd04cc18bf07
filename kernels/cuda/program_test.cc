// The launches for requests that are too large to emulate.

#include "kernels/cuda/program.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "engine/problem/visibility.h"
#include "engine/reference/cases.h"
#include "engine/strategy/strategy.h"
#include "gtest/gtest.h"
#include "kernels/cuda/kernel_table.h"

namespace ringfold::cuda {
namespace {

constexpr Address kScratch = Address{1} << 50;

// A problem's Attend on one rank, in memory that nothing touches.
class Compiled {
 public:
  explicit Compiled(const reference::Case& c, double stretch_seconds = 1e6)
      : problem_(c.ToProblem()),
        schedule_(MakePlanner(problem_, {Strategy::kRing}, 1)(0)),
        program_(problem_, schedule_, {}, kernels_,
                 {.scratch = kScratch, .stretch_seconds = stretch_seconds}) {}

  Program& program() { return program_; }
  const Operation& attend() const {
    return std::ranges::find_if(
               schedule_.steps,
               [](const Step& step) { return std::holds_alternative<Attend>(step.operation); })
        ->operation;
  }
  // For an Attend in the main listing.
  std::vector<Batch> batches() {
    std::vector<Batch> all;
    program_.ForEachBatch(attend(), {}, [&](const auto&, const Batch& one) { all.push_back(one); });
    return all;
  }

  template <typename Record>
  std::vector<Record> Read(Address address, int count) const {
    const Table& table = program_.main().table;
    std::vector<Record> records(count);
    std::memcpy(records.data(), &table.bytes()[address - table.start()], count * sizeof(Record));
    return records;
  }
  std::vector<Patch> PatchesOf(const Launch& launch) const {
    const auto& params = std::get<AttendParams>(std::get<KernelLaunch>(launch).params);
    return Read<Patch>(params.patches, params.patch_count);
  }

 private:
  const Problem problem_;
  const Schedule schedule_;
  const KernelSet kernels_;
  Program program_;
};

TEST(ProgramTest, ALongBackwardPassComesInBoundedBatchesThatShareNoRows) {
  constexpr int64_t kTokens = 300'000, kHeads = 32, kDim = 128;
  reference::Case c = reference::MakeOutline({.queries = kTokens,
                                              .heads = kHeads,
                                              .kv_heads = 8,
                                              .head_dim = kDim,
                                              .dtype = DType::kBFloat16},
                                             {.causal = true});
  for (const char* name : {"out", "dout"})
    c.Add({name, DType::kBFloat16, {1, kTokens, kHeads, kDim}});
  c.Add({"lse", DType::kFloat32, {1, kHeads, kTokens}});
  Compiled compiled(c);
  int64_t total = 0;
  for (const Batch& batch : compiled.batches()) {
    ASSERT_EQ(batch.launches.size(), 2);
    int64_t pairs = 0;
    IndexSet free_queries({0, kTokens}), free_keys({0, kTokens});
    for (const Patch& p : compiled.PatchesOf(batch.launches[1])) {
      pairs += Band{p.lowest, p.highest}.CountPairs({0, p.query_count}, {0, p.key_count});
      const IndexSet queries({p.first_query, p.first_query + p.query_count}),
          keys({p.first_key, p.first_key + p.key_count});
      ASSERT_TRUE(Subtract(queries, free_queries).empty() && Subtract(keys, free_keys).empty());
      free_queries = Subtract(free_queries, queries);
      free_keys = Subtract(free_keys, keys);
    }
    EXPECT_LE(pairs * kHeads * 10 * kDim, 3e13);
    total += pairs;
  }
  EXPECT_EQ(total, kTokens * (kTokens + 1) / 2);
}

TEST(ProgramTest, ASparseCallHasAsManyLaunchesAsItsVisiblePairsNeed) {
  constexpr int64_t kTokens = 1 << 18, kBlock = 1024, kBlocks = kTokens / kBlock;
  const reference::Case dense = reference::MakeOutline(
      {.queries = kTokens, .heads = 32, .kv_heads = 4, .head_dim = 128, .dtype = DType::kBFloat16});
  reference::Case picks = dense, blocks = dense;
  picks.Add({"key_indices", DType::kInt32, {1, kTokens, 4}},
            [](int64_t i) { return i * 65'537 % kTokens; });
  blocks.options.block_size = {kBlock, kBlock};
  blocks.Add({"block_mask", DType::kBool, {kBlocks, kBlocks}},
             [](int64_t i) { return i / kBlocks == i % kBlocks; });
  EXPECT_GT(Compiled(dense).batches().size(), 60);
  for (const reference::Case* c : {&picks, &blocks}) {
    Compiled compiled(*c);
    EXPECT_LE(compiled.batches().size(), 4);
    int64_t visits = 0;
    for (const Batch& batch : compiled.batches()) {
      for (const Patch& patch : compiled.PatchesOf(batch.launches[0])) visits += patch.query_count;
    }
    EXPECT_EQ(visits, kTokens);
  }
}

TEST(ProgramTest, AListOfLaunchesStaysSmallHoweverLongTheJob) {
  constexpr int64_t kTokens = 1 << 24;
  Compiled compiled(
      reference::BackwardOutline(reference::MakeOutline({.queries = kTokens, .head_dim = 1})),
      Resources().stretch_seconds);
  Program& program = compiled.program();
  EXPECT_LT(program.main().table.bytes().size(), 4096);
  EXPECT_LT(program.stretch_table_bytes(), 2 * kMiB);

  // Each pair comes once, however the portions fall.
  int64_t pairs = 0;
  for (const Portion portion : {Portion{0, 3}, {2, 6}, {3, 6}, {8, 12}, {9, 12}, {5, 6}}) {
    int64_t own = 0;
    program.ForEachBatch(compiled.attend(), portion, [&](const auto& listing, const Batch& batch) {
      const auto& params = std::get<AttendParams>(std::get<KernelLaunch>(batch.launches[0]).params);
      const Table& table = listing->table;
      ASSERT_LE(std::ssize(table.bytes()), program.stretch_table_bytes());
      for (int i = 0; i < params.patch_count; ++i) {
        Patch patch;
        std::memcpy(&patch, &table.bytes()[params.patches - table.start() + i * sizeof(Patch)],
                    sizeof(Patch));
        own += int64_t{patch.query_count} * patch.key_count;
      }
    });
    EXPECT_NEAR(static_cast<double>(own * portion.count) / (kTokens * kTokens), 1, 0.01);
    pairs += own;
  }
  EXPECT_EQ(pairs, kTokens * kTokens);
}

// An H100 works on two of these blocks on each of its 132 multiprocessors.
void ExpectToFillTheGpuOnce(const Launch& launch) {
  EXPECT_GE(std::get<KernelLaunch>(launch).blocks, 2 * 128);
  EXPECT_LE(std::get<KernelLaunch>(launch).blocks, 2 * 132);
}

TEST(ProgramTest, ADecodeStepReadsEachKeyOnceAndFillsTheGpu) {
  Compiled compiled(reference::MakeOutline({.queries = 1,
                                            .keys = 65536,
                                            .heads = 32,
                                            .kv_heads = 8,
                                            .head_dim = 128,
                                            .dtype = DType::kBFloat16}));
  ASSERT_EQ(compiled.batches().size(), 1);
  const Launch launch = compiled.batches()[0].launches[1];
  EXPECT_STREQ(kKernels[std::get<KernelLaunch>(launch).kernel].name, "decode_bf16_128");
  EXPECT_EQ(std::get<KernelLaunch>(launch).blocks, 8 * compiled.PatchesOf(launch).size());
  ExpectToFillTheGpuOnce(launch);
}

TEST(ProgramTest, LatentDecodingUsesTensorCores) {
  for (const int64_t heads : {16, 40, 128}) {
    Compiled compiled(reference::MakeOutline({.queries = 1,
                                              .keys = 65536,
                                              .heads = heads,
                                              .kv_heads = 1,
                                              .head_dim = 576,
                                              .value_dim = 512,
                                              .dtype = DType::kBFloat16}));
    for (const Batch& batch : compiled.batches())
      EXPECT_STREQ(kKernels[std::get<KernelLaunch>(batch.launches[1]).kernel].name,
                   "decode_bf16_576");
    EXPECT_FALSE(compiled.batches().empty());
  }
}

TEST(ProgramTest, FewQueriesOnManyKeysStillFillTheGpu) {
  Compiled compiled(reference::MakeOutline(
      {.queries = 17, .keys = 1 << 20, .head_dim = 128, .dtype = DType::kBFloat16}));
  ASSERT_EQ(compiled.batches().size(), 1);
  ExpectToFillTheGpuOnce(compiled.batches()[0].launches[1]);
}

TEST(ProgramTest, SplitsThatOutgrowTheScratchMemoryGoOnInAnotherBatch) {
  constexpr int64_t kKeys = 800'000, kRows = 16 * 64, kDim = 128;
  Compiled compiled(reference::MakeOutline({.batch = 3,
                                            .queries = 16,
                                            .keys = kKeys,
                                            .heads = 64,
                                            .kv_heads = 1,
                                            .head_dim = kDim,
                                            .dtype = DType::kBFloat16}));
  EXPECT_GT(compiled.batches().size(), 3);
  int64_t keys = 0;
  for (const Batch& batch : compiled.batches()) {
    ASSERT_EQ(batch.launches.size(), 3);
    const auto& clear = std::get<ClearLaunch>(batch.launches[0]);
    EXPECT_LE(clear.lse + 4 * clear.count, kScratch + Resources().scratch_bytes);
    int64_t slots = 0;
    for (const Patch& patch : compiled.PatchesOf(batch.launches[1])) {
      keys += patch.key_count;
      if (patch.at.sums >= kFirstSymbol) continue;
      EXPECT_LE(patch.at.sums + 4 * kRows * kDim, clear.lse);
      EXPECT_EQ(patch.at.stats, clear.lse + 4 * kRows * slots++);
    }
    EXPECT_EQ(clear.count, slots * kRows);
    const auto& merge = std::get<SplitParams>(std::get<KernelLaunch>(batch.launches[2]).params);
    for (const Splits& splits : compiled.Read<Splits>(merge.records, merge.record_count))
      slots -= splits.count;
    EXPECT_EQ(slots, 0);
  }
  EXPECT_EQ(keys, 3 * kKeys);
}

}  // namespace
}  // namespace ringfold::cuda

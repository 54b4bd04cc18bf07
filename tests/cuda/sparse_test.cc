// Block masks and key indices on the CUDA backend, under the emulator.

#include "gmock/gmock.h"
#include "tests/cuda/fixture.h"

namespace ringfold::cuda {
namespace {

using reference::Case;
using reference::Oracle;

TEST_F(CudaTest, SparseRequestsAreRightBothWays) {
  for (const int world : {1, 3}) {
    test::LocalGroup group = MakeGroup(world);
    const std::vector<Strategy> strategies = test::AllStrategies(world);
    for (uint32_t seed = 100 * world; seed < 100U * world + 45; ++seed) {
      fake::Behave({.seed = seed, .kernels = {.backwards = seed % 2 == 1}});
      Case c = reference::RandomCase(seed, {.longest = seed % 7 == 0 ? 300 : 100,
                                            .most_sequences = 2,
                                            .dims = {8, 24, 64, 136, 5},
                                            .with_dropout = true,
                                            .sparse_percent = 100});
      if (seed % 5 < 2) c = Oracle::MakeBackward(c, seed);
      ASSERT_EQ(Try(group, c, strategies[seed % strategies.size()], 1 + seed % 2), "")
          << "seed " << seed << ": " << c.ToString();
    }
  }
}

TEST_F(CudaTest, StepsPickTheirKeysInEveryFormat) {
  test::LocalGroup group = MakeGroup(2);
  for (uint32_t seed = 0; seed < 30; ++seed) {
    fake::Behave({.seed = seed});
    const Case c = reference::RandomStepCase(
        seed, {.longest = 200, .dims = {8, 64, 5}, .sparse_percent = 100});
    const Strategy strategy{seed % 3 == 0 ? Strategy::kPassKeys : Strategy::kPassQueries};
    ASSERT_EQ(Judge(c, group.Step(c, strategy, seed % 9, 1 + seed % 23)), "")
        << "seed " << seed << ": " << c.ToString();
  }
}

}  // namespace
}  // namespace ringfold::cuda

// Groups of ranks on the fake GPUs, for the tests of the CUDA backend.

#ifndef RINGFOLD_TESTS_CUDA_FIXTURE_H_
#define RINGFOLD_TESTS_CUDA_FIXTURE_H_

#include <memory>
#include <string>
#include <vector>

#include "engine/api.h"
#include "gtest/gtest.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/cuda/fake_gpus.h"
#include "tests/support/local_group.h"

namespace ringfold::cuda {

class CudaTest : public testing::Test {
 protected:
  void SetUp() override {
    fake::Heal();
    fake::Behave({});
  }
  void TearDown() override { EXPECT_EQ(fake::LiveObjects(), 0); }
};

Gpu OpenGpu(int index);
std::vector<std::unique_ptr<Transport>> Connect(int world, double exchange_seconds = 200,
                                                const NcclApi& api = fake::Nccl());
std::unique_ptr<Backend> OpenBackend(int index);
test::LocalGroup MakeGroup(int world, const BackendOptions& options = {},
                           double exchange_seconds = 200);

// Engines, each with a stream of the test's.
struct Ranks {
  explicit Ranks(int world, const BackendOptions& options = {});

  std::vector<std::unique_ptr<Engine>> engines;
  std::vector<std::shared_ptr<CUstream_st>> handles;
  std::vector<std::unique_ptr<Stream>> streams;
};

// These say what is wrong, or nothing.
std::string Judge(const reference::Case& c, const reference::Outputs& outputs);
std::string Try(test::LocalGroup& group, const reference::Case& c, Strategy strategy,
                int64_t portions = 1);

bool HaveTheSameBits(const reference::Outputs& a, const reference::Outputs& b);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_TESTS_CUDA_FIXTURE_H_

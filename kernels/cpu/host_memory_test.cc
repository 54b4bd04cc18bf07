#include "kernels/cpu/host_memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "engine/base/util.h"
#include "gtest/gtest.h"

namespace ringfold::cpu {
namespace {

bool IsMapped(std::byte* address) { return msync(address, 1, MS_ASYNC) == 0; }

TEST(HostMemoryTest, TheLastMappingServesOnlyOneBlock) {
  HostMemory memory(absl::InfiniteDuration());
  *memory.Allocate(4 * kMiB).value() = std::byte{7};
  const auto again = memory.Allocate(4 * kMiB).value(), other = memory.Allocate(4 * kMiB).value();
  EXPECT_EQ(*again, std::byte{7});
  EXPECT_EQ(*other, std::byte{0});
}

TEST(HostMemoryTest, ABlockOfAnotherSizeKeepsThePagesThatFit) {
  HostMemory memory(absl::InfiniteDuration());
  std::fill_n(memory.Allocate(6 * kMiB).value().get(), 6 * kMiB, std::byte{7});
  {
    const HostMemory::Block smaller = memory.Allocate(4 * kMiB).value();
    EXPECT_EQ(smaller.get()[4 * kMiB - 1], std::byte{7});
    EXPECT_FALSE(IsMapped(smaller.get() + 4 * kMiB));
  }
  const HostMemory::Block larger = memory.Allocate(64 * kMiB).value();
  EXPECT_EQ(larger.get()[4 * kMiB - 1], std::byte{7});
  EXPECT_EQ(larger.get()[4 * kMiB], std::byte{0});
  EXPECT_EQ(larger.get()[64 * kMiB - 1], std::byte{0});
}

TEST(HostMemoryTest, AnImpossibleBlockIsRefusedAndLeavesNothingBehind) {
  HostMemory memory(absl::InfiniteDuration());
  HostMemory::Block block = memory.Allocate(4 * kMiB).value();
  std::byte* address = block.get();
  block.reset();
  EXPECT_TRUE(absl::IsResourceExhausted(memory.Allocate(int64_t{1} << 60).status()));
  EXPECT_FALSE(IsMapped(address));
}

TEST(HostMemoryTest, NothingIsKeptBesideANewerBlock) {
  HostMemory memory(absl::InfiniteDuration());
  HostMemory::Block older = memory.Allocate(4 * kMiB).value();
  const HostMemory::Block newer = memory.Allocate(4 * kMiB).value();
  std::byte* address = older.get();
  older.reset();
  EXPECT_FALSE(IsMapped(address));
}

TEST(HostMemoryTest, AnUnwantedMappingGoesBackToTheSystem) {
  HostMemory memory(absl::Milliseconds(10));
  HostMemory::Block block = memory.Allocate(4 * kMiB).value();
  std::byte* address = block.get();
  ASSERT_TRUE(IsMapped(address));
  block.reset();
  for (const double end = Now() + 60; IsMapped(address) && Now() < end;)
    absl::SleepFor(absl::Milliseconds(1));
  EXPECT_FALSE(IsMapped(address));
}

}  // namespace
}  // namespace ringfold::cpu

#include "kernels/cpu/host_slab.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <vector>

#include "engine/base/util.h"
#include "gtest/gtest.h"

namespace ringfold::cpu {
namespace {

TEST(HostSlabTest, PagesOutliveTheSlabUntilTheyAreFreed) {
  const int file = memfd_create("pages", MFD_CLOEXEC);
  const std::vector sevens(4 * kMiB, std::byte{7});
  {
    HostSlab first({file});
    ASSERT_EQ(first.Copy(sevens, first.New({64, 64 + 4 * kMiB}).value().get()), absl::OkStatus());
  }
  HostSlab second({file});
  second.Free({128, 4 * kMiB});
  const std::byte* start = second.Find({0, 64 + 4 * kMiB}).value().get();
  EXPECT_EQ(start[127], std::byte{7});
  EXPECT_EQ(start[4 * kMiB], std::byte{7});
  struct stat facts{};
  fstat(file, &facts);
  EXPECT_LE(512 * facts.st_blocks, 2 * getpagesize());
  close(file);
}

TEST(HostSlabDeathTest, NoStoreReachesAPage) {
  HostSlab slab({});
  std::byte* page = slab.New({0, 64}).value().get();
  ASSERT_EQ(slab.Copy(std::vector(64, std::byte{7}), page), absl::OkStatus());
  EXPECT_DEATH(*static_cast<volatile std::byte*>(page) = std::byte{8}, "");
  EXPECT_EQ(*page, std::byte{7});
}

}  // namespace
}  // namespace ringfold::cpu

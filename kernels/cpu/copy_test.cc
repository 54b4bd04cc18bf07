#include "kernels/cpu/copy.h"

#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace ringfold::cpu {
namespace {

TEST(CopyRowsTest, WritesOnlyItsRowsAtAnyAlignment) {
  std::mt19937 random(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  for (int turn = 0; turn < 2000; ++turn) {
    const int64_t rows = below(4), bytes = below(400), offset = below(64),
                  to_stride = bytes + below(2) * below(100), from_stride = bytes + below(2);
    std::vector<std::byte> from(rows * from_stride + 1), got(offset + rows * to_stride + 64);
    for (std::byte& byte : from) byte = static_cast<std::byte>(1 + below(255));
    std::vector<std::byte> expected = got;
    for (int64_t i = 0; i < rows * bytes; ++i)
      expected[offset + i / bytes * to_stride + i % bytes] =
          from[i / bytes * from_stride + i % bytes];
    CopyRows(&got[offset], to_stride, from.data(), from_stride, rows, bytes,
             turn % 4 == 0 ? Caches::kFill : Caches::kBypass);
    ASSERT_EQ(got, expected) << "turn " << turn;
  }
}

}  // namespace
}  // namespace ringfold::cpu

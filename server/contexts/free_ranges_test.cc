#include "server/contexts/free_ranges.h"

#include <algorithm>
#include <random>
#include <vector>

#include "gmock/gmock.h"

namespace ringfold {
namespace {

TEST(FreeRangesTest, NoPlaceIsGivenTwiceAndAllComeBackAsOne) {
  constexpr int64_t kSize = 1000;
  FreeRanges free(kSize);
  std::vector<bool> is_taken(kSize);
  std::vector<Range> taken;
  std::mt19937_64 random(1);
  const auto give = [&] {
    std::swap(taken[random() % taken.size()], taken.back());
    std::fill_n(is_taken.begin() + taken.back().begin, taken.back().size(), false);
    free.Give(taken.back());
    EXPECT_TRUE(free.GapAt(taken.back().begin).Contains(taken.back()));
    taken.pop_back();
  };
  for (int turn = 0; turn < 3000; ++turn) {
    const auto size = static_cast<int64_t>(1 + random() % 40);
    const bool has_room = !std::ranges::search_n(is_taken, size, false).empty();
    const std::optional<Range> range = free.Take(size);
    ASSERT_EQ(range.has_value(), has_room);
    if (range) {
      taken.push_back(*range);
      for (int64_t i = range->begin; i < range->begin + size; ++i) {
        ASSERT_FALSE(is_taken[i]);
        is_taken[i] = true;
      }
    }
    if (!range || random() % 3 == 0) give();
  }
  while (!taken.empty()) give();
  EXPECT_THAT(free.gaps(), testing::ElementsAre(testing::Pair(0, kSize)));
}

TEST(FreeRangesTest, APlaceIsTakenOnlyIfAllOfItIsFree) {
  FreeRanges free(100);
  ASSERT_TRUE(free.TakeAt({0, 10}) && free.TakeAt({40, 60}));
  for (const Range range : {Range{5, 8}, {5, 20}, {30, 41}, {50, 55}, {59, 70}, {90, 101}})
    EXPECT_FALSE(free.TakeAt(range)) << range.begin;
  EXPECT_THAT(free.gaps(), testing::ElementsAre(testing::Pair(10, 40), testing::Pair(60, 100)));
}

}  // namespace
}  // namespace ringfold

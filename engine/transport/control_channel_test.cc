#include "engine/transport/control_channel.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <future>
#include <memory>

#include "absl/log/check.h"
#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ringfold {
namespace {

using ::testing::HasSubstr;
constexpr int kWorld = 3;

absl::Status KeepWaiting() { return absl::OkStatus(); }

// Without `is_whole`, the last rank is only a socket.
struct Group {
  explicit Group(bool is_whole = true, absl::Duration heartbeat = absl::Seconds(1)) {
    std::array<std::vector<int>, kWorld> sockets;
    for (int rank = 1; rank < kWorld; ++rank) {
      std::array<int, 2> pair = {};
      CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), 0);
      sockets[0].push_back(pair[0]);
      sockets[rank].push_back(last_socket = pair[1]);
    }
    for (int rank = 0; rank < (is_whole ? kWorld : kWorld - 1); ++rank) {
      const auto notify = [this, rank] { failed[rank].Notify(); };
      ranks[rank] = std::make_unique<ControlChannel>(
          sockets[rank], ControlChannel::Options{rank, kWorld, notify, heartbeat});
    }
  }

  std::string GatherError(int rank) {
    return ranks[rank]->AllGather("", KeepWaiting).status().ToString();
  }

  int last_socket = -1;
  std::array<absl::Notification, kWorld> failed;
  std::array<std::unique_ptr<ControlChannel>, kWorld> ranks;
};

TEST(ControlChannelTest, GathersPartsOfAnySizeThoughRanksLeaveAtOnce) {
  Group group;
  const auto part = [](int rank, int round) {
    return std::string(round % 10 == 9 ? 1 << 20 : round * rank, static_cast<char>(rank + round));
  };
  std::array<std::future<void>, kWorld> threads;
  for (int rank = 0; rank < kWorld; ++rank) {
    threads[rank] = std::async(std::launch::async, [&, rank] {
      for (int i = 0; i < 30; ++i) {
        const auto parts = group.ranks[rank]->AllGather(part(rank, i), KeepWaiting);
        ASSERT_EQ(parts.status(), absl::OkStatus());
        EXPECT_TRUE(*parts == (std::vector{part(0, i), part(1, i), part(2, i)}));
      }
      group.ranks[rank].reset();
    });
  }
  for (auto& thread : threads) thread.get();
  for (const auto& failed : group.failed) EXPECT_FALSE(failed.HasBeenNotified());
}

TEST(ControlChannelTest, ADepartureEndsGathersButNoWork) {
  Group group;
  group.ranks[2].reset();
  for (const int rank : {1, 0}) {
    EXPECT_THAT(group.GatherError(rank), HasSubstr("rank 2 has closed its engine"));
    EXPECT_FALSE(group.failed[rank].HasBeenNotified());
  }
}

TEST(ControlChannelTest, AllHearOfADeath) {
  Group group(/*is_whole=*/false);
  close(group.last_socket);
  group.failed[1].WaitForNotification();
  for (const int rank : {1, 0}) EXPECT_THAT(group.GatherError(rank), HasSubstr("rank 2 has died"));
}

TEST(ControlChannelTest, AllHearOfSilence) {
  Group group(/*is_whole=*/false, absl::Milliseconds(100));
  for (const int rank : {1, 0})
    EXPECT_THAT(group.GatherError(rank), HasSubstr("rank 2 has been silent"));
  close(group.last_socket);
}

TEST(ControlChannelTest, ARankThatGivesUpFailsTheGroup) {
  Group group;
  const auto give_up = [] { return absl::DeadlineExceededError("too late"); };
  EXPECT_EQ(group.ranks[1]->AllGather("", give_up).status(), give_up());
  group.failed[2].WaitForNotification();
  EXPECT_THAT(group.GatherError(2), HasSubstr("rank 1 gave up: too late"));
}

}  // namespace
}  // namespace ringfold

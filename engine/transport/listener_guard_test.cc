#include "engine/transport/listener_guard.h"

#include <netinet/in.h>
#include <poll.h>
#include <unistd.h>

#include <vector>

#include "gmock/gmock.h"

namespace ringfold {
namespace {

IpAddress Loopback(char last) { return {'\x7f', '\0', '\0', last}; }

class ListenerGuardTest : public testing::Test {
 protected:
  ~ListenerGuardTest() override {
    for (const int socket : sockets_) close(socket);
  }

  int BoundTo(char last) {
    const int own = sockets_.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
    const sockaddr_in name{.sin_family = AF_INET, .sin_addr = {htonl(0x7f000000 + last)}};
    EXPECT_EQ(bind(own, reinterpret_cast<const sockaddr*>(&name), sizeof(name)), 0);
    return own;
  }

  sockaddr_in Listen() {
    const int own = BoundTo(1);
    sockaddr_in name = {};
    socklen_t size = sizeof(name);
    EXPECT_EQ(listen(own, 16), 0);
    EXPECT_EQ(getsockname(own, reinterpret_cast<sockaddr*>(&name), &size), 0);
    return name;
  }

  bool Connects(char from, const sockaddr_in& to) {
    pollfd own{BoundTo(from), POLLOUT, 0};
    EXPECT_EQ(connect(own.fd, reinterpret_cast<const sockaddr*>(&to), sizeof(to)), -1);
    return poll(&own, 1, 60'000) == 1 && own.revents == POLLOUT;
  }

  static std::string PortOf(const sockaddr_in& name) {
    return {reinterpret_cast<const char*>(&name.sin_port), 2};
  }

  std::vector<int> sockets_;
};

TEST_F(ListenerGuardTest, SealsOnlyTheLibrarysListenersAndKeepsTheirConnections) {
  const sockaddr_in earlier = Listen();
  ListenerGuard guard;
  const sockaddr_in unadvertised = Listen(), guarded = Listen();
  const int listener = sockets_.back();
  guard.Take(PortOf(guarded) + PortOf(earlier));
  EXPECT_THAT(guard.addresses(), testing::Contains(Loopback(1)));
  ASSERT_TRUE(Connects(1, guarded));
  const int member = sockets_.back();
  pollfd accepted{sockets_.emplace_back(accept(listener, nullptr, nullptr)), POLLIN, 0};

  ASSERT_EQ(guard.Seal(), absl::OkStatus());
  EXPECT_FALSE(Connects(1, guarded));
  EXPECT_TRUE(Connects(2, earlier));
  EXPECT_TRUE(Connects(2, unadvertised));
  ASSERT_EQ(write(member, "x", 1), 1);
  EXPECT_EQ(poll(&accepted, 1, 60'000), 1);
  EXPECT_EQ(accepted.revents, POLLIN);
}

TEST_F(ListenerGuardTest, WhatAStrangerSentIsNeverReadEvenIfItHasHungUp) {
  for (const bool hangs_up : {false, true}) {
    ListenerGuard guard;
    const sockaddr_in name = Listen();
    const int listener = sockets_.back();
    guard.Take(PortOf(name));
    ASSERT_TRUE(Connects(2, name));
    const int stranger = sockets_.back(), accepted = accept(listener, nullptr, nullptr);
    sockets_.push_back(accepted);
    ASSERT_EQ(write(stranger, "x", 1), 1);
    const sockaddr nobody{.sa_family = AF_UNSPEC};
    ASSERT_TRUE(!hangs_up || connect(stranger, &nobody, sizeof(nobody)) == 0);
    char byte = 0;
    EXPECT_EQ(guard.ExpelStrangers({Loopback(2)}), absl::OkStatus());
    EXPECT_EQ(recv(accepted, &byte, 1, MSG_PEEK), 1);
    EXPECT_FALSE(guard.ExpelStrangers({Loopback(1)}).ok());
    EXPECT_LE(recv(accepted, &byte, 1, MSG_DONTWAIT), 0);
  }
}

TEST_F(ListenerGuardTest, SeesAStrangerThatWasStillWaitingWhenTheListenerWasSealed) {
  ListenerGuard guard;
  const sockaddr_in name = Listen();
  const int listener = sockets_.back();
  guard.Take(PortOf(name));
  ASSERT_TRUE(Connects(2, name));
  ASSERT_EQ(guard.Seal(), absl::OkStatus());
  EXPECT_EQ(guard.ExpelStrangers({Loopback(1)}), absl::OkStatus());
  EXPECT_FALSE(guard.CheckSealed({Loopback(1)}).ok());
  sockets_.push_back(accept(listener, nullptr, nullptr));
  EXPECT_EQ(guard.CheckSealed({Loopback(2)}), absl::OkStatus());
}

TEST(InterfacesTest, FindsTheWayToAHost) {
  EXPECT_EQ(InterfaceToward("127.0.0.1").value_or(""), "lo");
  EXPECT_EQ(InterfaceWith(IpAddress(4, '\xff')), "");
}

}  // namespace
}  // namespace ringfold

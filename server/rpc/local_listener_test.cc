#include "server/rpc/local_listener.h"

#include <sys/socket.h>

#include <random>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gtest/gtest.h"

namespace ringfold {
namespace {

using Socket = std::shared_ptr<FrameSocket>;

std::optional<std::string> Next(FrameSocket& socket) {
  const std::optional<absl::Cord> message =
      socket.Read(FrameSocket::kUnlimited, absl::OkStatus).value();
  return message ? std::optional<std::string>(*message) : std::nullopt;
}

std::unique_ptr<LocalListener> Echo(int64_t most_bytes) {
  return LocalListener::Open([most_bytes](const Opening& opening, const Socket& socket) {
           socket->Write(absl::Cord(opening.method + " as " + opening.authorization));
           while (true) {
             const auto message = socket->Read(most_bytes, absl::OkStatus);
             if (!message.ok() || !*message) return socket->End(message.status());
             socket->Write(message->value_or(absl::Cord()));
           }
         })
      .value();
}

TEST(LocalListener, CarriesMessagesOfAnySizeWhileNeitherEndReads) {
  const auto listener = Echo(FrameSocket::kUnlimited);
  const Socket socket = OpenLocalCall(listener->name(), {"method", "two\nlines"}).value();
  std::mt19937 random(1);
  std::vector<std::string> sent;
  for (int i = 0; i < 60; ++i) {
    absl::Cord message;
    for (size_t parts = i % 10 == 0 ? 200 : i % 4; parts > 0; --parts)
      message.Append(std::string(random() % (1 << random() % 19), static_cast<char>(random())));
    sent.emplace_back(message);
    ASSERT_TRUE(socket->Write(message));
  }
  EXPECT_EQ(Next(*socket), "method as two\nlines");
  for (const std::string& message : sent) ASSERT_TRUE(Next(*socket) == message);
}

TEST(LocalListener, TellsASenderThatIsStillWritingWhyItsMessageWasRefused) {
  const auto listener = Echo(100);
  const Socket socket = OpenLocalCall(listener->name(), {}).value();
  socket->Write(absl::Cord(std::string(16 << 20, 'x')));
  EXPECT_EQ(Next(*socket), " as ");
  EXPECT_EQ(Next(*socket), std::nullopt);
  EXPECT_EQ(socket->end(),
            absl::ResourceExhaustedError("a message has 16777216 bytes; expected up to 100"));
}

TEST(LocalListener, StoppingCancelsCallsAndRefusesNewOnes) {
  const auto listener = Echo(100);
  const Socket socket = OpenLocalCall(listener->name(), {}).value();
  const Descriptor silent = ConnectLocally(listener->name(), SOCK_STREAM);
  EXPECT_EQ(Next(*socket), " as ");
  EXPECT_TRUE(socket->Check().ok());
  listener->Stop(absl::InfinitePast());
  EXPECT_EQ(Next(*socket), std::nullopt);
  EXPECT_TRUE(absl::IsUnavailable(socket->end()));
  EXPECT_TRUE(absl::IsCancelled(socket->Check()));
  EXPECT_FALSE(socket->Write(absl::Cord("late")));
  EXPECT_TRUE(absl::IsUnavailable(OpenLocalCall(listener->name(), {}).status()));
}

TEST(LocalListener, UrgentMessagesOvertakeOnlyNormalOnesThatWait) {
  absl::Notification is_written;
  const std::string large(32 << 20, 'x');
  const auto listener = LocalListener::Open([&](const Opening&, const Socket& socket) {
                          socket->Write(absl::Cord(large));
                          socket->Write(absl::Cord("normal"));
                          socket->Write(absl::Cord("first"), Priority::kUrgent);
                          socket->Write(absl::Cord("second"), Priority::kUrgent);
                          is_written.Notify();
                          socket->End(absl::AbortedError("why"));
                        }).value();
  const Socket socket = OpenLocalCall(listener->name(), {}).value();
  is_written.WaitForNotification();
  EXPECT_TRUE(Next(*socket) == large);
  for (const char* expected : {"first", "second", "normal"}) EXPECT_EQ(Next(*socket), expected);
  EXPECT_EQ(Next(*socket), std::nullopt);
  EXPECT_EQ(socket->end(), absl::AbortedError("why"));
}

TEST(LocalListener, AReaderCanGiveUp) {
  const auto listener = Echo(100);
  const Socket socket = OpenLocalCall(listener->name(), {}).value();
  EXPECT_EQ(Next(*socket), " as ");
  EXPECT_EQ(socket->Read(100, [] { return absl::AbortedError("enough"); }).status(),
            absl::AbortedError("enough"));
}

}  // namespace
}  // namespace ringfold

#include "server/telemetry/log.h"

#include <cstdlib>

#include "absl/log/log.h"
#include "gtest/gtest.h"

namespace ringfold {
namespace {

// gRPC's threads outlive main, and may log while static objects are destroyed.
TEST(LogDeathTest, ALibraryCanLogDuringExit) {
  const auto start_and_exit = [] {
    // Registered first, so it runs after the destructors of whatever logging makes.
    if (std::atexit([] { LOG(ERROR) << "last words"; }) != 0) std::abort();
    StartLogging({}, "test");
    std::exit(EXIT_SUCCESS);
  };
  EXPECT_EXIT(start_and_exit(), testing::ExitedWithCode(EXIT_SUCCESS),
              "library message .*last words");
}

}  // namespace
}  // namespace ringfold

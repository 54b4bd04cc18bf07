#include "proto/rpc.h"

#include <openssl/crypto.h>
#include <openssl/rand.h>

#include <cstdlib>

#include "gtest/gtest.h"

namespace ringfold {
namespace {

// The crash that this prevents comes once in thousands of exits, so the test looks for its cause.
TEST(RpcDeathTest, ExitLeavesOpenSslToThreadsThatAreStillEnding) {
  const auto use_tls_and_exit = [] {
    unsigned char byte = 0;
    if (RAND_bytes(&byte, 1) != 1) std::abort();  // A program may use OpenSSL before gRPC does.
    if (OPENSSL_atexit([] { std::_Exit(EXIT_FAILURE); }) != 1) std::abort();
    OpenChannel("127.0.0.1:0", {.tls = grpc::SslCredentials({})});  // Only a call would connect.
    std::exit(EXIT_SUCCESS);
  };
  EXPECT_EXIT(use_tls_and_exit(), testing::ExitedWithCode(EXIT_SUCCESS), "");
}

}  // namespace
}  // namespace ringfold

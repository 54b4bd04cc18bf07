#include "proto/rpc.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "engine/base/status.h"
#include "grpcpp/create_channel.h"

namespace ringfold {
namespace {

// By default OpenSSL 3 frees every thread's state at exit. Nothing can wait for gRPC's threads to
// end, and one that ends just then frees its own state too. Only the first use of OpenSSL can turn
// that off, so this runs before main, in every program that links the client or the server.
[[gnu::constructor]] void KeepOpenSslThroughExit() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
}

}  // namespace

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const ChannelOptions& options) {
  grpc::ChannelArguments arguments;
  std::map<std::string, int> settings(std::begin(kTransportSettings), std::end(kTransportSettings));
  if (const auto patience = static_cast<int>(1000 * options.patience_seconds)) {
    settings[GRPC_ARG_KEEPALIVE_TIME_MS] = std::max(patience / 5, 1000);
    settings[GRPC_ARG_KEEPALIVE_TIMEOUT_MS] = patience;
    settings["grpc.http2.ping_timeout_ms"] = patience;
    settings[GRPC_ARG_MIN_RECONNECT_BACKOFF_MS] = patience / 3;  // The time limit for connecting.
  }
  for (const auto& [name, value] : settings) arguments.SetInt(name, value);
  // A connection of its own, and not one that an earlier channel may have left half dead.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  if (!options.server_name.empty()) arguments.SetSslTargetNameOverride(options.server_name);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);  // They would keep copies of what is sent.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetMaxReceiveMessageSize(-1);
  return grpc::CreateCustomChannel(
      address, options.tls ? options.tls : grpc::InsecureChannelCredentials(), arguments);
}

bool IsUntrustedPeer(const absl::Status& status) {
  // gRPC tells it only in words.
  constexpr std::string_view kSigns[] = {"certificate verify failed", "CERTIFICATE_VERIFY_FAILED",
                                         "is not in peer certificate", "wrong version number"};
  return absl::IsUnavailable(status) && std::ranges::any_of(kSigns, [&](std::string_view sign) {
           return absl::StrContains(status.message(), sign);
         });
}

grpc::Status ToGrpc(const absl::Status& status) {
  constexpr size_t kLongestMessage = 2000;  // It travels, escaped, in metadata of at most 8 KB.
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kLongestMessage))};
}

absl::Status FromGrpc(const grpc::Status& status) {
  const auto code = static_cast<absl::StatusCode>(status.error_code());
  // gRPC gives no message for an unknown method.
  return {code,
          status.error_message().empty() ? absl::StatusCodeToString(code) : status.error_message()};
}

absl::StatusOr<HostPort> HostPort::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  int port = 0;
  if (colon == std::string_view::npos || host.empty() ||
      (!bracketed && absl::StrContains(host, ':')) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return Invalid(Quote(text), " is not an address; expected HOST:PORT");
  }
  return HostPort{std::string(host), port};
}

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

bool HostPort::IsLoopback() const {
  in_addr v4{};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "::1";
}

}  // namespace ringfold

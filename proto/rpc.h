// gRPC's settings and statuses, the same for every channel and listener.

#ifndef RINGFOLD_PROTO_RPC_H_
#define RINGFOLD_PROTO_RPC_H_

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "grpc/impl/channel_arg_names.h"
#include "grpcpp/channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/status.h"

namespace ringfold {

inline constexpr std::pair<const char*, int> kTransportSettings[] = {
    // A fixed window bounds what a stream can buffer, where gRPC's own estimate would not.
    {GRPC_ARG_HTTP2_BDP_PROBE, 0},
    {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 2 << 20},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 2 << 20},
    // Notice a peer that vanished without closing its connection.
    {GRPC_ARG_KEEPALIVE_TIME_MS, 20'000},
    {GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000},
    {"grpc.http2.ping_timeout_ms", 20'000},
    {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
    {GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 500},
    // Otherwise a second server binds a port that is in use, and gets half its calls.
    {GRPC_ARG_ALLOW_REUSEPORT, 0},
};

// In an UNAVAILABLE status, says that the workers were busy with this very request when the group
// failed. A client that is told so twice should not try again.
inline constexpr std::string_view kFailedOnRequest = "while the workers were on this request";

// In an UNAVAILABLE status, these say that the group is on its way to being ready.
inline constexpr std::string_view kForming[] = {"the group is forming", "the group will form anew"};

// In an UNAVAILABLE status, comes before the address of the replica that now has the contexts.
inline constexpr std::string_view kMovedTo = "the contexts have moved to ";

struct ChannelOptions {
  std::shared_ptr<grpc::ChannelCredentials> tls;  // Null for none.
  std::string server_name;                        // In the certificate, if not the address's host.
  // For a peer that answers at once or is gone: how long to wait for it, or 0 for the default.
  double patience_seconds = 0;
};

// Connects directly, whatever proxy the environment names, and reconnects promptly.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           const ChannelOptions& options = {});

// Whether a call failed because the peer's certificate was refused, which no retry will mend.
bool IsUntrustedPeer(const absl::Status& status);

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

struct HostPort {
  std::string host;  // Without an IPv6 address's brackets.
  int port = 0;

  // Takes HOST:PORT or [HOST]:PORT.
  static absl::StatusOr<HostPort> Parse(std::string_view text);
  std::string ToString() const;
  bool IsLoopback() const;
  bool IsWildcard() const { return host == "0.0.0.0" || host == "::"; }
};

}  // namespace ringfold

#endif  // RINGFOLD_PROTO_RPC_H_

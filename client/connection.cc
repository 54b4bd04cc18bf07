#include "client/connection.h"

#include <algorithm>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "engine/base/status.h"
#include "proto/rpc.h"
#include "ringfold/v1/attention.grpc.pb.h"

namespace ringfold {

// gRPC tells it only in words.
bool IsRefusal(const absl::Status& status) {
  return absl::IsUnavailable(status) && absl::StrContains(status.message(), "failed to connect") &&
         absl::StrContains(status.message(), "Connection refused");
}

bool IsForming(const absl::Status& status) {
  return std::ranges::any_of(
      kForming, [&](std::string_view words) { return absl::StrContains(status.message(), words); });
}

absl::Status Retry(const CallOptions& call,
                   absl::FunctionRef<absl::Status(absl::Time deadline)> attempt) {
  constexpr int kDefaultRetries = 6;
  constexpr absl::Duration kLongestForming = absl::Minutes(5);
  const absl::Time deadline = absl::Now() + call.timeout;
  int left = call.retries.value_or(kDefaultRetries), suspicions = 0;
  absl::Time forming_ends = absl::InfiniteFuture();
  for (absl::Duration pause = absl::Milliseconds(250);;
       pause = std::min(2 * pause, absl::Seconds(4))) {
    absl::Status status = attempt(deadline);
    if (!absl::IsUnavailable(status) || status.message().starts_with(kMovedTo)) return status;
    if (absl::StrContains(status.message(), kFailedOnRequest) && ++suspicions == 2) {
      return absl::UnavailableError(
          absl::StrCat(status.message(),
                       "; that is the second time, so it may be the cause and is not retried"));
    }
    if (!call.retries_refusals && IsRefusal(status)) return status;
    const bool awaits_group = !call.retries && IsForming(status);
    if (awaits_group) forming_ends = std::min(forming_ends, absl::Now() + kLongestForming);
    if ((awaits_group ? absl::Now() > forming_ends : left-- <= 0) ||
        absl::Now() + pause >= deadline)
      return status;
    if (call.on_retry) call.on_retry(status);
    absl::SleepFor(pause * absl::Uniform(absl::InsecureBitGen(), 0.8, 1.2));
  }
}

Connection::Connection(std::string address, ClientOptions options, double patience_seconds)
    : address_(std::move(address)), options_(std::move(options)) {
  ChannelOptions channel{.patience_seconds = patience_seconds};
  if (const auto& tls = options_.tls) {
    channel.tls = grpc::SslCredentials({tls->ca, tls->key, tls->cert});
    channel.server_name = tls->server_name;
  }
  channel_ = OpenChannel(address_, channel);
}

std::shared_ptr<const Connection> Connection::To(const std::string& address) const {
  constexpr size_t kMostOthers = 4096;  // Workers' ports change with each epoch.
  constexpr double kPatienceSeconds = 15;
  if (address.empty() || address == address_) return shared_from_this();
  const absl::MutexLock lock(mutex_);
  if (others_.size() >= kMostOthers) others_.clear();
  std::shared_ptr<const Connection>& other = others_[address];
  if (other) return other;
  // The address may have a scheme, as in dns:///HOST:PORT.
  const HostPort own =
      HostPort::Parse(address_.substr(address_.rfind('/') + 1)).value_or(HostPort{address_});
  ClientOptions options = options_;
  if (options.tls && options.tls->server_name.empty()) options.tls->server_name = own.host;
  std::string whole = address;
  if (address.starts_with(':')) {
    const std::string portless = HostPort{own.host, 0}.ToString();
    whole = absl::StrCat(absl::StripSuffix(portless, ":0"), address);
  }
  return other = std::make_shared<Connection>(whole, options, kPatienceSeconds);
}

absl::StatusOr<v1::GetStatusResponse> Connection::GetStatus(const CallOptions& call,
                                                            bool omit_calls) const {
  v1::GetStatusRequest request;
  request.set_omit_calls(omit_calls);
  v1::GetStatusResponse response;
  RETURN_IF_ERROR(Call(call, [&](const std::unique_ptr<grpc::ClientContext>& context) {
    return FromGrpc(
        v1::AttentionService::Stub(channel_).GetStatus(context.get(), request, &response));
  }));
  return response;
}

absl::Status Connection::Call(
    const CallOptions& call,
    absl::FunctionRef<absl::Status(std::unique_ptr<grpc::ClientContext>)> attempt) const {
  if (!std::ranges::all_of(options_.token, absl::ascii_isgraph))
    return Invalid("the token must be printable ASCII without spaces");
  return Retry(call, [&](absl::Time deadline) {
    auto context = std::make_unique<grpc::ClientContext>();
    if (deadline != absl::InfiniteFuture()) context->set_deadline(absl::ToChronoTime(deadline));
    if (!options_.token.empty()) context->AddMetadata("authorization", "Bearer " + options_.token);
    absl::Status status = attempt(std::move(context));
    if (!absl::IsUnavailable(status) || status.message().starts_with(kMovedTo)) return status;
    if (IsUntrustedPeer(status)) {
      return absl::UnauthenticatedError(
          absl::StrCat("the TLS handshake with ", Quote(address_), " failed: ", status.message()));
    }
    // A server that wants TLS, or a certificate, just hangs up on a client without.
    const bool hung_up = absl::StrContains(status.message(), "failed to connect") &&
                         absl::StrContainsIgnoreCase(status.message(), "socket closed");
    return absl::UnavailableError(
        absl::StrCat("the server at ", Quote(address_), " is unavailable: ", status.message(),
                     hung_up ? " (it may need TLS, or a client certificate that it trusts)" : ""));
  });
}

}  // namespace ringfold

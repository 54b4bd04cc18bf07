#include "client/replicas.h"

#include <netdb.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "engine/base/status.h"
#include "proto/rpc.h"

namespace ringfold {
namespace {

constexpr absl::Duration kLookupPeriod = absl::Seconds(2);
constexpr absl::Duration kShortestRest = absl::Milliseconds(500), kLongestRest = absl::Seconds(8);
constexpr double kPatienceSeconds = 15;  // With one of several.

// Adds an entry's addresses, each with the name that its certificate must have, if that is another.
absl::Status LookUp(std::string_view entry, std::map<std::string, std::string>& found) {
  if (entry.empty()) return Invalid("an address is empty; expected HOST:PORT or dns:///HOST:PORT");
  if (!absl::ConsumePrefix(&entry, "dns:///")) {
    found.emplace(entry, "");
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const HostPort name, HostPort::Parse(entry));
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(name.host.c_str(), nullptr, &hints, &list); error != 0)
    return absl::UnavailableError(
        absl::StrCat("cannot resolve ", Quote(name.host), ": ", gai_strerror(error)));
  for (const addrinfo* each = list; each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> host = {};
    if (getnameinfo(each->ai_addr, each->ai_addrlen, host.data(), host.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0)
      found.emplace(HostPort{host.data(), name.port}.ToString(), name.host);
  }
  freeaddrinfo(list);
  return absl::OkStatus();
}

std::array<unsigned char, SHA256_DIGEST_LENGTH> DigestOf(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest = {};
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
  return digest;
}

CallOptions Once(CallOptions call, absl::Time deadline) {
  call.retries = 0;
  call.timeout = deadline - absl::Now();
  return call;
}

}  // namespace

Replicas::Replicas(const std::string& address, ClientOptions options)
    : options_(std::move(options)) {
  // gRPC's own lists have a scheme, and are one server to us.
  if (address.starts_with("ipv4:") || address.starts_with("ipv6:")) {
    entries_ = {address};
    return;
  }
  for (const std::string_view entry : absl::StrSplit(address, ','))
    entries_.emplace_back(absl::StripAsciiWhitespace(entry));
}

Replicas::Replicas(const std::shared_ptr<const Connection>& only)
    : known_{{only->address(), std::make_shared<Replica>(only)}},
      next_lookup_(absl::InfiniteFuture()) {}

absl::StatusOr<std::vector<std::shared_ptr<Replicas::Replica>>> Replicas::Current() {
  const absl::MutexLock lock(mutex_);
  if (known_.empty() || absl::Now() >= next_lookup_) {
    const absl::Time began = absl::Now();
    next_lookup_ = absl::InfiniteFuture();
    std::map<std::string, std::string> found;
    absl::Status status;
    mutex_.unlock();
    for (const std::string& entry : entries_) status.Update(LookUp(entry, found));
    mutex_.lock();
    // A slow name server delays few calls.
    next_lookup_ = absl::Now() + std::max(kLookupPeriod, 10 * (absl::Now() - began));
    if (absl::IsInvalidArgument(status) || (found.empty() && known_.empty())) return status;
    // A Service has no name while no replica is ready, and the old ones may come back.
    if (status.ok())
      std::erase_if(known_, [&](const auto& old) { return !found.contains(old.first); });
    for (const auto& [address, name] : found) {
      if (known_.contains(address)) continue;
      ClientOptions options = options_;
      if (options.tls && options.tls->server_name.empty()) options.tls->server_name = name;
      const double patience = entries_.size() > 1 || !name.empty() ? kPatienceSeconds : 0;
      const auto replica = known_[address] =
          std::make_shared<Replica>(std::make_shared<Connection>(address, options, patience));
      // So that new clients do not all begin with the same one.
      replica->last_turn = -absl::Uniform(absl::InsecureBitGen(), 0, 1 << 30);
    }
  }
  std::vector<std::shared_ptr<Replica>> all;
  all.reserve(known_.size());
  for (const auto& [address, replica] : known_) all.push_back(replica);
  return all;
}

absl::StatusOr<std::vector<std::shared_ptr<const Connection>>> Replicas::List() {
  ASSIGN_OR_RETURN(const auto all, Current());
  std::vector<std::shared_ptr<const Connection>> connections(all.size());
  std::ranges::transform(all, connections.begin(), &Replica::connection);
  return connections;
}

void Replicas::Note(Replica& replica, const absl::Status& status) {
  const absl::MutexLock lock(mutex_);
  --replica.calls;
  const absl::Time now = absl::Now();
  if (!absl::IsUnavailable(status)) {
    replica.rest = absl::ZeroDuration();
    replica.avoided_until = absl::InfinitePast();
  } else if (now >= replica.avoided_until) {
    replica.rest = std::clamp(2 * replica.rest, kShortestRest, kLongestRest);
    replica.avoided_until = now + replica.rest;
  }
}

absl::Status Replicas::GoRound(const CallOptions& call, absl::Time deadline, Act act) {
  ASSIGN_OR_RETURN(auto left, Current());
  // Producers must meet, even while one of them knows of a replica more than another.
  const bool is_shared = call.direct && call.direct->producers > 1;
  if (is_shared) {
    std::ranges::sort(left, {}, [&](const std::shared_ptr<Replica>& x) {
      return DigestOf(call.direct->share + x->connection->address());
    });
  }
  absl::Status verdict;
  while (!left.empty()) {
    absl::ReleasableMutexLock lock(mutex_);
    const auto order = [now = absl::Now()](const std::shared_ptr<Replica>& x) {
      return std::tuple(now < x->avoided_until, x->calls, x->last_turn);
    };
    const auto best = is_shared ? left.begin() : std::ranges::min_element(left, {}, order);
    const std::shared_ptr<Replica> replica = std::move(*best);
    left.erase(best);
    ++replica->calls;
    replica->last_turn = ++turns_;
    lock.Release();
    absl::Status status = act(*replica->connection, Once(call, deadline));
    Note(*replica, status);
    // Retry counts the groups that a request may have brought down.
    if (!absl::IsUnavailable(status) || absl::StrContains(status.message(), kFailedOnRequest))
      return status;
    if (!IsForming(verdict)) verdict = std::move(status);
  }
  return verdict;
}

absl::Status Replicas::CallAny(const CallOptions& call, Act act) {
  return Retry(call, [&](absl::Time deadline) { return GoRound(call, deadline, act); });
}

absl::Status Replicas::CallEach(const CallOptions& call, Act act) {
  return Retry(call, [&](absl::Time deadline) -> absl::Status {
    ASSIGN_OR_RETURN(const auto connections, List());
    absl::Status failure;
    bool has_answer = false;
    for (const auto& connection : connections) {
      failure = act(*connection, Once(call, deadline));
      if (!failure.ok() && !absl::IsUnavailable(failure)) return failure;
      has_answer |= failure.ok();
    }
    return has_answer ? absl::OkStatus() : failure;
  });
}

}  // namespace ringfold

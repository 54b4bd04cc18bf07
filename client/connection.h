#ifndef RINGFOLD_CLIENT_CONNECTION_H_
#define RINGFOLD_CLIENT_CONNECTION_H_

#include <map>
#include <memory>
#include <string>
#include <typeindex>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "client/paths.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

namespace ringfold {

// Whether a call failed because nothing listens at the address.
bool IsRefusal(const absl::Status& status);

bool IsForming(const absl::Status& status);

// Makes attempts until one ends other than with UNAVAILABLE, or `call` allows no more.
absl::Status Retry(const CallOptions& call,
                   absl::FunctionRef<absl::Status(absl::Time deadline)> attempt);

// A client's channel, with its credentials and its retries. Thread-safe.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(std::string address, ClientOptions options, double patience_seconds = 0);

  const std::string& address() const { return address_; }
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  Paths& paths() const { return paths_; }

  absl::StatusOr<v1::GetStatusResponse> GetStatus(const CallOptions& call,
                                                  bool omit_calls = false) const;

  // Retry, with a new context for each attempt.
  absl::Status Call(
      const CallOptions& call,
      absl::FunctionRef<absl::Status(std::unique_ptr<grpc::ClientContext>)> attempt) const;

  // To a replica or a worker that the server has named, with this one's credentials and TLS name.
  std::shared_ptr<const Connection> To(const std::string& address) const;

  // Keeps open streams, by their type, for later requests. TakeIdle gives the latest, or null.
  template <typename Stream>
  std::shared_ptr<Stream> TakeIdle() const {
    const absl::MutexLock lock(mutex_);
    std::vector<std::shared_ptr<void>>& idle = idle_streams_[typeid(Stream)];
    if (idle.empty()) return nullptr;
    auto stream = std::static_pointer_cast<Stream>(std::move(idle.back()));
    idle.pop_back();
    return stream;
  }
  template <typename Stream>
  void KeepIdle(std::shared_ptr<Stream> stream) const {
    const absl::MutexLock lock(mutex_);
    idle_streams_[typeid(Stream)].push_back(std::move(stream));
  }

 private:
  const std::string address_;
  const ClientOptions options_;
  std::shared_ptr<grpc::Channel> channel_;

  mutable Paths paths_;
  mutable absl::Mutex mutex_;
  mutable std::map<std::string, std::shared_ptr<const Connection>> others_ ABSL_GUARDED_BY(mutex_);
  mutable std::map<std::type_index, std::vector<std::shared_ptr<void>>> idle_streams_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_CONNECTION_H_

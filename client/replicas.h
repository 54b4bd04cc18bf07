#ifndef RINGFOLD_CLIENT_REPLICAS_H_
#define RINGFOLD_CLIENT_REPLICAS_H_

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "client/connection.h"

namespace ringfold {

// The servers that a client's address stands for, and which of them a call should try. Thread-safe.
class Replicas {
 public:
  // `address` is as for Client.
  Replicas(const std::string& address, ClientOptions options);
  explicit Replicas(const std::shared_ptr<const Connection>& only);

  // Makes one attempt with the options that it is given.
  using Act = absl::FunctionRef<absl::Status(const Connection&, const CallOptions&)>;
  // Goes round the replicas until one is available, and round again after each of Retry's pauses.
  absl::Status CallAny(const CallOptions& call, Act act);
  // Calls each once, but for those that cannot be reached. Fails if that is all of them.
  absl::Status CallEach(const CallOptions& call, Act act);

  absl::StatusOr<std::vector<std::shared_ptr<const Connection>>> List();

 private:
  struct Replica {
    std::shared_ptr<const Connection> connection;
    int calls = 0;
    int64_t last_turn = 0;
    absl::Duration rest;  // How long it was last avoided for, if its last call failed.
    absl::Time avoided_until = absl::InfinitePast();
  };
  using Known = std::map<std::string, std::shared_ptr<Replica>>;  // By address.

  // Looks the names up again, if that is due.
  absl::StatusOr<std::vector<std::shared_ptr<Replica>>> Current();
  absl::Status GoRound(const CallOptions& call, absl::Time deadline, Act act);
  void Note(Replica& replica, const absl::Status& status);

  std::vector<std::string> entries_;
  const ClientOptions options_;

  absl::Mutex mutex_;  // Also guards the replicas' counts and times.
  Known known_ ABSL_GUARDED_BY(mutex_);
  absl::Time next_lookup_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  int64_t turns_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_REPLICAS_H_

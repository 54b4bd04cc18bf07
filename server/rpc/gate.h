#ifndef RINGFOLD_SERVER_RPC_GATE_H_
#define RINGFOLD_SERVER_RPC_GATE_H_

#include <memory>
#include <string>

#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "grpcpp/security/server_credentials.h"
#include "grpcpp/server_context.h"
#include "server/rpc/access_options.h"

namespace ringfold {

// Decides who may call. It follows changes to its files within about a second. Thread-safe.
class Gate {
 public:
  // Fails with INVALID_ARGUMENT if a file cannot be used.
  static absl::StatusOr<std::unique_ptr<Gate>> Open(const AccessOptions& options);

  // For the listener. Null without TLS.
  const std::shared_ptr<grpc::ServerCredentials>& tls() const { return tls_; }

  // Checks the call's token, and returns what stands for its credential: that token, and the
  // subject and names of its certificate, which has passed in the handshake.
  absl::StatusOr<std::string> Identify(const grpc::ServerContextBase& context);

  // The same without TLS, from the value of `authorization`, which is empty if there is none.
  absl::StatusOr<std::string> CheckToken(std::string_view authorization);

  // Whether the call has one of the operators' tokens.
  bool IsOperator(const grpc::ServerContextBase& context);

 private:
  // Thread-safe.
  class Tokens {
   public:
    Tokens(std::string_view flag, std::string path) : flag_(flag), path_(std::move(path)) {}

    bool is_given() const { return !path_.empty(); }
    absl::Status Open();
    bool Has(const std::string& digest);

   private:
    absl::Status Read() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

    const std::string flag_, path_;
    absl::Mutex mutex_;
    absl::flat_hash_set<std::string> digests_ ABSL_GUARDED_BY(mutex_);
    double last_read_ ABSL_GUARDED_BY(mutex_) = 0;
  };

  explicit Gate(const AccessOptions& options)
      : callers_("--token-file", options.token_file),
        operators_("--operator-token-file", options.operator_token_file) {}

  Tokens callers_, operators_;
  std::shared_ptr<grpc::ServerCredentials> tls_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_GATE_H_

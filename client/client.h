// The C++ client. It hides the streaming protocol, and holds only a chunk at a time of its own.
//
//     ringfold::Client client("127.0.0.1:7465");
//     ringfold::v1::AttendOptions options;
//     options.set_causal(true);
//     absl::StatusOr<ringfold::Result> result = client.Attend(
//         {ringfold::View({"q", ringfold::DType::kFloat32, {1, 4096, 8, 128}}, std::as_bytes(q)),
//          ringfold::View({"k", ringfold::DType::kFloat32, {1, 4096, 2, 128}}, std::as_bytes(k)),
//          ringfold::View({"v", ringfold::DType::kFloat32, {1, 4096, 2, 128}}, std::as_bytes(v))},
//         options);
//
// proto/ringfold/v1/attention.proto describes the tensors, the options and the errors.

#ifndef RINGFOLD_CLIENT_CLIENT_H_
#define RINGFOLD_CLIENT_CLIENT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/options.h"
#include "client/tensor_io.h"
#include "ringfold/v1/context.pb.h"

namespace ringfold {

struct Result {
  Tensor out, lse;
  v1::Summary summary;
};

class Connection;
class Replicas;

// One layer's keys and values for one sequence, kept on the workers: see context.proto. It stays on
// the server until it is dropped or expires. One thread at a time may use it.
class Context {
 public:
  const v1::ContextInfo& info() const { return info_; }
  int64_t length() const { return info_.length(); }

  // "k" and "v" are [tokens, KV heads, dim].
  absl::Status Append(const std::vector<TensorSource>& inputs, const CallOptions& call = {});
  // "q" is [tokens, heads, dim]. With "k" and "v" too, it appends those first.
  absl::StatusOr<Result> Attend(const std::vector<TensorSource>& inputs,
                                const v1::AttendOptions& options = {},
                                const CallOptions& call = {});
  // Appends, and then attends causally.
  absl::StatusOr<Result> Extend(const std::vector<TensorSource>& inputs,
                                v1::AttendOptions options = {}, const CallOptions& call = {});

  // Steps several contexts of one replica in one call. The inputs hold their tokens in turn.
  struct Part {
    Context* context;
    int64_t appended = 0, queries = 0;
  };
  static absl::StatusOr<Result> Step(std::span<const Part> parts,
                                     const std::vector<TensorSource>& inputs,
                                     const v1::AttendOptions& options, const CallOptions& call = {},
                                     v1::Travel travel = v1::TRAVEL_UNSPECIFIED);

  absl::Status Truncate(int64_t length, const CallOptions& call = {});
  // By default, of all its tokens.
  absl::StatusOr<Context> Fork(std::optional<int64_t> length = std::nullopt,
                               const CallOptions& call = {}) const;
  absl::Status Drop(const CallOptions& call = {}) const;
  // Writes a safetensors file, which appears whole or not at all.
  absl::Status Save(const std::string& path, const CallOptions& call = {}) const;

 private:
  friend class Client;
  Context(const std::shared_ptr<const Connection>& via, v1::ContextInfo info);

  absl::Status Truncate(int64_t length, const std::string& only_retry_key, const CallOptions& call);

  // Calls act(connection, call) at its replica, and follows it to another.
  template <typename Act>
  auto AtReplica(CallOptions call, const Act& act) const;

  mutable std::shared_ptr<const Connection> connection_;  // To its replica.
  v1::ContextInfo info_;
  std::string unsettled_;  // The retry key of a step that failed, but may have been applied.
};

// Thread-safe, and cheap to copy. It connects on first use, and again whenever it needs to.
class Client {
 public:
  // `address` is HOST:PORT, or dns:///HOST:PORT for every address that the name has from time to
  // time, or several of those with commas. Calls go to the available replica that has the fewest.
  explicit Client(std::string address, const ClientOptions& options = {});

  absl::StatusOr<Result> Attend(const std::vector<TensorSource>& inputs,
                                const v1::AttendOptions& options,
                                const CallOptions& call = {}) const;
  // The inputs are "out.0", "lse.0", "out.1" and so on.
  absl::StatusOr<Result> Merge(const std::vector<TensorSource>& inputs,
                               const v1::MergeOptions& options, const CallOptions& call = {}) const;

  // The same, for results that should go somewhere other than memory.
  absl::StatusOr<v1::Summary> Attend(const std::vector<TensorSource>& inputs,
                                     const v1::AttendOptions& options, TensorSink& results,
                                     const CallOptions& call = {}) const;
  absl::StatusOr<v1::Summary> Merge(const std::vector<TensorSource>& inputs,
                                    const v1::MergeOptions& options, TensorSink& results,
                                    const CallOptions& call = {}) const;

  // The inputs are Attend's, its "out" and "lse", and "dout". The results are "dq", "dk", "dv" and,
  // with sinks, "dsinks".
  absl::StatusOr<v1::Summary> Backward(const std::vector<TensorSource>& inputs,
                                       const v1::AttendOptions& options, TensorSink& results,
                                       const CallOptions& call = {}) const;

  absl::StatusOr<Context> CreateContext(const v1::ContextSpec& spec,
                                        const CallOptions& call = {}) const;
  // From a file that Context::Save wrote.
  absl::StatusOr<Context> LoadContext(const std::string& path, const CallOptions& call = {}) const;
  // Those of this credential, on every replica that answers.
  absl::StatusOr<std::vector<Context>> ListContexts(const CallOptions& call = {}) const;

  // Of any one replica.
  absl::StatusOr<v1::GetStatusResponse> GetStatus(const CallOptions& call = {}) const;
  // Ends a call that a status lists, on whichever replica it is.
  absl::Status Cancel(const std::string& id, const CallOptions& call = {}) const;

  const std::string& address() const { return address_; }
  // A client of each replica alone.
  absl::StatusOr<std::vector<Client>> ListReplicas() const;

 private:
  explicit Client(const std::shared_ptr<const Connection>& only);

  std::string address_;
  std::shared_ptr<Replicas> replicas_;
};

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_CLIENT_H_

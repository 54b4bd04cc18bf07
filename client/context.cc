// Context, and the calls of Client that make them.

#include <algorithm>
#include <set>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/strip.h"
#include "client/client.h"
#include "client/dialogue.h"
#include "client/file.h"
#include "client/replicas.h"
#include "ringfold/v1/context.grpc.pb.h"

namespace ringfold {
namespace {

using Stub = v1::ContextService::Stub;

// Well before the server ends an idle stream, which would cost a retry.
constexpr absl::Duration kLongestIdle = absl::Seconds(60);

template <typename Request, typename Response>
absl::StatusOr<Response> Ask(const Connection& connection,
                             grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                          Response*),
                             const Request& request, const CallOptions& call) {
  Response response;
  RETURN_IF_ERROR(connection.Call(call, [&](const std::unique_ptr<grpc::ClientContext>& context) {
    return FromGrpc((Stub(connection.channel()).*method)(context.get(), request, &response));
  }));
  return response;
}

// Of the input with that role, or 0.
int64_t TokensOf(const std::vector<TensorSource>& inputs, InputRole role) {
  for (const TensorSource& input : inputs) {
    if (RoleNamed(input.info.name) == role)
      return input.info.shape.empty() ? 0 : input.info.shape[0];
  }
  return 0;
}

absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

}  // namespace

template <typename Act>
auto Context::AtReplica(CallOptions call, const Act& act) const {
  constexpr int kMostMoves = 8;
  // Any other address may be a balancer's, which refuses while no replica is ready.
  const bool is_at_replica =
      !info_.replica_address().empty() ||
      HostPort::Parse(connection_->address()).value_or(HostPort{}).IsLoopback();
  const bool ends_with_replica = is_at_replica && !info_.survives_restart();
  call.retries_refusals &= !ends_with_replica;
  for (int moves = 0;; ++moves) {
    auto result = act(*connection_, call);
    const absl::Status status = StatusOf(result);
    if (std::string_view to = status.message();
        moves < kMostMoves && absl::ConsumePrefix(&to, kMovedTo)) {
      connection_ = connection_->To(std::string(to.substr(0, to.find(' '))));
      continue;
    }
    if (!info_.successor_address().empty() &&
        (absl::IsUnavailable(status) || absl::IsFailedPrecondition(status))) {
      std::shared_ptr<const Connection> successor = connection_->To(info_.successor_address());
      auto there = act(*successor, call);
      const absl::Status found = StatusOf(there);
      if (found.ok()) connection_ = std::move(successor);
      if (found.ok() ||
          (IsRefusal(status) && !IsRefusal(found) && !absl::IsFailedPrecondition(found)))
        return there;
    }
    if (ends_with_replica && IsRefusal(status)) {
      result = absl::DataLossError(
          absl::StrCat("the context is gone with its server: nothing listens at ",
                       connection_->address(), " any more"));
    }
    return result;
  }
}

absl::StatusOr<Context> Client::LoadContext(const std::string& path,
                                            const CallOptions& call) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const InputFile> file, InputFile::Open(path));
  v1::LoadContextResponse response;
  const auto attempt = [&](const Connection& at, grpc::ClientContext* context) -> absl::Status {
    const auto stream = Stub(at.channel()).LoadContext(context);
    for (int64_t done = 0; done < file->size(); done += kChunkBytes) {
      absl::StatusOr<std::string> bytes =
          file->ReadText(done, std::min<int64_t>(kChunkBytes, file->size() - done));
      if (!bytes.ok()) {
        context->TryCancel();
        return bytes.status();
      }
      v1::LoadContextRequest request;
      request.set_data(absl::Cord(*std::move(bytes)));
      if (!stream->Write(request)) break;
    }
    stream->WritesDone();
    stream->Read(&response);
    return FromGrpc(stream->Finish());
  };
  std::shared_ptr<const Connection> via;
  RETURN_IF_ERROR(replicas_->CallAny(call, [&](const Connection& at, const CallOptions& once) {
    via = at.shared_from_this();
    return at.Call(once, [&](const auto& context) { return attempt(at, context.get()); });
  }));
  return Context(via, response.context());
}

absl::Status Context::Save(const std::string& path, const CallOptions& call) const {
  v1::SaveContextRequest request;
  request.set_id(info_.id());
  request.set_length(info_.length());
  request.set_expected_version(info_.version());
  const auto attempt = [&](const Connection& connection,
                           grpc::ClientContext& context) -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> file, OutputFile::Create(path));
    const auto stream = Stub(connection.channel()).SaveContext(&context);
    stream->WriteLast(request, {});
    int64_t done = 0;
    for (v1::SaveContextResponse response; stream->Read(&response);) {
      for (const std::string_view flat : response.data().Chunks()) {
        if (absl::Status status = file->Write(done, std::as_bytes(std::span(flat))); !status.ok()) {
          context.TryCancel();
          return status;
        }
        done += std::ssize(flat);
      }
    }
    RETURN_IF_ERROR(FromGrpc(stream->Finish()));
    return file->Commit();
  };
  return AtReplica(call, [&](const Connection& connection, const CallOptions& there) {
    return connection.Call(there,
                           [&](const auto& context) { return attempt(connection, *context); });
  });
}

absl::StatusOr<Context> Client::CreateContext(const v1::ContextSpec& spec,
                                              const CallOptions& call) const {
  v1::CreateContextRequest request;
  *request.mutable_spec() = spec;
  std::shared_ptr<const Connection> via;
  v1::CreateContextResponse response;
  RETURN_IF_ERROR(
      replicas_->CallAny(call, [&](const Connection& at, const CallOptions& once) -> absl::Status {
        via = at.shared_from_this();
        ASSIGN_OR_RETURN(response, Ask(at, &Stub::CreateContext, request, once));
        return absl::OkStatus();
      }));
  return Context(via, response.context());
}

absl::StatusOr<std::vector<Context>> Client::ListContexts(const CallOptions& call) const {
  std::vector<Context> contexts;
  std::set<std::string> ids;  // Two addresses may lead to one replica.
  RETURN_IF_ERROR(
      replicas_->CallEach(call, [&](const Connection& at, const CallOptions& once) -> absl::Status {
        ASSIGN_OR_RETURN(const auto response, Ask(at, &Stub::ListContexts, {}, once));
        for (const v1::ContextInfo& info : response.contexts()) {
          if (ids.insert(info.id()).second) contexts.push_back({at.shared_from_this(), info});
        }
        return absl::OkStatus();
      }));
  return contexts;
}

Context::Context(const std::shared_ptr<const Connection>& via, v1::ContextInfo info)
    : connection_(via->To(info.replica_address())), info_(std::move(info)) {}

absl::Status Context::Append(const std::vector<TensorSource>& inputs, const CallOptions& call) {
  const Part part{this, TokensOf(inputs, kK)};
  return Step({&part, 1}, inputs, {}, call).status();
}

absl::StatusOr<Result> Context::Attend(const std::vector<TensorSource>& inputs,
                                       const v1::AttendOptions& options, const CallOptions& call) {
  const Part part{this, TokensOf(inputs, kK), TokensOf(inputs, kQ)};
  return Step({&part, 1}, inputs, options, call);
}

absl::StatusOr<Result> Context::Extend(const std::vector<TensorSource>& inputs,
                                       v1::AttendOptions options, const CallOptions& call) {
  options.set_causal(true);
  return Attend(inputs, options, call);
}

absl::StatusOr<Result> Context::Step(std::span<const Part> parts,
                                     const std::vector<TensorSource>& inputs,
                                     const v1::AttendOptions& options, const CallOptions& call,
                                     v1::Travel travel) {
  if (parts.empty()) return Invalid("a step needs a context");
  thread_local absl::BitGen random;
  v1::StepRequest request;
  v1::StepHeader& header = *request.mutable_header();
  *header.mutable_options() = options;
  header.set_travel(travel);
  header.set_retry_key(absl::StrCat(absl::Uniform<uint64_t>(random)));
  for (const Part& part : parts) {
    Context& context = *part.context;
    if (!context.unsettled_.empty())
      RETURN_IF_ERROR(context.Truncate(context.length(), context.unsettled_, call));
    v1::ContextStep& step = *header.add_contexts();
    step.set_id(context.info_.id());
    step.set_expected_length(context.length());
    step.set_expected_version(context.info_.version());
    step.set_appended(part.appended);
    step.set_queries(part.queries);
  }
  for (const Part& part : parts) part.context->unsettled_ = header.retry_key();

  const Context& first = *parts.front().context;
  MemorySink sink;
  ASSIGN_OR_RETURN(v1::Summary summary, first.AtReplica(call, [&](const Connection& connection,
                                                                  const CallOptions& there) {
    const auto start = [&](grpc::ClientContext* context) {
      return Stub(connection.channel()).Step(context);
    };
    return Dialogue<v1::StepRequest, v1::StepResponse>(connection, request, inputs, sink, there)
        .Run(start, kLongestIdle);
  }));
  for (const Part& part : parts) {
    part.context->info_.set_length(part.context->length() + part.appended);
    part.context->unsettled_.clear();
    part.context->connection_ = first.connection_;
  }
  return Result{std::move(sink.tensors[kOutOutput]), std::move(sink.tensors[kLseOutput]),
                std::move(summary)};
}

absl::Status Context::Truncate(int64_t length, const CallOptions& call) {
  return Truncate(length, "", call);
}

absl::Status Context::Truncate(int64_t length, const std::string& only_retry_key,
                               const CallOptions& call) {
  v1::TruncateContextRequest request;
  request.set_id(info_.id());
  request.set_length(length);
  request.set_expected_version(info_.version());
  request.set_only_retry_key(only_retry_key);
  ASSIGN_OR_RETURN(const auto response,
                   AtReplica(call, [&](const Connection& at, const CallOptions& there) {
                     return Ask(at, &Stub::TruncateContext, request, there);
                   }));
  info_ = response.context();
  return absl::OkStatus();
}

absl::StatusOr<Context> Context::Fork(std::optional<int64_t> length,
                                      const CallOptions& call) const {
  v1::ForkContextRequest request;
  request.set_id(info_.id());
  request.set_length(length.value_or(info_.length()));
  request.set_expected_version(info_.version());
  ASSIGN_OR_RETURN(const auto response,
                   AtReplica(call, [&](const Connection& at, const CallOptions& there) {
                     return Ask(at, &Stub::ForkContext, request, there);
                   }));
  return Context(connection_, response.context());
}

absl::Status Context::Drop(const CallOptions& call) const {
  v1::DropContextRequest request;
  request.set_id(info_.id());
  const absl::Status status = AtReplica(call, [&](const Connection& at, const CallOptions& there) {
    return Ask(at, &Stub::DropContext, request, there).status();
  });
  return absl::IsDataLoss(status) ? absl::OkStatus() : status;
}

}  // namespace ringfold

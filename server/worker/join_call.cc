#include "server/worker/join_call.h"

#include <utility>

#include "ringfold/internal/v1/worker.grpc.pb.h"
#include "server/rpc/group_secret.h"
#include "server/rpc/local_listener.h"

namespace ringfold {
namespace {

class LocalJoin final : public JoinCall {
 public:
  explicit LocalJoin(std::shared_ptr<FrameSocket> socket)
      : socket_(std::move(socket)), stream_(socket_, FrameSocket::kUnlimited) {}

  bool Read(rpc::JoinResponse& order) override {
    if (!stream_.AwaitInput(absl::OkStatus).value_or(false)) return false;
    order = stream_.Take();
    return true;
  }
  bool Write(rpc::JoinRequest event) override {
    return stream_.Write(std::move(event), Priority::kNormal) &&
           stream_.AwaitWrites(absl::OkStatus).ok();
  }
  absl::Status Finish() override { return socket_->end(); }

 private:
  const std::shared_ptr<FrameSocket> socket_;
  SocketStream<rpc::JoinResponse, rpc::JoinRequest> stream_;
};

class RemoteJoin final : public JoinCall {
 public:
  explicit RemoteJoin(const std::shared_ptr<grpc::Channel>& channel)
      : stub_(channel), stream_(stub_.Join(&context_)) {}

  bool Read(rpc::JoinResponse& order) override { return stream_->Read(&order); }
  bool Write(rpc::JoinRequest event) override {
    const absl::MutexLock lock(writing_);
    return stream_->Write(event);
  }
  absl::Status Finish() override { return FromGrpc(stream_->Finish()); }

 private:
  rpc::GroupService::Stub stub_;
  grpc::ClientContext context_;
  absl::Mutex writing_;
  const std::unique_ptr<grpc::ClientReaderWriter<rpc::JoinRequest, rpc::JoinResponse>> stream_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<JoinCall>> JoinCall::Local(const std::string& name,
                                                          const std::string& secret) {
  ASSIGN_OR_RETURN(std::shared_ptr<FrameSocket> socket,
                   OpenLocalCall(name, {"/ringfold.internal.v1.GroupService/Join", secret}));
  return std::make_unique<LocalJoin>(std::move(socket));
}

std::unique_ptr<JoinCall> JoinCall::Remote(const std::string& address, const std::string& secret) {
  return std::make_unique<RemoteJoin>(GroupSecret(secret).OpenChannel(address));
}

}  // namespace ringfold

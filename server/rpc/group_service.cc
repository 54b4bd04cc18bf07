#include "server/rpc/group_service.h"

#include <optional>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_replace.h"
#include "engine/base/status.h"
#include "ringfold/internal/v1/worker.grpc.pb.h"
#include "server/common/secrets.h"
#include "server/rpc/bidi_stream.h"

namespace ringfold {
namespace {

using JoinStream = MessageStream<rpc::JoinRequest, rpc::JoinResponse>;

// gRPC gives a peer as in ipv4:10.0.0.2:5000 or ipv6:%5B::1%5D:5000.
std::string HostOf(const std::string& peer) {
  const std::string text = absl::StrReplaceAll(peer.substr(peer.find(':') + 1),
                                               {{"%5B", "["}, {"%5D", "]"}, {"%25", "%"}});
  return HostPort::Parse(text).value_or(HostPort{}).host;
}

class StreamMember final : public Member {
 public:
  // One that the coordinator started has no `host`.
  StreamMember(rpc::Hello hello, std::optional<std::string> host,
               std::shared_ptr<JoinStream> stream)
      : hello_(std::move(hello)), host_(std::move(host)), stream_(std::move(stream)) {}

  const rpc::Hello& hello() const override { return hello_; }
  bool is_local() const override { return !host_; }
  std::string host() const override { return host_.value_or(""); }

  // It must not block: a frozen worker would hold up the sequencer, and with it the threads that
  // hear the others' heartbeats.
  void Send(rpc::JoinResponse order) override {
    if (order.has_assign()) order.mutable_assign()->set_host(host());
    const Priority priority = order.has_job() ? Priority::kNormal : Priority::kUrgent;
    stream_->Write(std::move(order), priority);
  }

  void Dismiss() override { stream_->Cancel(); }

 private:
  const rpc::Hello hello_;
  const std::optional<std::string> host_;
  const std::shared_ptr<JoinStream> stream_;
};

absl::Status Serve(Group& group, std::optional<std::string> host,
                   const std::shared_ptr<JoinStream>& stream) {
  const auto has_more = [&] { return stream->AwaitInput(absl::OkStatus).value_or(false); };
  const rpc::JoinRequest first = has_more() ? stream->Take() : rpc::JoinRequest();
  if (!first.has_hello()) return Invalid("a worker must begin with a hello");
  const auto member = std::make_shared<StreamMember>(first.hello(), std::move(host), stream);
  RETURN_IF_ERROR(group.Enrol(member));
  while (has_more()) group.Hear(*member, stream->Take());
  group.Leave(*member);
  member->Dismiss();
  return absl::UnavailableError("the epoch is over");
}

class GroupService final : public rpc::GroupService::CallbackService {
 public:
  explicit GroupService(Group& group) : group_(group) {}

  grpc::ServerBidiReactor<rpc::JoinRequest, rpc::JoinResponse>* Join(
      grpc::CallbackServerContext* context) override {
    const auto stream = BidiStream<rpc::JoinRequest, rpc::JoinResponse>::Begin(*context);
    try {
      std::thread([this, host = HostOf(context->peer()), stream] {
        stream->End(Serve(group_, host, stream));
      }).detach();
    } catch (const std::system_error& error) {
      stream->End(absl::UnavailableError(absl::StrCat("cannot start a thread: ", error.what())));
    }
    return stream.get();
  }

 private:
  Group& group_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeGroupService(Group& group) {
  return std::make_shared<GroupService>(group);
}

absl::StatusOr<std::unique_ptr<LocalListener>> ListenForOwnWorkers(Group& group,
                                                                   const std::string& secret) {
  return LocalListener::Open(
      [&group, digest = Digest(secret)](const Opening& opening,
                                        const std::shared_ptr<FrameSocket>& socket) {
        if (Digest(opening.authorization) != digest)
          return socket->End(absl::UnauthenticatedError("the join secret is missing or wrong"));
        socket->End(Serve(group, std::nullopt,
                          std::make_shared<SocketStream<rpc::JoinRequest, rpc::JoinResponse>>(
                              socket, FrameSocket::kUnlimited)));
      });
}

}  // namespace ringfold

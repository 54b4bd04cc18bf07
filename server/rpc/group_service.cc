#include "server/rpc/group_service.h"

#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/str_replace.h"
#include "engine/base/status.h"
#include "ringfold/internal/v1/worker.grpc.pb.h"
#include "server/rpc/bidi_stream.h"

namespace ringfold {
namespace {

using JoinStream = BidiStream<rpc::JoinRequest, rpc::JoinResponse>;

// gRPC gives a peer as in ipv4:10.0.0.2:5000 or ipv6:%5B::1%5D:5000.
std::string HostOf(const std::string& peer) {
  const std::string text = absl::StrReplaceAll(peer.substr(peer.find(':') + 1),
                                               {{"%5B", "["}, {"%5D", "]"}, {"%25", "%"}});
  return HostPort::Parse(text).value_or(HostPort{}).host;
}

class RemoteMember final : public Member {
 public:
  RemoteMember(rpc::Hello hello, bool is_local, grpc::CallbackServerContext& context,
               std::shared_ptr<JoinStream> call)
      : hello_(std::move(hello)),
        is_local_(is_local),
        host_(HostOf(context.peer())),
        call_(std::move(call)),
        context_(&context) {}

  const rpc::Hello& hello() const override { return hello_; }
  bool is_local() const override { return is_local_; }
  std::string host() const override { return is_local_ ? "" : host_; }

  void Send(rpc::JoinResponse order) override {
    if (order.has_assign()) order.mutable_assign()->set_host(host_);
    // It must not block: a frozen worker would hold up the sequencer, and with it the threads that
    // hear the others' heartbeats.
    constexpr auto kIsJobs = +[](const rpc::JoinResponse& other) { return other.has_job(); };
    const auto overtakes = order.has_job() ? nullptr : kIsJobs;
    call_->Write(std::move(order), overtakes);
  }

  void Dismiss() override {
    const absl::MutexLock lock(mutex_);
    if (context_ != nullptr) std::exchange(context_, nullptr)->TryCancel();
  }

 private:
  const rpc::Hello hello_;
  const bool is_local_;
  const std::string host_;
  const std::shared_ptr<JoinStream> call_;

  absl::Mutex mutex_;
  grpc::CallbackServerContext* context_ ABSL_GUARDED_BY(mutex_);  // Null once dismissed.
};

class GroupService final : public rpc::GroupService::CallbackService {
 public:
  GroupService(Group& group, GroupSecret secret) : group_(group), secret_(std::move(secret)) {}

  grpc::ServerBidiReactor<rpc::JoinRequest, rpc::JoinResponse>* Join(
      grpc::CallbackServerContext* context) override {
    const std::shared_ptr<JoinStream> call = JoinStream::Begin();
    absl::Status refusal = secret_.Check(*context);
    try {
      if (refusal.ok())
        std::thread([this, context, call] { call->End(Serve(*context, call)); }).detach();
    } catch (const std::system_error& error) {
      refusal = absl::UnavailableError(absl::StrCat("cannot start a thread: ", error.what()));
    }
    if (!refusal.ok()) call->End(refusal);
    return call.get();
  }

 private:
  absl::Status Serve(grpc::CallbackServerContext& context,
                     const std::shared_ptr<JoinStream>& call) {
    const auto has_more = [&] { return *call->AwaitInput([] { return absl::OkStatus(); }); };
    const rpc::JoinRequest first = has_more() ? call->Take() : rpc::JoinRequest();
    if (!first.has_hello()) return Invalid("a worker must begin with a hello");
    const auto member =
        std::make_shared<RemoteMember>(first.hello(), secret_.is_local(), context, call);
    RETURN_IF_ERROR(group_.Enrol(member));
    while (has_more()) group_.Hear(*member, call->Take());
    group_.Leave(*member);
    member->Dismiss();  // Calls may still hold it, and it must let go of the context.
    return absl::UnavailableError("the epoch is over");
  }

  Group& group_;
  const GroupSecret secret_;
};

}  // namespace

std::shared_ptr<grpc::Service> MakeGroupService(Group& group, GroupSecret secret) {
  return std::make_shared<GroupService>(group, std::move(secret));
}

}  // namespace ringfold

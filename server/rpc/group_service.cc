#include "server/rpc/group_service.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_replace.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "ringfold/internal/v1/worker.grpc.pb.h"
#include "server/rpc/join_call.h"

namespace ringfold {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

// gRPC gives a peer as in ipv4:10.0.0.2:5000 or ipv6:%5B::1%5D:5000.
std::string HostOf(const std::string& peer) {
  const std::string text = absl::StrReplaceAll(peer.substr(peer.find(':') + 1),
                                               {{"%5B", "["}, {"%5D", "]"}, {"%25", "%"}});
  return HostPort::Parse(text).value_or(HostPort{}).host;
}

class RemoteMember final : public Member, public std::enable_shared_from_this<RemoteMember> {
 public:
  RemoteMember(rpc::Hello hello, GroupSecret secret, grpc::CallbackServerContext& context,
               std::shared_ptr<JoinCall> call)
      : hello_(std::move(hello)),
        secret_(std::move(secret)),
        host_(HostOf(context.peer())),
        call_(std::move(call)),
        context_(&context) {}

  const rpc::Hello& hello() const override { return hello_; }

  bool is_local() const override { return secret_.is_local(); }

  // Before the group hears that the worker has opened, and so before any job.
  void Dial(const std::string& address) {
    if (!stub_) stub_ = rpc::WorkerService::NewStub(secret_.OpenChannel(address));
  }

  void Send(rpc::JoinResponse order) override {
    if (order.has_assign()) order.mutable_assign()->set_host(host_);
    call_->Write(std::move(order));
  }

  std::unique_ptr<JobStream> OpenJob() override {
    return std::make_unique<Stream>(shared_from_this());
  }

  double BlockedSince() override {
    const absl::MutexLock lock(mutex_);
    double since = kNever;
    for (const Stream* job : jobs_) since = std::min(since, job->blocked_since());
    return since;
  }

  void Dismiss() override {
    const absl::MutexLock lock(mutex_);
    if (context_ != nullptr) std::exchange(context_, nullptr)->TryCancel();
    for (Stream* job : jobs_) job->Cancel();
  }

 private:
  class Stream final : public JobStream {
   public:
    explicit Stream(std::shared_ptr<RemoteMember> member) : member_(std::move(member)) {
      member_->secret_.Sign(context_);
      context_.set_initial_metadata_corked(true);  // It goes with the first message.
      {
        const absl::MutexLock lock(member_->mutex_);
        if (member_->context_ == nullptr) context_.TryCancel();
        member_->jobs_.insert(this);
      }
      stream_ = member_->stub_->RunJob(&context_);
    }

    ~Stream() override {
      context_.TryCancel();
      if (!finished_) stream_->Finish();
      const absl::MutexLock lock(member_->mutex_);
      member_->jobs_.erase(this);
    }

    absl::Status Write(const rpc::RunJobRequest& message) override {
      return Watched([&] { return stream_->Write(message); });
    }
    absl::Status Read(rpc::RunJobResponse& message) override {
      return Watched([&] { return stream_->Read(&message); });
    }

    // These two are for other threads.
    double blocked_since() const { return blocked_since_; }
    void Cancel() { context_.TryCancel(); }

   private:
    absl::Status Watched(absl::FunctionRef<bool()> operation) {
      blocked_since_ = Now();
      const absl::Cleanup unblock = [this] { blocked_since_ = kNever; };
      return operation() ? absl::OkStatus() : Failure();
    }

    absl::Status Failure() {
      finished_ = true;
      // gRPC gives the status only once every message has been read.
      for (rpc::RunJobResponse unread; stream_->Read(&unread);) {
      }
      absl::Status status = FromGrpc(stream_->Finish());
      return status.ok() ? absl::InternalError("its stream ended early") : status;
    }

    const std::shared_ptr<RemoteMember> member_;
    grpc::ClientContext context_;
    std::unique_ptr<grpc::ClientReaderWriter<rpc::RunJobRequest, rpc::RunJobResponse>> stream_;
    bool finished_ = false;
    std::atomic<double> blocked_since_ = kNever;
  };

  const rpc::Hello hello_;
  const GroupSecret secret_;
  const std::string host_;
  std::unique_ptr<rpc::WorkerService::Stub> stub_;
  const std::shared_ptr<JoinCall> call_;

  absl::Mutex mutex_;
  grpc::CallbackServerContext* context_ ABSL_GUARDED_BY(mutex_);  // Null once dismissed.
  absl::flat_hash_set<Stream*> jobs_ ABSL_GUARDED_BY(mutex_);
};

class GroupService final : public rpc::GroupService::CallbackService {
 public:
  GroupService(Group& group, GroupSecret secret) : group_(group), secret_(std::move(secret)) {}

  grpc::ServerBidiReactor<rpc::JoinRequest, rpc::JoinResponse>* Join(
      grpc::CallbackServerContext* context) override {
    const std::shared_ptr<JoinCall> call = JoinCall::Begin();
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
  absl::Status Serve(grpc::CallbackServerContext& context, const std::shared_ptr<JoinCall>& call) {
    rpc::JoinRequest event;
    if (!call->Read(event) || !event.has_hello())
      return Invalid("a worker must begin with a hello");
    const auto member = std::make_shared<RemoteMember>(event.hello(), secret_, context, call);
    RETURN_IF_ERROR(group_.Enrol(member));
    while (call->Read(event)) {
      if (event.has_opened()) member->Dial(event.opened().data_address());
      group_.Hear(*member, event);
    }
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

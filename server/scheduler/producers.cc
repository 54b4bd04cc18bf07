#include "server/scheduler/producers.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/strings/str_join.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/transfer/enclosures.h"

namespace ringfold {
namespace {

constexpr int kMostProducers = 1024;

// To the others, one producer's cancellation is a failure that they did not ask for.
absl::Status Of(size_t producer, const absl::Status& status) {
  if (status.ok() || absl::IsUnavailable(status)) return status;
  return {absl::IsCancelled(status) ? absl::StatusCode::kAborted : status.code(),
          absl::StrCat("producer ", producer, ": ", status.message())};
}

class JointCall : public Call {
 public:
  explicit JointCall(std::vector<Call*> calls) : calls_(std::move(calls)) {}

  absl::Status Check() const override {
    return OnAll([](Call& call) { return call.Check(); });
  }
  absl::Status Expect(const v1::ResultHeader& header) override {
    return OnAll([&](Call& call) { return call.Expect(header); });
  }
  absl::Status Flush(KeepWaiting keep_waiting) override {
    return OnAll([&](Call& call) { return call.Flush(keep_waiting); });
  }
  absl::Status Write(v1::Chunk chunk, KeepWaiting keep_waiting) override {
    return calls_[0]->Write(std::move(chunk), keep_waiting);
  }

  absl::Status Place(const v1::Placement& placement, KeepWaiting keep_waiting) override {
    is_placed_ = true;
    return OnAll([&](Call& call) { return call.Place(placement, keep_waiting); });
  }

  void Report(double fraction) override {
    for (Call* call : calls_) call->Report(fraction);
  }
  void NoteMoved(int64_t bytes) override {
    for (Call* call : calls_) call->NoteMoved(bytes);
  }

  // Producer 0's chunks, and then everyone's `done`.
  absl::StatusOr<std::optional<v1::Chunk>> Read(KeepWaiting keep_waiting) override {
    for (size_t producer = 0; producer < (is_placed_ ? calls_.size() : 1); ++producer) {
      absl::Status elsewhere;  // Which this producer is not to blame for.
      auto chunk = calls_[producer]->Read([&] { return elsewhere = keep_waiting(); });
      RETURN_IF_ERROR(elsewhere);
      RETURN_IF_ERROR(Of(producer, chunk.status()));
      if (!chunk->has_value()) continue;
      if (producer == 0) return chunk;
      return Invalid("producer ", producer, " sent a chunk, which only producer 0 may");
    }
    return std::nullopt;
  }

  void Enter(v1::CallPhase phase, int64_t bytes) override {
    for (Call* call : calls_) call->Enter(phase, bytes);
  }

 protected:
  absl::Status OnAll(absl::FunctionRef<absl::Status(Call&)> act) const {
    for (size_t producer = 0; producer < calls_.size(); ++producer)
      RETURN_IF_ERROR(Of(producer, act(*calls_[producer])));
    return absl::OkStatus();
  }

 private:
  const std::vector<Call*> calls_;
  bool is_placed_ = false;
};

// For producers whose tokens came with their headers. To the job it is a routed call.
class EnclosedCall final : public JointCall {
 public:
  EnclosedCall(std::vector<Call*> calls, Enclosures enclosures)
      : JointCall(std::move(calls)), enclosures_(std::move(enclosures)) {}

  absl::StatusOr<std::optional<v1::Chunk>> Read(KeepWaiting keep_waiting) override {
    if (read_bytes_ >= enclosures_.chunked_bytes()) return enclosures_.TakeInput();
    ASSIGN_OR_RETURN(std::optional<v1::Chunk> chunk, JointCall::Read(keep_waiting));
    if (!chunk) return Invalid("the chunks of producer 0 ended early");
    read_bytes_ += std::ssize(chunk->data());
    return chunk;
  }

  absl::Status Expect(const v1::ResultHeader& header) override {
    RETURN_IF_ERROR(enclosures_.Expect(header));
    size_t producer = 0;
    return OnAll([&](Call& call) { return call.Expect(enclosures_.HeaderFor(producer++)); });
  }

  absl::Status Write(v1::Chunk chunk, KeepWaiting keep_waiting) override {
    size_t producer = 0;
    return OnAll([&](Call& call) {
      v1::Chunk part = enclosures_.PartFor(producer++, chunk);
      return part.data().empty() ? absl::OkStatus() : call.Write(std::move(part), keep_waiting);
    });
  }

 private:
  Enclosures enclosures_;
  int64_t read_bytes_ = 0;
};

// For a request that is direct.
template <typename Visit>
auto WithHeader(rpc::JobSpec& spec, const Visit& visit) {
  if (spec.has_step()) return visit(*spec.mutable_step()->mutable_header());
  return visit(spec.has_backward() ? *spec.mutable_backward() : *spec.mutable_attend());
}

v1::Direct& DirectOf(rpc::JobSpec& spec) {
  return *WithHeader(spec,
                     [](auto& header) { return header.mutable_transfer()->mutable_direct(); });
}

// If the enclosures can be used, `spec` becomes that of a routed request.
std::unique_ptr<Call> Unite(const std::vector<Call*>& calls, std::span<const v1::Enclosure> all,
                            rpc::JobSpec& spec) {
  return WithHeader(spec, [&](auto& header) -> std::unique_ptr<Call> {
    const v1::Transfer& transfer = header.transfer();
    std::optional<Enclosures> opened =
        Enclosures::Open(header.tensors(), header.options().format(), all);
    if (!opened || transfer.has_shared_results() || transfer.has_slots() || transfer.has_device())
      return std::make_unique<JointCall>(calls);
    header.mutable_transfer()->clear_direct();
    for (v1::TensorInfo& tensor : *header.mutable_tensors()) tensor.clear_direct();
    return std::make_unique<EnclosedCall>(calls, *std::move(opened));
  });
}

// A header without what may differ between producers.
rpc::JobSpec InCommon(rpc::JobSpec spec) {
  DirectOf(spec).clear_producer();
  if (spec.has_step()) spec.mutable_step()->mutable_header()->clear_retry_key();
  return spec;
}

}  // namespace

struct Producers::Gathering {
  rpc::JobSpec spec;
  std::vector<Call*> calls;  // Null for those yet to come.
  std::vector<v1::Enclosure> enclosures;
  double deadline = 0;
  std::vector<std::string> retry_keys;
  std::optional<absl::Status> outcome;
  v1::Summary summary;

  bool is_complete() const { return std::ranges::count(calls, nullptr) == 0; }

  absl::Status Add(const rpc::JobSpec& its_spec, int producer, Call& call,
                   v1::Enclosure enclosure) {
    if (!google::protobuf::util::MessageDifferencer::Equals(spec, its_spec))
      return Invalid("the header of producer ", producer, " differs from that of the others");
    if (calls[producer] != nullptr) return Invalid("producer ", producer, " came twice");
    calls[producer] = &call;
    enclosures[producer] = std::move(enclosure);
    return absl::OkStatus();
  }

  absl::Status Absentees() const {
    std::vector<int> absent;
    for (int i = 0; i < std::ssize(calls); ++i) {
      if (calls[i] == nullptr) absent.push_back(i);
    }
    return absl::DeadlineExceededError(absl::StrCat(
        "of ", calls.size(), " producers, these did not come: ", absl::StrJoin(absent, ", ")));
  }
};

absl::Status Producers::Join(const std::string& caller, rpc::JobSpec& spec, Call& call,
                             JobRecord& record, Run run) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  const v1::Direct& direct = TransferOf(spec).direct();
  const int count = direct.producers() == 0 ? 1 : direct.producers(), producer = direct.producer();
  if (count < 1 || count > kMostProducers || producer < 0 || producer >= count ||
      (count > 1 && direct.share().empty())) {
    return Invalid("the call is producer ", producer, " of ", count, " with the share ",
                   Quote(direct.share()), "; expected one of 1 to ", kMostProducers,
                   ", counted from 0, and with several a name");
  }
  const std::string& retry_key = spec.step().header().retry_key();
  v1::Enclosure enclosure;
  if (direct.has_enclosure()) {
    RETURN_IF_ERROR(CheckKnown(direct));
    enclosure.Swap(DirectOf(spec).mutable_enclosure());
    DirectOf(spec).clear_enclosure();
  }
  if (count == 1) return run(call, {&retry_key, 1});

  const Key key{caller, direct.share()};
  const rpc::JobSpec common = InCommon(spec);
  const absl::MutexLock lock(mutex_);
  std::shared_ptr<Gathering>& slot = waiting_[key];
  if (!slot)
    slot =
        std::make_shared<Gathering>(common, std::vector<Call*>(count),
                                    std::vector<v1::Enclosure>(count), Now() + patience_seconds_);
  const std::shared_ptr<Gathering> all = slot;
  const auto is_settled = [&] { return all->outcome || all->is_complete(); };
  const auto close = [&](absl::Status failure) {
    waiting_.erase(key);
    if (!failure.ok()) all->outcome = std::move(failure);
  };

  all->retry_keys.push_back(retry_key);
  if (absl::Status added = all->Add(common, producer, call, std::move(enclosure));
      !added.ok() || all->is_complete())
    close(std::move(added));
  const absl::Status waited = Await(mutex_, is_settled, [&] {
    return Now() < all->deadline ? Of(producer, call.Check()) : absl::DeadlineExceededError("");
  });
  if (!is_settled()) close(Now() < all->deadline ? waited : all->Absentees());

  if (producer == 0 && !all->outcome) {
    mutex_.unlock();
    const absl::Status status =
        run(*Unite(all->calls, std::exchange(all->enclosures, {}), spec), all->retry_keys);
    mutex_.lock();
    all->outcome = status;
    all->summary = record.summary;
  }
  // Producer 0 is using this call, and will notice if it is cancelled.
  const auto is_over = [&] { return all->outcome.has_value(); };
  mutex_.Await(absl::Condition(&is_over));
  if (all->outcome->ok()) record.summary = all->summary;
  return *all->outcome;
}

}  // namespace ringfold

#ifndef RINGFOLD_CLIENT_DIALOGUE_H_
#define RINGFOLD_CLIENT_DIALOGUE_H_

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "client/connection.h"
#include "client/shards.h"
#include "engine/problem/request.h"
#include "grpcpp/support/sync_stream.h"
#include "proto/chunk_order.h"
#include "proto/convert.h"
#include "proto/cords.h"
#include "proto/rpc.h"

namespace ringfold {

// An open call. Destroying it cancels it.
template <typename Request, typename Response>
struct OpenStream {
  std::unique_ptr<grpc::ClientContext> context;
  std::unique_ptr<grpc::ClientReaderWriter<Request, Response>> stream;
  absl::Time idle_since;

  ~OpenStream() {
    if (!stream) return;
    context->TryCancel();
    Finish().IgnoreError();
  }

  absl::Status Finish() {
    // gRPC gives the status only once every message has been read.
    for (Response unread; stream->Read(&unread);) {
    }
    return FromGrpc(std::exchange(stream, nullptr)->Finish());
  }
};

// One request and its reply, on a stream of any of the API's kinds.
template <typename Request, typename Response>
class Dialogue {
 public:
  // `request` holds the header, with its options. All the others must outlive it.
  Dialogue(const Connection& connection, Request request, const std::vector<TensorSource>& inputs,
           TensorSink& results, const CallOptions& call)
      : connection_(connection),
        request_(std::move(request)),
        inputs_(inputs),
        results_(results),
        call_(call),
        direct_(call.direct.value_or(DirectOptions())),
        path_(call.direct ? Path::kDirect : call.path) {}

  // Makes attempts until one is decisive. `start` begins a call. A stream that takes further
  // requests is kept for one that comes within `longest_idle`.
  absl::StatusOr<v1::Summary> Run(
      absl::FunctionRef<
          std::unique_ptr<grpc::ClientReaderWriter<Request, Response>>(grpc::ClientContext*)>
          start,
      absl::Duration longest_idle) {
    // A deadline is for a whole stream, so a request with one has a stream to itself.
    const bool reuses = kCombines && call_.timeout == absl::InfiniteDuration();
    if (call_.direct && call_.path != Path::kAuto && call_.path != Path::kDirect)
      return Invalid("the call has direct options and another path; expected the direct one");
    const auto attempt = [&](std::unique_ptr<grpc::ClientContext> context) {
      RETURN_IF_ERROR(ChooseRoute());
      RETURN_IF_ERROR(WriteHeader());
      while (const std::shared_ptr<Stream> idle =
                 reuses ? connection_.TakeIdle<Stream>() : nullptr) {
        if (absl::Now() - idle->idle_since > longest_idle) continue;
        absl::Status status = AttemptAndKeep(idle, reuses);
        // One that the server had ended meanwhile does not count.
        if (has_written_ || !absl::IsUnavailable(status)) return status;
      }
      context->set_initial_metadata_corked(true);  // It goes with the header.
      auto stream = start(context.get());
      return AttemptAndKeep(std::make_shared<Stream>(std::move(context), std::move(stream)),
                            reuses);
    };
    absl::Status status = connection_.Call(call_, attempt);
    if (should_route_) {
      const bool was_auto = std::exchange(path_, Path::kRouted) == Path::kAuto;
      CallOptions rest = call_;
      rest.timeout = deadline_ - absl::Now();
      status = connection_.Call(rest, attempt);
      if (status.ok() && was_auto) connection_.paths().NoteFailure();
    }
    if (!status.ok()) return status;
    connection_.paths().Reuse(std::move(slots_));
    return *std::move(summary_);
  }

 private:
  using Stream = OpenStream<Request, Response>;

  // Whether a message can hold several parts, and the stream several requests.
  static constexpr bool kCombines = requires(Request request) { request.chunks(); };
  static constexpr bool kHasSideChannels =
      requires(Request request) { request.header().transfer(); };

  static absl::Status BadReply(std::string_view fault) {
    return absl::InternalError(absl::StrCat("the server's reply is wrong: ", fault));
  }

  absl::Status ChooseRoute() {
    should_route_ = false;
    if (!kHasSideChannels && path_ != Path::kAuto && path_ != Path::kRouted)
      return Invalid("a merge cannot be direct or shared");
    int64_t bytes = 0;
    bool may_be_direct = results_.takes_any_order() && call_.shared_results == nullptr;
    for (const TensorSource& input : inputs_) {
      if (!input.shared) bytes += std::clamp<int64_t>(input.bytes, 0, int64_t{1} << 40);
      may_be_direct &= input.is_thread_safe;
    }
    ASSIGN_OR_RETURN(Route route,
                     connection_.paths().Choose(
                         kHasSideChannels ? path_ : Path::kRouted, bytes, may_be_direct, [&] {
                           return connection_.GetStatus(
                               {.timeout = deadline_ - absl::Now(), .retries = 0},
                               /*omit_calls=*/true);
                         }));
    is_direct_ = route.is_direct;
    slots_ = std::move(route.slots);
    return absl::OkStatus();
  }

  absl::Status WriteHeader() {
    auto& header = *request_.mutable_header();
    if (call_.on_progress) header.mutable_options()->mutable_reporting()->set_progress(true);
    if (!call_.label.empty()) header.mutable_options()->mutable_reporting()->set_label(call_.label);
    if (!call_.traceparent.empty())
      header.mutable_options()->mutable_reporting()->set_traceparent(call_.traceparent);
    header.clear_tensors();
    for (const TensorSource& input : inputs_) {
      RETURN_IF_ERROR(CheckSize(input.info));
      if (input.bytes != input.info.bytes())
        return Invalid(Describe(input.info), ", which is ", input.info.bytes(),
                       " bytes, but it has ", input.bytes);
      v1::TensorInfo& tensor = *header.add_tensors();
      WriteTensorInfo(input.info, tensor);
      if (input.shared && !IsDescriptor(input.info.name)) *tensor.mutable_shared() = *input.shared;
      tensor.set_direct(is_direct_ && !input.shared &&
                        Shards::Takes(input.info, header.options().format()));
    }
    if constexpr (kHasSideChannels) {
      header.clear_transfer();
      if (is_direct_) {
        v1::Direct& direct = *header.mutable_transfer()->mutable_direct();
        direct.set_share(direct_.share);
        direct.set_producers(direct_.producers);
        direct.set_producer(direct_.producer);
      }
      if (slots_) *header.mutable_transfer()->mutable_slots() = slots_->ToMessage();
      if (const SharedMemory* memory = call_.shared_results) {
        *header.mutable_transfer()->mutable_shared_results() = memory->PlaceOf(0);
        header.mutable_transfer()->set_shared_capacity(std::ssize(memory->data()));
      }
    } else if (call_.shared_results != nullptr) {
      return Invalid("a merge cannot have its results in shared memory");
    }
    return absl::OkStatus();
  }

  absl::Status AttemptAndKeep(const std::shared_ptr<Stream>& open, bool keeps) {
    RETURN_IF_ERROR(Attempt(*open));
    open->idle_since = absl::Now();
    if (keeps) connection_.KeepIdle(open);
    return absl::OkStatus();
  }

  absl::Status Attempt(Stream& open) {
    stream_ = open.stream.get();
    is_open_ = is_writable_ = true;
    has_written_ = false;
    slots_filled_ = slots_freed_ = slots_read_ = 0;
    order_.reset();
    summary_.reset();
    shards_.reset();
    absl::Status here = Talk();
    if (here.ok() && summary_ && kCombines) return Complete();

    // A worker that fails a shard may only have seen the call end, for a reason that the server
    // tells.
    const bool ask_server = shard_failed_ && !absl::IsUnavailable(here);
    if (!here.ok() && !ask_server) open.context->TryCancel();
    if (here.ok() || ask_server) CloseWrites();
    absl::Status there = open.Finish();
    const bool is_alone = is_direct_ && direct_.producers == 1 && !direct_.queries && !direct_.keys;
    should_route_ = is_alone && ((shard_failed_ && absl::IsUnavailable(here)) ||
                                 (absl::IsFailedPrecondition(there) && !shards_));
    should_route_ |= slots_ && path_ == Path::kAuto && absl::IsFailedPrecondition(there);
    if (should_route_) return absl::FailedPreconditionError("the workers cannot be reached");
    if (!here.ok() && (!ask_server || there.ok())) return here;
    RETURN_IF_ERROR(there);
    return !summary_ && kCombines ? absl::UnavailableError("the stream had ended") : Complete();
  }

  absl::Status Complete() const {
    const bool has_chunks = !is_direct_ || direct_.producer == 0;
    return order_ && summary_ && (!has_chunks || order_->CheckComplete().ok())
               ? absl::OkStatus()
               : BadReply("it is incomplete");
  }

  // Fails only for faults on this side, or of a worker. If the server ends the call, it just stops.
  absl::Status Talk() {
    shard_failed_ = false;
    outgoing_ = request_;
    RETURN_IF_ERROR(SendInputs(/*descriptors=*/true));
    if (is_direct_) {
      Flush();
      RETURN_IF_ERROR(ReceiveUntil([&] { return shards_.has_value(); }));
      if (!is_open_) return absl::OkStatus();
      RETURN_IF_ERROR(OnShards(shards_->Put(inputs_)));
    }
    RETURN_IF_ERROR(SendInputs(/*descriptors=*/false));
    SendDone();
    if (is_direct_) {
      RETURN_IF_ERROR(ReceiveUntil(
          [&] { return order_ && (direct_.producer != 0 || order_->CheckComplete().ok()); }));
      if (!is_open_) return absl::OkStatus();
      RETURN_IF_ERROR(OnShards(shards_->Get(header_, tensors_, results_)));
      SendDone();
    }
    RETURN_IF_ERROR(ReceiveUntil([&] { return summary_.has_value(); }));
    return summary_ ? DeliverShared() : absl::OkStatus();
  }

  absl::Status OnShards(absl::Status status) {
    shard_failed_ = absl::IsUnavailable(status) || absl::IsCancelled(status) ||
                    absl::IsPermissionDenied(status);
    return status;
  }

  void Flush() {
    if (outgoing_ && is_writable_) is_writable_ = stream_->Write(*outgoing_);
    has_written_ |= outgoing_ && is_writable_;
    outgoing_.reset();
    held_bytes_ = 0;
  }

  void CloseWrites() {
    if (std::exchange(is_writable_, false)) stream_->WritesDone();
  }

  void SendDone() {
    if constexpr (kCombines) {
      (outgoing_ ? *outgoing_ : outgoing_.emplace()).set_done(true);
    } else if constexpr (kHasSideChannels) {
      // Closing the stream says the same, but the other paths have more to say.
      if (is_direct_ || slots_) {
        Flush();
        outgoing_.emplace().mutable_done();
      }
    }
    Flush();
    if (!kCombines && !is_direct_ && !slots_) CloseWrites();
  }

  absl::Status SendInputs(bool descriptors) {
    if (is_direct_ && direct_.producer != 0) return absl::OkStatus();
    int64_t total = 0, sent = 0;
    std::vector<const TensorSource*> due;
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      const v1::TensorInfo& tensor = request_.header().tensors(i);
      if (IsDescriptor(tensor.name()) != descriptors || tensor.direct() || tensor.has_shared())
        continue;
      due.push_back(&inputs_[i]);
      total += inputs_[i].bytes;
    }
    const bool in_slots = slots_ && !descriptors;
    const int64_t step = in_slots ? SlotRing::kSlotBytes : kChunkBytes;
    for (const TensorSource* input : due) {
      for (int64_t offset = 0; offset < input->bytes && is_writable_; offset += step) {
        const int64_t size = std::min(step, input->bytes - offset);
        if (!kCombines || in_slots || held_bytes_ + size > kChunkBytes) Flush();
        RETURN_IF_ERROR(
            ReceiveUntil([&] { return slots_filled_ - slots_freed_ < SlotRing::kCount; }));
        if (!is_open_) return absl::OkStatus();
        if (!outgoing_) outgoing_.emplace();
        v1::Chunk& chunk = NewChunk(*outgoing_);
        absl::Status status;
        chunk.set_tensor(input->info.name);
        chunk.set_offset(offset);
        const auto fill = [&](std::span<std::byte> to) { status = input->read(offset, to); };
        if (in_slots) {
          fill(slots_->Own(slots_filled_++).first(size));
          chunk.set_slot_bytes(size);
        } else {
          chunk.set_data(MakeCord(size, fill));
        }
        RETURN_IF_ERROR(status);
        held_bytes_ += size;
        if (!descriptors) Show(CallPhase::kUpload, sent += size, total);
      }
    }
    return absl::OkStatus();
  }

  static v1::Chunk& NewChunk(Request& request) {
    if constexpr (kCombines) {
      return *request.add_chunks();
    } else {
      return *request.mutable_chunk();
    }
  }

  void Show(CallPhase phase, int64_t done, int64_t total) const {
    if (call_.on_progress)
      call_.on_progress(phase, static_cast<double>(done) / static_cast<double>(total));
  }

  absl::Status ReceiveUntil(absl::FunctionRef<bool()> condition) {
    for (Response response; !condition() && (is_open_ = stream_->Read(&response));) {
      if constexpr (kHasSideChannels) {
        if (response.has_freed()) ++slots_freed_;
        if (response.has_placement() && is_direct_)
          shards_.emplace(connection_, response.placement(), request_.header().options().format(),
                          direct_, deadline_);
      }
      if (response.has_progress() && call_.on_progress)
        call_.on_progress(CallPhase::kCompute, response.progress().fraction());
      if (response.has_header()) RETURN_IF_ERROR(Begin(response.header()));
      if constexpr (kCombines) {
        for (const v1::Chunk& chunk : response.chunks()) RETURN_IF_ERROR(Take(chunk));
      } else if (response.has_chunk()) {
        RETURN_IF_ERROR(Take(response.chunk()));
      }
      if (response.has_summary()) summary_ = std::move(*response.mutable_summary());
    }
    return absl::OkStatus();
  }

  absl::Status Begin(const v1::ResultHeader& header) {
    absl::StatusOr<std::vector<TensorInfo>> tensors = ReadTensorInfos(header.tensors());
    if (!tensors.ok() || tensors->size() < 2)
      return BadReply("its header does not announce its results");
    header_ = header;
    tensors_ = *tensors;
    expected_bytes_ = received_bytes_ = 0;
    for (int i = 0; i < header.tensors_size(); ++i) {
      // No chunk of those is due.
      if (header.tensors(i).direct() || header.tensors(i).has_shared()) (*tensors)[i].shape = {0};
      expected_bytes_ += (*tensors)[i].bytes();
    }
    order_.emplace(*std::move(tensors));
    return results_.Begin(tensors_);
  }

  absl::Status Take(const v1::Chunk& chunk) {
    if (!order_) return BadReply("a chunk came before the header");
    const absl::StatusOr<int> tensor = order_->Accept(chunk);
    if (!tensor.ok()) return BadReply(tensor.status().message());
    int64_t offset = chunk.offset();
    if (chunk.slot_bytes() > 0) {
      if (!slots_ || chunk.slot_bytes() > SlotRing::kSlotBytes)
        return BadReply("a chunk lies outside the slots");
      RETURN_IF_ERROR(results_.Write(*tensor, std::exchange(offset, offset + chunk.slot_bytes()),
                                     slots_->Servers(slots_read_++).first(chunk.slot_bytes())));
      SendDone();
    }
    for (const std::string_view flat : chunk.data().Chunks())
      RETURN_IF_ERROR(results_.Write(*tensor, std::exchange(offset, offset + std::ssize(flat)),
                                     std::as_bytes(std::span(flat))));
    Show(CallPhase::kDownload, received_bytes_ += offset - chunk.offset(), expected_bytes_);
    return absl::OkStatus();
  }

  absl::Status DeliverShared() {
    for (int i = 0; call_.shared_results != nullptr && i < header_.tensors_size(); ++i) {
      if (!header_.tensors(i).has_shared()) continue;
      const std::span<const std::byte> all = call_.shared_results->data();
      const int64_t offset =
          header_.tensors(i).shared().offset() - call_.shared_results->PlaceOf(0).offset();
      if (offset < 0 || offset > std::ssize(all) - tensors_[i].bytes())
        return BadReply("a result lies outside the region");
      RETURN_IF_ERROR(results_.Write(i, 0, all.subspan(offset, tensors_[i].bytes())));
    }
    return absl::OkStatus();
  }

  const Connection& connection_;
  Request request_;
  const std::vector<TensorSource>& inputs_;
  TensorSink& results_;
  const CallOptions& call_;
  const absl::Time deadline_ = absl::Now() + call_.timeout;
  const DirectOptions direct_;
  Path path_;

  // Of the attempt under way.
  bool is_direct_ = false, should_route_ = false;
  std::unique_ptr<SlotRing> slots_;
  int64_t slots_filled_ = 0, slots_freed_ = 0, slots_read_ = 0;
  grpc::ClientReaderWriter<Request, Response>* stream_ = nullptr;
  bool is_open_ = false, is_writable_ = false, has_written_ = false, shard_failed_ = false;
  std::optional<Request> outgoing_;  // The next message, while more may join it.
  int64_t held_bytes_ = 0, expected_bytes_ = 0, received_bytes_ = 0;
  std::optional<Shards> shards_;
  v1::ResultHeader header_;
  std::vector<TensorInfo> tensors_;
  std::optional<ChunkOrder> order_;
  std::optional<v1::Summary> summary_;
};

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_DIALOGUE_H_

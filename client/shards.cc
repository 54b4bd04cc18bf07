#include "client/shards.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <utility>

#include "absl/strings/ascii.h"
#include "engine/base/status.h"
#include "engine/problem/request.h"
#include "proto/chunk_order.h"
#include "proto/cords.h"
#include "proto/rpc.h"
#include "ringfold/v1/shard.grpc.pb.h"

namespace ringfold {
namespace {

// A tensor as [batch, length, heads, row], or with the middle two the other way round.
class Geometry {
 public:
  // The server has checked the tensor's shape.
  Geometry(const TensorInfo& tensor, const v1::Format& format, const DirectOptions& options) {
    const std::string name = absl::AsciiStrToLower(tensor.name);
    std::vector<int64_t> shape = tensor.shape;
    heads_first_ = name == "lse" ? format.lse_layout() != v1::LSE_LAYOUT_BSH
                                 : format.layout() == v1::LAYOUT_BHSD;
    if (name == "lse") shape.push_back(1);
    shape.insert(shape.begin(), 4 - std::min<size_t>(4, shape.size()), 1);
    length_ = shape[heads_first_ ? 2 : 1];
    heads_ = shape[heads_first_ ? 1 : 2];
    row_bytes_ = shape[3] * SizeOf(tensor.dtype);
    const bool of_keys =
        RoleNamed(name) == kK || RoleNamed(name) == kV || name == "dk" || name == "dv";
    const IndexSet whole({0, length_}),
        own = Intersect((of_keys ? options.keys : options.queries).value_or(whole), whole);
    for (int64_t b = 0; b < shape[0]; ++b) {
      for (const Range run : own.runs()) held_.Append(run.Shifted(b * length_));
    }
  }

  int64_t heads() const { return heads_; }
  int64_t row_bytes() const { return row_bytes_; }
  // This producer's tokens, with the batch flattened in.
  const IndexSet& held() const { return held_; }

  // Cuts tokens into those of blocks, each within one batch element.
  std::vector<Range> Cut(const IndexSet& tokens) const {
    const int64_t most = std::max<int64_t>(1, kChunkBytes / (heads_ * row_bytes_));
    std::vector<Range> blocks;
    for (Range run : tokens.runs()) {
      for (; !run.empty(); run.begin = blocks.back().end)
        blocks.push_back({run.begin, std::min({run.end, run.begin + most,
                                               (run.begin / length_ + 1) * length_})});
    }
    return blocks;
  }

  // Gathers a block of tokens within one batch element.
  absl::Status Read(const TensorSource& source, Range tokens, Range heads,
                    std::span<std::byte> block) const {
    if (!heads_first_ && heads.size() == heads_) return source.read(Offset(tokens.begin, 0), block);
    std::vector<std::byte> some(tokens.size() * (heads_first_ ? 1 : heads_) * row_bytes_);
    const int64_t token_bytes = heads.size() * row_bytes_;
    if (!heads_first_) {
      RETURN_IF_ERROR(source.read(Offset(tokens.begin, 0), some));
      CopyRows(block.data(), token_bytes, &some[heads.begin * row_bytes_], heads_ * row_bytes_,
               tokens.size(), token_bytes);
    }
    for (int64_t head = heads.begin; heads_first_ && head < heads.end; ++head) {
      RETURN_IF_ERROR(source.read(Offset(tokens.begin, head), some));
      CopyRows(&block[(head - heads.begin) * row_bytes_], token_bytes, some.data(), row_bytes_,
               tokens.size(), row_bytes_);
    }
    return absl::OkStatus();
  }

  // The other way.
  absl::Status Write(std::span<const std::byte> block, Range tokens, Range heads, int tensor,
                     TensorSink& sink) const {
    if (!heads_first_ && heads.size() == heads_)
      return sink.Write(tensor, Offset(tokens.begin, 0), block);
    const int64_t token_bytes = heads.size() * row_bytes_;
    for (int64_t i = 0; !heads_first_ && i < tokens.size(); ++i)
      RETURN_IF_ERROR(sink.Write(tensor, Offset(tokens.begin + i, heads.begin),
                                 block.subspan(i * token_bytes, token_bytes)));
    std::vector<std::byte> column(heads_first_ ? tokens.size() * row_bytes_ : 0);
    for (int64_t head = heads.begin; heads_first_ && head < heads.end; ++head) {
      CopyRows(column.data(), row_bytes_, &block[(head - heads.begin) * row_bytes_], token_bytes,
               tokens.size(), row_bytes_);
      RETURN_IF_ERROR(sink.Write(tensor, Offset(tokens.begin, head), column));
    }
    return absl::OkStatus();
  }

 private:
  static void CopyRows(std::byte* to, int64_t to_stride, const std::byte* from, int64_t from_stride,
                       int64_t rows, int64_t bytes) {
    for (int64_t i = 0; i < rows; ++i)
      std::memcpy(to + i * to_stride, from + i * from_stride, bytes);
  }

  int64_t Offset(int64_t token, int64_t head) const {
    return row_bytes_ * (heads_first_
                             ? (token / length_ * heads_ + head) * length_ + token % length_
                             : token * heads_ + head);
  }

  bool heads_first_ = false;
  int64_t length_ = 0, heads_ = 0, row_bytes_ = 0;
  IndexSet held_;
};

IndexSet TokensOf(const v1::Shard& shard) {
  std::vector<Range> runs;
  for (int i = 0; i + 1 < shard.tokens_size(); i += 2)
    runs.push_back({shard.tokens(i), std::max(shard.tokens(i), shard.tokens(i + 1))});
  return IndexSet::Of(std::move(runs));
}

Range HeadsOf(const v1::Shard& shard) {
  return {shard.first_head(), shard.first_head() + shard.heads()};
}

absl::Status CheckShard(const v1::Shard& shard, const Geometry& geometry) {
  if (shard.heads() > 0 && Range{0, geometry.heads()}.Contains(HeadsOf(shard)))
    return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("the server's placement of ", Quote(shard.tensor()), " is wrong"));
}

}  // namespace

bool Shards::Takes(const TensorInfo& input, const v1::Format& format) {
  const std::string name = absl::AsciiStrToLower(input.name);
  return !IsDescriptor(name) && RoleNamed(name) != kAttnMask &&
         (name != "lse" || format.lse_layout() != v1::LSE_LAYOUT_PADDED);
}

Shards::Shards(const Connection& connection, v1::Placement placement, v1::Format format,
               const DirectOptions& options, absl::Time deadline)
    : connection_(connection),
      placement_(std::move(placement)),
      format_(std::move(format)),
      options_(options),
      deadline_(deadline) {}

absl::Status Shards::OnEachWorker(
    absl::FunctionRef<absl::Status(const v1::WorkerPlacement&,
                                   const std::shared_ptr<grpc::Channel>&, grpc::ClientContext&)>
        act) const {
  std::vector<std::future<absl::Status>> outcomes;
  for (const v1::WorkerPlacement& worker : placement_.workers()) {
    outcomes.push_back(std::async(std::launch::async, [&] {
      grpc::ClientContext context;
      if (deadline_ != absl::InfiniteFuture()) context.set_deadline(absl::ToChronoTime(deadline_));
      return act(worker, connection_.To(worker.address())->channel(), context);
    }));
  }
  absl::Status status;
  for (auto& outcome : outcomes) status.Update(outcome.get());
  return status;
}

absl::Status Shards::Put(const std::vector<TensorSource>& inputs) const {
  return OnEachWorker(
      [&](const v1::WorkerPlacement& worker, const auto& channel, grpc::ClientContext& context) {
        v1::PutRequest request;
        request.set_ticket(placement_.ticket());
        v1::PutResponse response;
        const auto writer = v1::ShardService::Stub(channel).Put(&context, &response);
        // It fails only for faults on this side. If the worker ends the call, Finish says why.
        const auto send_all = [&]() -> absl::Status {
          if (!writer->Write(request)) return absl::OkStatus();
          for (const v1::Shard& shard : worker.inputs()) {
            const auto source = std::ranges::find(
                inputs, shard.tensor(), [](const TensorSource& s) { return s.info.name; });
            if (source == inputs.end()) continue;
            const Geometry geometry(source->info, format_, options_);
            RETURN_IF_ERROR(CheckShard(shard, geometry));
            for (const Range tokens : geometry.Cut(Intersect(TokensOf(shard), geometry.held()))) {
              absl::Status status;
              v1::Block& block = *request.mutable_block();
              block.set_tensor(shard.tensor());
              block.set_first_token(tokens.begin);
              block.set_data(MakeCord(tokens.size() * shard.heads() * geometry.row_bytes(),
                                      [&](std::span<std::byte> to) {
                                        status = geometry.Read(*source, tokens, HeadsOf(shard), to);
                                      }));
              if (!status.ok() || !writer->Write(request)) return status;
            }
          }
          writer->WritesDone();
          return absl::OkStatus();
        };
        absl::Status status = send_all();
        if (!status.ok()) context.TryCancel();
        status.Update(FromGrpc(writer->Finish()));
        return status;
      });
}

absl::Status Shards::Get(const v1::ResultHeader& header, std::span<const TensorInfo> results,
                         TensorSink& sink) const {
  std::vector<Geometry> geometries;
  std::vector<IndexSet> unheld;  // By any worker.
  for (const TensorInfo& result : results) {
    const Geometry& geometry = geometries.emplace_back(result, format_, options_);
    unheld.push_back(header.tensors(unheld.size()).direct() ? geometry.held() : IndexSet());
  }
  absl::Mutex mutex;  // Guards the sink, and `unheld`.
  RETURN_IF_ERROR(OnEachWorker([&](const v1::WorkerPlacement& worker, const auto& channel,
                                   grpc::ClientContext& context) -> absl::Status {
    struct Due {
      int tensor;
      Range tokens, heads;
    };
    std::vector<Due> due;
    v1::GetRequest request;
    request.set_ticket(placement_.ticket());
    for (const v1::Shard& shard : worker.results()) {
      const int tensor =
          std::ranges::find(results, shard.tensor(), &TensorInfo::name) - results.begin();
      if (tensor == std::ssize(results)) continue;
      RETURN_IF_ERROR(CheckShard(shard, geometries[tensor]));
      const IndexSet tokens = Intersect(TokensOf(shard), geometries[tensor].held());
      v1::Tokens& wanted = *request.add_wanted();
      wanted.set_tensor(shard.tensor());
      for (const Range block : geometries[tensor].Cut(tokens)) {
        wanted.add_tokens(block.begin);
        wanted.add_tokens(block.end);
        due.push_back({tensor, block, HeadsOf(shard)});
      }
      const absl::MutexLock lock(mutex);
      unheld[tensor] = Subtract(unheld[tensor], tokens);
    }

    const auto reader = v1::ShardService::Stub(channel).Get(&context, request);
    absl::Status status;
    auto next = due.begin();
    for (v1::GetResponse response; status.ok() && reader->Read(&response); ++next) {
      absl::Cord data = response.block().data();
      if (next == due.end() || response.block().first_token() != next->tokens.begin ||
          std::ssize(data) !=
              next->tokens.size() * next->heads.size() * geometries[next->tensor].row_bytes()) {
        status = absl::InternalError("a worker sent another block than was asked for");
        break;
      }
      const std::span bytes = std::as_bytes(std::span(data.Flatten()));
      const absl::MutexLock lock(mutex);
      status = geometries[next->tensor].Write(bytes, next->tokens, next->heads, next->tensor, sink);
    }
    if (!status.ok()) context.TryCancel();
    status.Update(FromGrpc(reader->Finish()));
    return status.ok() && next != due.end()
               ? absl::InternalError("a worker's results are incomplete")
               : status;
  }));

  for (int tensor = 0; tensor < std::ssize(results); ++tensor) {
    const Geometry& geometry = geometries[tensor];
    for (const Range tokens : geometry.Cut(unheld[tensor])) {
      const std::vector<std::byte> zeros(tokens.size() * geometry.heads() * geometry.row_bytes());
      RETURN_IF_ERROR(geometry.Write(zeros, tokens, {0, geometry.heads()}, tensor, sink));
    }
  }
  return absl::OkStatus();
}

}  // namespace ringfold

#include "engine/api.h"

#include <utility>

#include "engine/base/status.h"
#include "engine/problem/layout.h"
#include "engine/strategy/plan.h"

namespace ringfold {
namespace {

TensorInfo InfoOf(std::string_view name, const TensorView& tensor) {
  return {std::string(name), tensor.dtype, tensor.shape};
}

// One side of a sharding: the queries' or the keys'.
class Side {
 public:
  // `tensor` is the rank's q or k.
  static absl::StatusOr<Side> Of(std::string_view name, const TensorView& tensor,
                                 const Format& format, std::vector<IndexSet> shards, int rank,
                                 int world) {
    RETURN_IF_ERROR(CheckSize(InfoOf(name, tensor)));
    ASSIGN_OR_RETURN(const Axes axes, ReadAxes(InfoOf(name, tensor), format));
    Side side;
    side.batch_ = axes.batch;
    side.own_length_ = axes.length;
    if (shards.empty() && world == 1) shards.emplace_back(Range{0, axes.length});
    if (std::ssize(shards) != world) {
      return Invalid("the sharding of ", Quote(name), " has ", shards.size(),
                     " shards; expected one for each of the ", world, " ranks");
    }
    IndexSet all;
    for (const IndexSet& shard : shards) {
      all = Union(all, shard);
      side.length_ += shard.size();
    }
    if (all != IndexSet({0, side.length_}))
      return Invalid("the shards of ", Quote(name),
                     " overlap or leave a gap; expected each token once");
    if (shards[rank].size() != axes.length) {
      return Invalid(Describe(InfoOf(name, tensor)), "; expected the ", shards[rank].size(),
                     " tokens that rank ", rank, " holds");
    }
    side.shards_ = std::move(shards);
    return side;
  }

  // The whole tensor of which this is a shard, with its tokens on the axis `from_last`.
  TensorInfo Whole(std::string_view name, const TensorView& tensor, size_t from_last) const {
    TensorInfo info = InfoOf(name, tensor);
    if (info.shape.size() >= from_last)
      info.shape[info.shape.size() - from_last] += length_ - own_length_;
    return info;
  }

  IndexSet PositionsOf(int rank) const {
    IndexSet positions;
    for (int64_t row = 0; row < batch_ && !shards_[rank].empty(); ++row) {
      for (const Range run : shards_[rank].runs()) positions.Append(run.Shifted(row * length_));
    }
    return positions;
  }

 private:
  std::vector<IndexSet> shards_;
  int64_t batch_ = 1, length_ = 0, own_length_ = 0;
};

absl::Status CheckPresence(const Bindings& like) {
  using B = Bindings;
  const bool is_backward = like.dout.is_given();
  for (const auto& [name, member] : kArgumentList) {
    const bool is_gradient = member == &B::dq || member == &B::dk || member == &B::dv;
    const bool is_given = (like.*member).is_given();
    if (!is_backward && (is_gradient || member == &B::dout || member == &B::sink_terms)) {
      if (is_given) return Invalid(Quote(name), " is given; a backward pass also needs 'dout'");
    } else if (!is_given && member != &B::attn_mask && member != &B::sink_terms &&
               (is_backward || member != &B::lse)) {
      return Invalid(Quote(name), " is missing");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Problem> MakeProblem(const Attention& attention, const Bindings& like,
                                    const Side& queries, const Side& keys) {
  AttendOptions options = attention.options;
  const size_t axis = options.format.heads_first ? 2 : 3;
  std::vector<TensorInfo> tensors = {queries.Whole("q", like.q, axis),
                                     keys.Whole("k", like.k, axis), keys.Whole("v", like.v, axis)};
  if (like.attn_mask.is_given()) tensors.push_back(InfoOf("attn_mask", like.attn_mask));
  if (like.dout.is_given()) {
    tensors.push_back(queries.Whole("dout", like.dout, axis));
    tensors.push_back(queries.Whole("out", like.out, axis));
    tensors.push_back(
        queries.Whole("lse", like.lse, options.format.lse_layout == LseLayout::kBsh ? 2 : 1));
  } else if (!options.format.out_dtype) {
    options.format.out_dtype = like.out.dtype;
  }
  for (const auto& [name, tensor] : attention.small_tensors) {
    if (!IsDescriptor(name) || !tensor.strides.empty())
      return Invalid(Quote(name),
                     " is among the small tensors; expected one of those, without strides");
    tensors.push_back(InfoOf(name, tensor));
  }
  for (const TensorInfo& tensor : tensors) RETURN_IF_ERROR(CheckSize(tensor));
  ASSIGN_OR_RETURN(const CheckedRequest checked,
                   (like.dout.is_given() ? CheckBackward : CheckAttend)(tensors, options));
  std::vector<std::string_view> contents;
  for (const TensorInfo& tensor : checked.descriptors) {
    const void* data = attention.small_tensors.at(tensor.name).data;
    if (data == nullptr && tensor.bytes() > 0) return Invalid(Quote(tensor.name), " has no data");
    contents.emplace_back(static_cast<const char*>(data), tensor.bytes());
  }
  return checked.build(contents);
}

}  // namespace

Sharding Sharding::Contiguous(int64_t tokens, int world) {
  Sharding sharding;
  for (int rank = 0; rank < world; ++rank)
    sharding.queries.emplace_back(Range{0, tokens}.Part(rank, world));
  return sharding;
}

Sharding Sharding::Zigzag(int64_t tokens, int world) {
  const Range all{0, tokens};
  const int64_t pieces = int64_t{2} * world;
  Sharding sharding;
  for (int rank = 0; rank < world; ++rank) {
    sharding.queries.push_back(
        IndexSet::Of({all.Part(rank, pieces), all.Part(pieces - 1 - rank, pieces)}));
  }
  return sharding;
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Create(Device device, const Peers& peers,
                                                       Hardware hardware) {
  if (peers.rank < 0 || peers.rank >= peers.world)
    return Invalid("the rank is ", peers.rank, "; expected one of ", peers.world,
                   ", counted from 0");
  if (peers.world > 1) {
    if (!peers.all_gather || !device.transport)
      return Invalid("several ranks need a transport, and all_gather to find one another");
    ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                     peers.all_gather(device.transport->address()));
    if (std::ssize(addresses) != peers.world)
      return Invalid("all_gather gave ", addresses.size(), " parts; expected ", peers.world);
    peers.on_connecting(device.transport.get());
    const absl::Status connected = device.transport->Connect(/*epoch=*/1, peers.rank, addresses);
    peers.on_connecting(nullptr);
    RETURN_IF_ERROR(connected);
  }
  return std::unique_ptr<Engine>(
      new Engine(std::move(device), peers.rank, peers.world, std::move(hardware)));
}

Engine::Engine(Device device, int rank, int world, Hardware hardware)
    : device_(std::move(device)), rank_(rank), world_(world), hardware_(std::move(hardware)) {}

absl::StatusOr<std::unique_ptr<Plan>> Engine::MakePlan(const Attention& attention,
                                                       const Sharding& sharding,
                                                       const Bindings& like, Choice* choice) {
  RETURN_IF_ERROR(CheckPresence(like));
  if (attention.strategy.kind > Strategy::kHeads) return Invalid("that strategy is for contexts");
  const Format& format = attention.options.format;
  ASSIGN_OR_RETURN(const Side queries,
                   Side::Of("q", like.q, format, sharding.queries, rank_, world_));
  ASSIGN_OR_RETURN(
      const Side keys,
      Side::Of("k", like.k, format, sharding.keys.empty() ? sharding.queries : sharding.keys, rank_,
               world_));
  ASSIGN_OR_RETURN(Problem problem, MakeProblem(attention, like, queries, keys));
  if (problem.is_backward() && like.sink_terms.is_given() == problem.sinks.empty())
    return Invalid("a backward pass needs both 'sinks' and 'sink_terms', or neither");

  std::vector<Shard> shards(world_);
  for (int rank = 0; rank < world_; ++rank)
    shards[rank] = {queries.PositionsOf(rank), keys.PositionsOf(rank)};
  ASSIGN_OR_RETURN(GroupPlan chosen,
                   ChoosePlan(problem, attention.strategy, world_, hardware_, shards));
  if (choice != nullptr)
    *choice = {chosen.strategy, chosen.estimate, KernelShares(chosen.estimate, hardware_)};
  return Plan::Create(std::make_shared<const Problem>(std::move(problem)),
                      std::move(chosen.schedules[rank_]), *device_.backend, device_.transport.get(),
                      {like, shards[rank_].queries, shards[rank_].keys});
}

absl::StatusOr<std::unique_ptr<Plan>> Engine::MakeMergePlan(std::span<const TensorInfo> tensors,
                                                            const MergeOptions& options,
                                                            std::string_view boundaries,
                                                            Choice* choice) {
  ASSIGN_OR_RETURN(const CheckedRequest checked, CheckMerge(tensors, options));
  if (std::ssize(boundaries) != (checked.descriptors.empty() ? 0 : checked.descriptors[0].bytes()))
    return Invalid("the boundaries have ", boundaries.size(), " bytes; expected cu_seqlens_q's");
  ASSIGN_OR_RETURN(Problem problem, checked.build({&boundaries, 1}));
  ASSIGN_OR_RETURN(GroupPlan chosen, ChoosePlan(problem, {}, /*world=*/1, hardware_));
  if (choice != nullptr) *choice = {.estimate = chosen.estimate};
  return Plan::Create(std::make_shared<const Problem>(std::move(problem)),
                      std::move(chosen.schedules[0]), *device_.backend, /*transport=*/nullptr);
}

absl::StatusOr<CachePlan> Engine::MakeCachePlan(const CacheOptions& options,
                                                const CacheBindings& tensors) {
  ASSIGN_OR_RETURN(const CheckedStep checked, CheckCacheStep(options, tensors, rank_, world_));
  return CachePlan(checked, *device_.backend, device_.transport.get());
}

void Engine::Abort() {
  if (device_.transport) device_.transport->Abort();
}

}  // namespace ringfold

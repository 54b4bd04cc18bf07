#include "server/scheduler/calibration.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "engine/base/status.h"
#include "proto/chunk_order.h"
#include "proto/convert.h"
#include "proto/cords.h"
#include "server/scheduler/job.h"

namespace ringfold {
namespace {

constexpr int64_t kHeadDim = 128;
constexpr int kRepeats = 3;

// Sends tensors of zeros, and drops the results.
class MadeUpCall final : public Call {
 public:
  explicit MadeUpCall(std::span<const TensorInfo> tensors) : tensors_(tensors) {}

  absl::Status Check() const override { return absl::OkStatus(); }
  absl::Status Expect(const v1::ResultHeader&) override { return absl::OkStatus(); }
  void Report(double) override {}
  absl::Status Write(v1::Chunk, KeepWaiting) override { return absl::OkStatus(); }

  absl::StatusOr<std::optional<v1::Chunk>> Read(KeepWaiting) override {
    if (tensors_.empty()) return std::nullopt;
    v1::Chunk chunk;
    chunk.set_tensor(tensors_.front().name);
    chunk.set_offset(offset_);
    chunk.set_data(zeros_.Subcord(0, tensors_.front().bytes() - offset_));
    offset_ += std::ssize(chunk.data());
    if (offset_ == tensors_.front().bytes()) {
      tensors_ = tensors_.subspan(1);
      offset_ = 0;
    }
    return chunk;
  }

 private:
  std::span<const TensorInfo> tensors_;
  int64_t offset_ = 0;
  const absl::Cord zeros_ = MakeCord(
      kChunkBytes, [](std::span<std::byte> bytes) { std::ranges::fill(bytes, std::byte{0}); });
};

struct Probe {
  v1::Strategy strategy = v1::STRATEGY_HEADS;
  DType dtype = DType::kBFloat16;
  int64_t batch = 1, queries = 1, keys = 1, heads = 1;
  std::optional<int> ranks;  // If not all.
  int every = 1;             // Only every so many ranks' steps are timed.
};

// The best of a few runs, since noise only ever adds time.
struct Timing {
  static constexpr double kNever = std::numeric_limits<double>::infinity();
  double upload = kNever, attend = kNever, copy = kNever, exchange = kNever;
};

// The time of a rank's longest step of this name, on average over every `every`th rank that has
// one.
double StepSeconds(const v1::Summary& summary, std::string_view name, int every) {
  std::map<int, double> longest;
  for (const v1::Span& span : summary.timeline()) {
    if (span.name() == name && span.rank() % every == 0)
      longest[span.rank()] = std::max(longest[span.rank()], span.end() - span.begin());
  }
  double mean = 0;
  for (const auto& [rank, seconds] : longest) mean += seconds / static_cast<double>(longest.size());
  return std::max(mean, 1e-7);
}

absl::StatusOr<Timing> Time(Epoch& epoch, Sequencer& sequencer, Hardware hardware,
                            const Probe& probe) {
  const std::vector<TensorInfo> tensors = {
      {"q", probe.dtype, {probe.batch, probe.queries, probe.heads, kHeadDim}},
      {"k", probe.dtype, {probe.batch, probe.keys, probe.heads, kHeadDim}},
      {"v", probe.dtype, {probe.batch, probe.keys, probe.heads, kHeadDim}}};
  rpc::JobSpec spec;
  for (const TensorInfo& tensor : tensors)
    WriteTensorInfo(tensor, *spec.mutable_attend()->add_tensors());
  spec.mutable_attend()->mutable_options()->set_strategy(probe.strategy);
  spec.mutable_attend()->mutable_options()->mutable_reporting()->set_timeline(true);
  // The probes are small, and the memory limit is for clients. Each step must stay in one slice.
  hardware.memory_bytes = std::numeric_limits<int64_t>::max();
  hardware.flops = hardware.float32_flops = std::numeric_limits<double>::max();
  Admission planning(1, kPlanningBytes, 0), admission(epoch.world(), hardware.memory_bytes, 0);

  Timing best;
  for (int i = 0; i < kRepeats; ++i) {
    MadeUpCall call(tensors);
    JobRecord record;
    RETURN_IF_ERROR(
        RunJob({epoch, sequencer, planning, admission, hardware, {}, nullptr, probe.ranks}, spec,
               call, record));
    best.upload = std::min(best.upload, record.summary.phases().upload());
    best.attend = std::min(best.attend, StepSeconds(record.summary, "attend", probe.every));
    best.copy = std::min(best.copy, StepSeconds(record.summary, "copy", probe.every));
    best.exchange = std::min(best.exchange, StepSeconds(record.summary, "exchange", probe.every));
  }
  return best;
}

// One sequence for each rank, made longer until it takes long enough to time.
absl::StatusOr<double> MeasureFlops(Epoch& epoch, Sequencer& sequencer, const Hardware& guess,
                                    DType dtype) {
  constexpr double kEnoughSeconds = 0.005;
  constexpr int64_t kLongest = 32768;
  Features features{Feature::kForward, Feature::kHeadsTo128};
  if (dtype == DType::kFloat32) features = features | Features{Feature::kFloat32};
  const KernelTraits& kernel = *std::ranges::find_if(
      guess.kernels, [&](const KernelTraits& k) { return k.Takes(features); });
  for (int64_t length = guess.overlaps ? 1024 : 768;; length *= 2) {
    ASSIGN_OR_RETURN(
        const Timing timing,
        Time(epoch, sequencer, guess, {v1::STRATEGY_HEADS, dtype, epoch.world(), length, length}));
    // As the cost model counts it, with half a tile wasted on each edge.
    const auto flops = static_cast<double>(length * (length + guess.tile) * 4 * kHeadDim);
    if (timing.attend >= kEnoughSeconds || 2 * length > kLongest)
      return flops / timing.attend / kernel.speed;
  }
}

constexpr int64_t kShardBytes = 8 * kMiB, kShardKeys = kShardBytes / (2 * kHeadDim * 2);

// Under Ulysses each rank packs its whole shard of K and V, and sends all but its own part.
Probe AllToAll(int ranks) {
  return {.strategy = v1::STRATEGY_ULYSSES, .keys = kShardKeys, .heads = ranks, .ranks = ranks};
}

struct LinkRates {
  double latency = 0, all_to_all = 0, hop = 0;
};

// The links between groups of `near` consecutive ranks, of `ranks` in all. In a ring, the first
// rank of each group is one that receives over them.
absl::StatusOr<LinkRates> MeasureLinks(Epoch& epoch, Sequencer& sequencer, const Hardware& guess,
                                       int ranks, int near) {
  Probe ring{.strategy = v1::STRATEGY_RING,
             .queries = ranks,
             .keys = ranks,
             .ranks = ranks,
             .every = near};
  ASSIGN_OR_RETURN(const Timing tiny, Time(epoch, sequencer, guess, ring));
  ring.keys *= kShardKeys;
  ASSIGN_OR_RETURN(const Timing hop, Time(epoch, sequencer, guess, ring));
  ASSIGN_OR_RETURN(const Timing all, Time(epoch, sequencer, guess, AllToAll(ranks)));
  const auto rate = [&](double shards, const Timing& timing) {
    // Noise can make the latency seem nearly all of it.
    return shards * kShardBytes / std::max(timing.exchange - tiny.exchange, timing.exchange / 4);
  };
  return LinkRates{tiny.exchange, rate(1 - static_cast<double>(near) / ranks, all), rate(1, hop)};
}

// The most consecutive ranks, from any multiple of that number on, that always share a host.
int NodeSize(const Epoch& epoch) {
  int size = epoch.world();
  for (int rank = 1; rank < epoch.world(); ++rank) {
    if (epoch.member(rank).hello().host() != epoch.member(rank - 1).hello().host())
      size = std::gcd(size, rank);
  }
  return size;
}

}  // namespace

absl::StatusOr<Hardware> Calibrate(Epoch& epoch, Sequencer& sequencer, const Hardware& guess) {
  const int world = epoch.world(), node = NodeSize(epoch);
  Hardware hardware = guess;
  hardware.name = "measured";
  ASSIGN_OR_RETURN(hardware.flops, MeasureFlops(epoch, sequencer, guess, DType::kBFloat16));
  ASSIGN_OR_RETURN(hardware.float32_flops, MeasureFlops(epoch, sequencer, guess, DType::kFloat32));

  ASSIGN_OR_RETURN(const Timing bulk, Time(epoch, sequencer, guess, AllToAll(world)));
  // A client's bytes make one more hop than these did.
  hardware.client_bytes = static_cast<double>(kShardBytes * world) / bulk.upload / 2;
  if (world > 1) hardware.copy_bytes = static_cast<double>(kShardBytes) / bulk.copy;
  if (node > 1) {
    ASSIGN_OR_RETURN(const LinkRates link, MeasureLinks(epoch, sequencer, guess, node, 1));
    hardware.link_latency = link.latency;
    hardware.link_bytes = std::max(link.all_to_all, link.hop);
    hardware.link_hop_bytes = link.hop;
  }
  if (node < world) {
    ASSIGN_OR_RETURN(const LinkRates network, MeasureLinks(epoch, sequencer, guess, world, node));
    hardware.node_size = node;
    hardware.network_latency = network.latency;
    hardware.network_bytes = std::max(network.all_to_all, network.hop);
    hardware.network_hop_bytes = network.hop;
  }
  return hardware;
}

}  // namespace ringfold

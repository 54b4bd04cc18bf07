#include "engine/strategy/cost_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "engine/problem/visibility.h"

namespace ringfold {
namespace {

double Real(int64_t count) { return static_cast<double>(count); }

// One direction of an exchange over one kind of link.
class Link {
 public:
  Link(double rate, double hop_rate, double latency)
      : rate_(rate), hop_rate_(hop_rate > 0 ? hop_rate : rate), latency_(latency) {}

  // A peer's messages come one after another.
  void Add(int peer, int64_t bytes) {
    of_peer_ = (std::exchange(peer_, peer) == peer ? of_peer_ : 0) + bytes;
    most_of_a_peer_ = std::max(most_of_a_peer_, of_peer_);
    total_ += bytes;
  }
  double Seconds() const {
    if (total_ == 0) return 0;
    return latency_ + std::max(Real(total_) / rate_, Real(most_of_a_peer_) / hop_rate_);
  }

 private:
  const double rate_, hop_rate_, latency_;
  int peer_ = -1;
  int64_t total_ = 0, of_peer_ = 0, most_of_a_peer_ = 0;
};

// The members of a team come one after another, and mostly have the same pairs.
class PairMemo {
 public:
  double Of(const Problem& problem, const IndexSet& queries, const IndexSet& keys, Range heads) {
    if (queries_ == nullptr || *queries_ != queries || *keys_ != keys ||
        (problem.sparsity && problem.sparsity->differs_by_head()))
      pairs_ = EstimatePairs(problem, queries, keys, heads);
    queries_ = &queries;
    keys_ = &keys;
    return pairs_;
  }

 private:
  const IndexSet *queries_ = nullptr, *keys_ = nullptr;
  double pairs_ = 0;
};

// One rank's two lanes, played forward in time.
class RankClock {
 public:
  RankClock(const Problem& problem, const Schedule& schedule, const Hardware& hardware,
            const KernelChoice& choice, PairMemo& memo, int rank, double weight,
            std::span<double> kernel_flops, std::vector<Span>* timeline)
      : problem_(problem),
        schedule_(schedule),
        hardware_(hardware),
        choice_(choice),
        memo_(memo),
        rank_(rank),
        weight_(weight),
        kernel_flops_(kernel_flops),
        timeline_(timeline) {}

  // Plays the round up to its exchange, and notes when the rank is ready for that.
  void PlayUntilExchange(int round) {
    busy_ = 0;
    PlayCompute(round);
    if (InRound(round)) ready_ = StartOf(next());
  }

  // Plays the rest of the round. An exchange is under way once all its peers have come to theirs.
  void PlayRest(int round, absl::FunctionRef<double(int peer)> ready_of) {
    if (!InRound(round)) return;
    const auto& exchange = std::get<Exchange>(next().operation);
    double start = ready_, seconds = 0;
    for (const auto* messages : {&exchange.sends, &exchange.receives}) {
      Link link{hardware_.link_bytes, hardware_.link_hop_bytes, hardware_.link_latency};
      Link network{hardware_.network_bytes, hardware_.network_hop_bytes, hardware_.network_latency};
      for (const Exchange::Message& message : *messages) {
        start = std::max(start, ready_of(message.peer));
        const int64_t node = hardware_.node_size, bytes = BytesOf(schedule_, message);
        (node == 0 || message.peer / node == rank_ / node ? link : network)
            .Add(message.peer, bytes);
        if (messages == &exchange.sends) sent_bytes_ += bytes;
      }
      seconds = std::max({seconds, link.Seconds(), network.Seconds()});
    }
    if (!hardware_.overlaps) free_[kComputeLane] += seconds;
    busy_ += seconds;
    Advance(ready_, start + seconds);
    PlayCompute(round);
  }

  double busy() const { return busy_; }  // In the last round played.
  double ready() const { return ready_; }
  double end() const { return std::ranges::max(free_); }
  double pairs() const { return pairs_; }
  int64_t sent_bytes() const { return sent_bytes_; }

 private:
  const Step& next() const { return schedule_.steps[ends_.size()]; }
  bool InRound(int round) const {
    return ends_.size() < schedule_.steps.size() && next().round == round;
  }
  double StartOf(const Step& step) const {
    return std::max(free_[step.lane()], step.after < 0 ? 0 : ends_[step.after]);
  }
  const Buffer& buffer(BufferId id) const { return schedule_.buffers[id]; }
  double Streaming(int64_t bytes) const { return Real(bytes) / hardware_.copy_bytes; }

  void Advance(double begin, double end) {
    const Step& step = next();
    if (timeline_ != nullptr)
      timeline_->push_back({rank_, step.lane(), step.name(), step.round, begin, end});
    free_[step.lane()] = end;
    ends_.push_back(end);
  }

  void PlayCompute(int round) {
    while (InRound(round) && next().lane() == kComputeLane) {
      const double seconds =
          std::visit([&](const auto& op) { return Seconds(op); }, next().operation);
      busy_ += seconds;
      Advance(StartOf(next()), StartOf(next()) + seconds);
    }
  }

  static double Seconds(const Exchange&) { return 0; }
  double Seconds(const Reset& reset) const {
    return Streaming(buffer(reset.state.lse).bytes() +
                     (reset.mask == kNoBuffer ? 0 : buffer(reset.mask).bytes() / 2));
  }
  double Seconds(const Finish& finish) const { return Streaming(buffer(finish.out).bytes()); }

  double Seconds(const Merge& merge) const {
    int64_t bytes = 0;
    for (const State& partial : merge.partials) bytes += buffer(partial.out).bytes();
    return Streaming(bytes);
  }

  double Seconds(const Sum& sum) const {
    int64_t bytes = sum.keeps ? 0 : buffer(sum.to).bytes() / 2;
    for (const BufferId term : sum.terms)
      bytes += std::min(buffer(term).bytes(), buffer(sum.to).bytes());
    return Streaming(bytes);
  }

  double Seconds(const Copy& copy) const {
    int64_t bytes = 0;
    for (const auto& [from, to] : copy.moves) {
      bytes += Intersect(buffer(from).tokens, buffer(to).tokens).size() *
               Intersect(buffer(from).heads, buffer(to).heads).size() * buffer(to).row_bytes;
    }
    return Streaming(bytes);
  }

  struct Work {
    int64_t pairs = 0, queries = 0, keys = 0;
    Range last_queries;
  };

  absl::InlinedVector<Work, 16> WorkByKernel(const Attend& attend, Range heads) {
    absl::InlinedVector<Work, 16> by_kernel(hardware_.kernels.size());
    const IndexSet& queries = buffer(attend.queries).tokens;
    const Buffer& key_values = buffer(attend.key_values);
    if (problem_.sparsity) {
      // Each block of queries loads its own keys.
      const int64_t pairs =
          heads.empty() ? 0 : std::llround(memo_.Of(problem_, queries, key_values.tokens, heads));
      by_kernel[choice_.first()] = {
          pairs, std::min(pairs, queries.size()),
          pairs / std::min(problem_.sparsity->block_queries(), queries.size())};
      return by_kernel;
    }
    ForEachBlock(problem_, queries, key_values.tokens, [&](const Block& block) {
      Work& work = by_kernel[choice_.For(block, key_values.resident)];
      work.pairs += block.pairs();
      work.keys += block.keys.size();
      // A kernel goes through a query's pages in one pass.
      if (std::exchange(work.last_queries, block.queries) != block.queries || !key_values.resident)
        work.queries += block.band.QueriesSeeing(block.queries, block.keys).size();
    });
    return by_kernel;
  }

  double Seconds(const Attend& attend) {
    const Buffer& key_values = buffer(attend.key_values);
    const Range heads = HeadsOf(problem_, schedule_, attend);
    const auto by_kernel = WorkByKernel(attend, heads);
    double seconds = 0;
    for (size_t i = 0; i < by_kernel.size(); ++i) {
      const KernelTraits& kernel = hardware_.kernels[i];
      const int64_t query_rows = by_kernel[i].queries * heads.size(),
                    key_rows = by_kernel[i].keys * problem_.KvHeadsOf(heads).size();
      if (query_rows == 0) continue;
      const double useful = Real(by_kernel[i].pairs) * Real(heads.size());
      const double wasted =
          Real(query_rows + key_rows) * Real(kernel.tile > 0 ? kernel.tile : hardware_.tile) / 2;
      pairs_ += useful;
      kernel_flops_[i] += weight_ * useful * Real(problem_.flops_per_pair());
      seconds += (useful + wasted) * PairSeconds(problem_, hardware_, kernel) *
                     std::max(1.0, Real(kernel.busy_rows) / Real(query_rows)) +
                 Streaming(query_rows * buffer(attend.state.out).row_bytes +
                           key_rows * key_values.row_bytes / 2);
    }
    return seconds;
  }

  const Problem& problem_;
  const Schedule& schedule_;
  const Hardware& hardware_;
  const KernelChoice& choice_;
  PairMemo& memo_;
  int rank_;
  double weight_;
  std::span<double> kernel_flops_;  // Of the whole group.
  std::vector<Span>* timeline_;

  std::vector<double> ends_;  // Of the steps played so far.
  std::array<double, kLanes> free_ = {};
  double ready_ = 0, busy_ = 0, pairs_ = 0;
  int64_t sent_bytes_ = 0;
};

// Every byte crosses the client's link once. The coordinator passes long runs on as they are, but
// copies what it must cut by head.
void PriceTensors(std::span<const WireTensor> tensors, std::vector<Port> Schedule::* ports,
                  std::span<const Schedule> schedules, const Census& census,
                  const Hardware& hardware, Estimate& estimate) {
  int64_t sent = 0;
  double routed = 0, copied = 0;
  for (const WireTensor& tensor : tensors) sent += tensor.info.bytes();
  for (size_t i = 0; i < schedules.size(); ++i) {
    for (const Port& port : schedules[i].*ports) {
      const WireTensor& tensor = tensors[port.tensor];
      const Buffer& buffer = schedules[i].buffers[port.buffer];
      const double bytes =
          census.WeightOf(i) * Real(buffer.tokens.size() * buffer.heads.size() * tensor.row_bytes);
      routed += bytes;
      if (!tensor.heads_first && buffer.heads.size() < tensor.heads) copied += bytes;
    }
  }
  estimate.client_bytes += sent;
  estimate.client_seconds +=
      (Real(sent) + routed) / 2 / hardware.client_bytes + copied / hardware.copy_bytes;
}

}  // namespace

double PairSeconds(const Problem& problem, const Hardware& hardware, const KernelTraits& kernel) {
  // The softmax costs each pair about as much as this many operations of the products. A hardware
  // profile's rates are for heads of 128, with that cost included.
  constexpr double kSoftmaxFlops = 48;
  const bool in_float32 = kernel.in_float32 || problem.dtype == DType::kFloat32;
  const double rate = kernel.speed * (in_float32 ? hardware.float32_flops : hardware.flops);
  return (Real(problem.flops_per_pair()) + kSoftmaxFlops) * 512 / (512 + kSoftmaxFlops) / rate;
}

std::map<std::string, double> KernelShares(const Estimate& estimate, const Hardware& hardware) {
  const double total = std::reduce(estimate.kernel_flops.begin(), estimate.kernel_flops.end());
  std::map<std::string, double> shares;
  for (size_t i = 0; i < estimate.kernel_flops.size(); ++i) {
    if (estimate.kernel_flops[i] > 0)
      shares[hardware.kernels[i].kernel] += estimate.kernel_flops[i] / total;
  }
  return shares;
}

Estimate Predict(const Problem& problem, std::span<const Schedule> schedules,
                 const Hardware& hardware, std::vector<Span>* timeline, const Census& census) {
  Estimate estimate;
  estimate.kernel_flops.resize(hardware.kernels.size());
  const KernelChoice choice(problem, hardware.kernels);
  PairMemo memo;
  std::vector<RankClock> group;
  group.reserve(schedules.size());
  for (size_t i = 0; i < schedules.size(); ++i) {
    group.emplace_back(problem, schedules[i], hardware, choice, memo, census.RankOf(i),
                       census.WeightOf(i), estimate.kernel_flops, timeline);
    estimate.workspace_bytes = std::max(estimate.workspace_bytes, schedules[i].workspace_bytes);
  }
  estimate.round_seconds.resize(schedules.front().rounds);
  for (int round = 0; round < schedules.front().rounds; ++round) {
    double latest = 0;  // A peer that is not in the census is taken to be as late as any.
    for (RankClock& rank : group) {
      rank.PlayUntilExchange(round);
      latest = std::max(latest, rank.ready());
    }
    for (RankClock& rank : group) {
      rank.PlayRest(round,
                    [&](int peer) { return census.ranks.empty() ? group[peer].ready() : latest; });
      estimate.round_seconds[round] = std::max(estimate.round_seconds[round], rank.busy());
    }
  }
  double world = 0, most_pairs = 0, sent = 0, all_schedules = 0, largest_schedule = 0;
  for (size_t i = 0; i < group.size(); ++i) {
    estimate.run_seconds = std::max(estimate.run_seconds, group[i].end());
    world += census.WeightOf(i);
    sent += census.WeightOf(i) * Real(group[i].sent_bytes());
    most_pairs = std::max(most_pairs, estimate.rank_pairs.emplace_back(group[i].pairs()));
    const double bytes = Real(BookkeepingBytes(schedules[i]));
    all_schedules += census.WeightOf(i) * bytes;
    largest_schedule = std::max(largest_schedule, bytes);
  }
  estimate.transport_bytes = std::llround(sent);
  if (most_pairs > 0)
    estimate.balance =
        std::max(1.0, most_pairs * world * Real(problem.flops_per_pair()) / CountFlops(problem));
  // A rank derives its backward schedule from all the forward ones. Building one takes more than
  // it.
  estimate.bookkeeping_bytes =
      problem.BookkeepingBytes() +
      std::llround(3 * largest_schedule + (problem.is_backward() ? all_schedules / 2 : 0));
  PriceTensors(problem.inputs, &Schedule::inputs, schedules, census, hardware, estimate);
  PriceTensors(problem.outputs, &Schedule::outputs, schedules, census, hardware, estimate);
  return estimate;
}

}  // namespace ringfold

#include "engine/schedule/backward.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "engine/schedule/builder.h"

namespace ringfold {
namespace {

struct Rows {
  IndexSet tokens;
  Range heads;
};

// Some tokens of a block of gradients, with all its heads, on their way to another rank.
struct Shipment {
  int peer = 0;
  Rows rows;
  bool is_home = false;  // Otherwise they join the block that the receiver is attending to.
};

// One rank's round.
struct Visit {
  const Attend* attend = nullptr;
  const Exchange* exchange = nullptr;
  std::vector<Shipment> leaving;  // Of the last round's block.
  std::vector<Shipment> arriving;
  bool keeps_some = false;  // Whether some of this round's block is at home here.
};

// A rank's rounds, and one more for the last gradients.
std::vector<Visit> VisitsOf(const Schedule& forward) {
  std::vector<Visit> visits(forward.rounds + 1);
  for (const Step& step : forward.steps) {
    Visit& visit = visits[step.round];
    if (const auto* attend = std::get_if<Attend>(&step.operation)) visit.attend = attend;
    if (const auto* exchange = std::get_if<Exchange>(&step.operation)) visit.exchange = exchange;
  }
  return visits;
}

Rows GivenKeys(const Schedule& schedule) {
  const auto port = std::ranges::find(schedule.inputs, kKeyInput, &Port::tensor);
  if (port == schedule.inputs.end()) return {};
  return {schedule.buffers[port->buffer].tokens, schedule.buffers[port->buffer].heads};
}

// Where all the ranks' gradients go.
class Routes {
 public:
  explicit Routes(std::vector<Schedule> forward)
      : forward_(std::move(forward)), rounds_(forward_[0].rounds) {
    for (const Schedule& schedule : forward_) {
      homes_.push_back(FindHome(schedule));
      visits_.push_back(VisitsOf(schedule));
    }
    for (int rank = 0; rank < std::ssize(forward_); ++rank) {
      for (int round = 0; round < forward_[rank].rounds; ++round) Route(rank, round);
    }
  }

  const Schedule& forward(int rank) const { return forward_[rank]; }
  const Rows& home(int rank) const { return homes_[rank]; }
  std::span<const Visit> visits(int rank) const { return std::span(visits_[rank]).first(rounds_); }

 private:
  // A KV head that several ranks are given is at home on the first.
  Rows FindHome(const Schedule& schedule) const {
    Rows home = GivenKeys(schedule);
    for (const Rows& earlier : homes_) {
      if (earlier.tokens == home.tokens)
        home.heads =
            Intersect(home.heads, {earlier.heads.end, std::max(earlier.heads.end, home.heads.end)});
    }
    return home;
  }

  const Buffer* BlockOf(int rank, int round) const {
    const Attend* attend = visits_[rank][round].attend;
    return attend == nullptr ? nullptr : &forward_[rank].buffers[attend->key_values];
  }

  void Route(int rank, int round) {
    Visit& visit = visits_[rank][round];
    const Buffer* block = BlockOf(rank, round);
    if (block == nullptr) return;
    // What is at home here stays, and does not follow its keys.
    const IndexSet staying = Intersect(homes_[rank].heads, block->heads).empty()
                                 ? IndexSet()
                                 : Intersect(homes_[rank].tokens, block->tokens);
    visit.keeps_some = !staying.empty();

    const auto ship = [&](int peer, const IndexSet& tokens, bool is_home) {
      if (tokens.empty()) return;
      visits_[rank][round + 1].leaving.push_back({peer, {tokens, block->heads}, is_home});
      visits_[peer][round + 1].arriving.push_back({rank, {tokens, block->heads}, is_home});
      rounds_ = std::max(rounds_, round + 2);
    };
    IndexSet rest = block->tokens;
    for (const auto& [peer, runs] : Forwarded(visit, *block)) {
      const Buffer* next = BlockOf(peer, round + 1);
      if (next == nullptr || next->heads != block->heads) continue;
      const IndexSet following =
          Subtract(Intersect(Intersect(rest, IndexSet::Of(runs)), next->tokens), staying);
      ship(peer, following, /*is_home=*/false);
      rest = Subtract(rest, following);
    }
    for (int owner = 0; owner < std::ssize(homes_) && !rest.empty(); ++owner) {
      if (owner != rank && !Intersect(homes_[owner].heads, block->heads).empty())
        ship(owner, Intersect(rest, homes_[owner].tokens), /*is_home=*/true);
    }
  }

  // The keys of the block that the round passes on, by peer.
  static std::map<int, std::vector<Range>> Forwarded(const Visit& visit, const Buffer& block) {
    std::map<int, std::vector<Range>> runs;
    if (visit.exchange == nullptr) return runs;
    for (const Exchange::Message& send : visit.exchange->sends) {
      if (send.buffer != visit.attend->key_values) continue;
      const IndexSet tokens = block.tokens.Slice(send.offsets);
      runs[send.peer].insert(runs[send.peer].end(), tokens.runs().begin(), tokens.runs().end());
    }
    return runs;
  }

  const std::vector<Schedule> forward_;
  int rounds_;
  std::vector<Rows> homes_;
  std::vector<std::vector<Visit>> visits_;  // By rank and round.
};

class RankDeriver {
 public:
  RankDeriver(const Problem& problem, const Schedule& forward, const Rows& home)
      : forward_(forward), home_rows_(home), builder_(problem, forward) {}

  Schedule Derive(std::span<const Visit> visits) && {
    const Rows& home = home_rows_;
    home_ = builder_.AddBuffer(Content::kKeyGradients, home.tokens, home.heads);
    builder_.Add(Sum{.to = home_});
    auto step = forward_.steps.begin();
    for (int round = 0; round < std::ssize(visits); ++round) {
      if (round > 0) builder_.NextRound();
      BeginRound(visits[round]);
      for (; step != forward_.steps.end() && step->round == round; ++step)
        std::visit([&](auto operation) { Add(std::move(operation)); }, step->operation);
      builder_.Add(std::move(to_home_));
    }
    const BufferId rounded = builder_.AddBuffer(Content::kKeyOutput, home.tokens, home.heads);
    builder_.Add(Sum{{home_}, rounded});
    builder_.OutputKeyGradients(rounded);
    for (const auto* buffers : {&blocks_, &gradients_}) builder_.MakeInterchangeable(*buffers);
    return std::move(builder_).Build();
  }

 private:
  void BeginRound(const Visit& visit) {
    visit_ = &visit;
    shipping_ = {};
    to_block_ = {.keeps = true};
    to_home_ = {.to = home_, .keeps = true};
    for (const Shipment& shipment : visit.leaving) AddMessages(shipment, last_, shipping_.sends);
    for (const Shipment& shipment : visit.arriving) {
      const BufferId id =
          builder_.AddBuffer(Content::kKeyGradients, shipment.rows.tokens, shipment.rows.heads);
      AddMessages(shipment, id, shipping_.receives);
      (shipment.is_home ? to_home_ : to_block_).terms.push_back(id);
      if (!shipment.is_home) gradients_.push_back(id);
    }
    if (visit.exchange == nullptr) builder_.Add(shipping_);
  }

  void AddMessages(const Shipment& shipment, BufferId id,
                   std::vector<Exchange::Message>& messages) const {
    for (const Range run : shipment.rows.tokens.runs())
      messages.push_back({shipment.peer, id, builder_.buffer(id).tokens.OffsetsOf(run)});
  }

  void Add(Exchange exchange) {
    std::ranges::copy(shipping_.sends, std::back_inserter(exchange.sends));
    std::ranges::copy(shipping_.receives, std::back_inserter(exchange.receives));
    builder_.Add(std::move(exchange));
  }

  void Add(Attend attend) {
    const Buffer& block = forward_.buffers[attend.key_values];
    const Rows& home = home_rows_;
    last_ = home_;
    if (block.tokens != home.tokens || block.heads != home.heads) {
      last_ = builder_.AddBuffer(Content::kKeyGradients, block.tokens, block.heads);
      builder_.Add(Sum{.to = last_});
      if (visit_->keeps_some) to_home_.terms.push_back(last_);
      blocks_.push_back(attend.key_values);
      gradients_.push_back(last_);
    }
    attend.gradients = to_block_.to = last_;
    builder_.Add(attend);
    builder_.Add(std::move(to_block_));
  }

  void Add(Reset reset) {
    reset.queries = QueriesOf(reset.state);
    builder_.Add(reset);
  }
  void Add(Finish finish) {
    finish.queries = QueriesOf(finish.state);
    builder_.Add(finish);
  }
  template <typename Other>
  void Add(Other operation) {
    builder_.Add(std::move(operation));
  }

  // A planner adds a state right after it has the queries in their final shape.
  BufferId QueriesOf(State state) const {
    BufferId id = state.out;
    for (const Buffer& like = forward_.buffers[state.out];; --id) {
      const Buffer& buffer = forward_.buffers[id];
      if (buffer.content == Content::kQueries && buffer.heads == like.heads &&
          buffer.tokens == like.tokens)
        return id;
    }
  }

  const Schedule& forward_;
  const Rows& home_rows_;
  ScheduleBuilder builder_;
  BufferId home_ = kNoBuffer, last_ = kNoBuffer;  // The latter is the last Attend's gradients.
  std::vector<BufferId> blocks_, gradients_;      // That come and go.

  // Of the round under way.
  const Visit* visit_ = nullptr;
  Exchange shipping_;
  Sum to_block_, to_home_;
};

}  // namespace

std::function<Schedule(int)> DeriveBackward(const Problem& problem, std::vector<Schedule> forward) {
  return [&problem, routes = std::make_shared<const Routes>(std::move(forward))](int rank) {
    return RankDeriver(problem, routes->forward(rank), routes->home(rank))
        .Derive(routes->visits(rank));
  };
}

Schedule SketchBackward(const Problem& problem, const Schedule& forward) {
  const Rows home = GivenKeys(forward);
  std::vector<Visit> visits = VisitsOf(forward);
  std::map<BufferId, int> attended_in;
  for (int round = 0; round < forward.rounds; ++round) {
    if (visits[round].attend != nullptr) attended_in[visits[round].attend->key_values] = round;
  }
  // Adds a message to the shipments, as part of the last if that has its peer.
  const auto ship = [&](const Exchange::Message& message, std::vector<Shipment>& shipments) {
    const Buffer& keys = forward.buffers[message.buffer];
    const IndexSet tokens = keys.tokens.Slice(message.offsets);
    if (shipments.empty() || shipments.back().peer != message.peer)
      shipments.push_back({message.peer, {{}, keys.heads}, home.tokens.Contains(tokens)});
    for (const Range run : tokens.runs()) shipments.back().rows.tokens.Append(run);
  };
  for (int round = 0; round + 1 < forward.rounds; ++round) {
    const Exchange* exchange = visits[round].exchange;
    if (exchange == nullptr) continue;
    for (const Exchange::Message& send : exchange->sends) {
      if (forward.buffers[send.buffer].content == Content::kKeyValues)
        ship(send, visits[round + 2].arriving);
    }
    for (const Exchange::Message& receive : exchange->receives) {
      if (const auto found = attended_in.find(receive.buffer); found != attended_in.end())
        ship(receive, visits[found->second + 1].leaving);
    }
  }
  return RankDeriver(problem, forward, home).Derive(visits);
}

}  // namespace ringfold

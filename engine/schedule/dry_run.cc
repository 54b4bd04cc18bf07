#include "engine/schedule/dry_run.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "engine/base/status.h"
#include "engine/problem/visibility.h"

namespace ringfold {
namespace {

// Tokens by heads, as a list of rectangles.
class Cover {
 public:
  void Add(const IndexSet& tokens, Range heads) {
    for (const Range run : tokens.runs()) cells_.push_back({run, heads});
  }

  // Adds what another cover holds of `tokens`.
  void Add(const Cover& other, const IndexSet& tokens) {
    for (const Cell& cell : other.cells_) {
      for (const Range run : tokens.RunsIn(cell.tokens))
        cells_.push_back({Intersect(run, cell.tokens), cell.heads});
    }
  }

  // Checks that the rectangles hold each of `tokens` and `heads` exactly once.
  absl::Status CheckTiles(const IndexSet& tokens, Range heads) const {
    std::vector<int64_t> cuts = {heads.begin, heads.end};
    for (const Cell& cell : cells_) cuts.insert(cuts.end(), {cell.heads.begin, cell.heads.end});
    std::ranges::sort(cuts);
    cuts.erase(std::ranges::unique(cuts).begin(), cuts.end());
    for (const int64_t head : cuts) {
      if (!heads.Contains({head, head + 1})) continue;
      std::vector<Range> runs;
      int64_t count = 0;
      for (const Cell& cell : cells_) {
        if (!cell.heads.Contains({head, head + 1})) continue;
        runs.push_back(cell.tokens);
        count += cell.tokens.size();
      }
      const IndexSet held = IndexSet::Of(std::move(runs));
      if (const IndexSet missing = Subtract(tokens, held); !missing.empty()) {
        return Fault("tokens ", missing.runs().front(), " of head ", head, " are missing");
      }
      if (count != tokens.size()) return Fault("tokens of head ", head, " come more than once");
    }
    return absl::OkStatus();
  }

 private:
  struct Cell {
    Range tokens, heads;
  };
  std::vector<Cell> cells_;
};

// What one Attend added to some rows of key gradients, or what a state that was sent had gathered
// for some queries.
struct Part {
  int source = 0;
  IndexSet tokens;
  Range heads;
};

// What the ranks share.
struct Ledger {
  struct Contribution {
    std::string place;
    IndexSet tokens;
    Range heads;
    Cover delivered;  // In the outputs.
  };
  std::vector<Contribution> contributions;  // The sources of key gradients.
  std::vector<Cover> attended;              // The sources of states: their keys.
  std::map<std::pair<int, int>, std::deque<std::vector<Part>>> mail;  // By sender and receiver.
};

bool HasParts(Content content) {
  return content == Content::kKeyGradients || content == Content::kAccumulator;
}

void AddParts(std::span<const Part> parts, const IndexSet& tokens, Range heads,
              std::vector<Part>& to) {
  for (const Part& part : parts) {
    Part common{part.source, Intersect(part.tokens, tokens), Intersect(part.heads, heads)};
    if (!common.tokens.empty() && !common.heads.empty()) to.push_back(std::move(common));
  }
}

class RankRun {
 public:
  RankRun(const Problem& problem, const Schedule& schedule, int rank, Ledger& ledger)
      : problem_(problem),
        schedule_(schedule),
        rank_(rank),
        ledger_(ledger),
        facts_(schedule.buffers.size()) {}

  absl::Status Begin() {
    RETURN_IF_ERROR(In("inputs", Upload()));
    return In("pages", OpenPages());
  }

  // Plays the round up to and including its exchange or, after that, the rest.
  absl::Status Play(int round) {
    if (pending_ != nullptr) Receive(*std::exchange(pending_, nullptr));
    for (; next_ < schedule_.steps.size() && schedule_.steps[next_].round == round &&
           pending_ == nullptr;
         ++next_) {
      const Step& step = schedule_.steps[next_];
      const absl::Status status =
          std::visit([&](const auto& op) { return Do(op); }, step.operation);
      if (!status.ok()) return In(absl::StrCat("step ", next_, " (", step.name(), ")"), status);
    }
    return absl::OkStatus();
  }

  absl::Status End() {
    constexpr Content kOutputs[] = {Content::kOutput, Content::kLse, Content::kKeyOutput,
                                    Content::kKeyOutput};
    for (const Port& port : schedule_.outputs) {
      RETURN_IF_ERROR(In("outputs", Read(port.buffer, kOutputs[port.tensor])));
      if (port.tensor != kKeyGradientOutput) continue;
      for (const Part& part : facts_[port.buffer].parts)
        ledger_.contributions[part.source].delivered.Add(part.tokens, part.heads);
    }
    return pages_ == kNoBuffer ? absl::OkStatus() : In("pages", Read(pages_, Content::kKeyValues));
  }

 private:
  struct Facts {
    enum Phase : uint8_t { kGarbage, kFilling, kAccumulating, kComplete };
    Phase phase = kGarbage;
    Cover cover;  // What has been written; for a state, the keys that have been attended.
    BufferId partner = kNoBuffer;  // A state's other buffer.
    int merges = 0;
    std::vector<Part> parts;
  };

  const Buffer& buffer(BufferId id) const { return schedule_.buffers[id]; }
  bool SameShape(BufferId a, BufferId b) const {
    return buffer(a).tokens == buffer(b).tokens && buffer(a).heads == buffer(b).heads;
  }

  // Gives a buffer its memory, which turns whatever was there into garbage.
  void Claim(BufferId id, Facts::Phase phase) {
    const Range bytes = buffer(id).BytesOf({0, buffer(id).tokens.size()});
    for (auto it = owners_.upper_bound(bytes.begin);
         !bytes.empty() && it != owners_.end() && buffer(it->second).offset < bytes.end;) {
      facts_[it->second] = {};
      it = owners_.erase(it);
    }
    if (!bytes.empty()) owners_[bytes.end] = id;
    facts_[id] = {phase};
  }

  void Write(BufferId id, const IndexSet& tokens, Range heads) {
    if (facts_[id].phase != Facts::kFilling) Claim(id, Facts::kFilling);
    facts_[id].cover.Add(tokens, heads);
  }

  absl::Status Read(BufferId id, Content content) {
    if (id == kNoBuffer || buffer(id).content != content)
      return Fault("buffer ", id, " is of the wrong kind");
    Facts& facts = facts_[id];
    if (facts.phase == Facts::kComplete || buffer(id).bytes() == 0) return absl::OkStatus();
    if (facts.phase == Facts::kGarbage) return Fault("buffer ", id, " is unwritten or overwritten");
    if (facts.phase == Facts::kAccumulating) return Fault("buffer ", id, " is unfinished");
    RETURN_IF_ERROR(In(absl::StrCat("buffer ", id),
                       facts.cover.CheckTiles(buffer(id).tokens, buffer(id).heads)));
    facts = {.phase = Facts::kComplete, .parts = std::move(facts.parts)};
    return absl::OkStatus();
  }

  absl::Status CheckOpen(State state) const {
    if (facts_[state.out].partner == state.lse && facts_[state.lse].partner == state.out)
      return absl::OkStatus();
    return Fault("the state was not reset, or has been finished or overwritten");
  }

  absl::Status Upload() {
    std::map<BufferId, std::pair<int, int64_t>>
        filled;  // How many ports, and how far into the row.
    for (const Port& port : schedule_.inputs) {
      const WireTensor& wire = problem_.inputs[port.tensor];
      auto& [ports, end] = filled[port.buffer];
      if (!wire.tokens().Contains(buffer(port.buffer).tokens) || port.column < end ||
          port.column + wire.row_bytes > buffer(port.buffer).row_bytes) {
        return Fault("buffer ", port.buffer, " does not fit ", Quote(wire.info.name));
      }
      ++ports;
      end = port.column + wire.row_bytes;
    }
    for (const auto& [id, fill] : filled) {
      const Content content = buffer(id).content;
      const bool is_wide = content == Content::kQueries && problem_.is_backward();
      const bool has_values = content == Content::kKeyValues && !problem_.is_latent;
      if (fill.first == (is_wide ? 4 : (has_values ? 2 : 1))) Claim(id, Facts::kComplete);
    }
    // An upload comes in any order, so even an input that no step reads must not overlap another.
    for (const auto& [id, fill] : filled) RETURN_IF_ERROR(Read(id, buffer(id).content));
    return absl::OkStatus();
  }

  // The rank's pages hold all their keys but the appended ones.
  absl::Status OpenPages() {
    IndexSet held;
    for (const Page& page : problem_.pages) {
      if (page.rank == rank_) held.Append(page.keys);
    }
    const auto found = std::ranges::find_if(schedule_.buffers, &Buffer::resident);
    if (found == schedule_.buffers.end())
      return held.empty() ? absl::OkStatus() : Fault("they have no buffer");
    if (found->tokens != held) return Fault("the buffer has other tokens than this rank holds");
    pages_ = static_cast<BufferId>(found - schedule_.buffers.begin());
    Write(pages_, Subtract(held, problem_.inputs[kKeyInput].tokens()), found->heads);
    return absl::OkStatus();
  }

  // In a backward pass, a step on a state reads its queries.
  absl::Status ReadQueriesOf(State state, BufferId queries) {
    if (!problem_.is_backward()) return absl::OkStatus();
    RETURN_IF_ERROR(Read(queries, Content::kQueries));
    return SameShape(queries, state.out) ? absl::OkStatus()
                                         : Fault("the state is for other queries");
  }

  absl::Status ReadMask(BufferId id, const IndexSet& queries, Range heads) {
    const std::optional<DenseMask>& mask = problem_.dense_mask;
    if (!mask) return absl::OkStatus();
    RETURN_IF_ERROR(Read(id, Content::kMask));
    return buffer(id).tokens.Contains(mask->TokensOf(queries)) &&
                   buffer(id).heads.Contains(mask->HeadsOf(heads))
               ? absl::OkStatus()
               : Fault("the mask does not cover the queries");
  }

  absl::Status ReadBiasesOf(State state) {
    if (!problem_.has_biases()) return absl::OkStatus();
    RETURN_IF_ERROR(Read(state.biases, Content::kBiases));
    return buffer(state.biases).tokens == buffer(state.out).tokens
               ? absl::OkStatus()
               : Fault("the biases are for other queries");
  }

  absl::Status Do(const Reset& reset) {
    const State state = reset.state;
    if (buffer(state.out).content != Content::kAccumulator ||
        buffer(state.lse).content != Content::kLse || !SameShape(state.out, state.lse)) {
      return Fault("the buffers do not form a state");
    }
    Claim(state.out, Facts::kAccumulating);
    facts_[state.out].partner = state.lse;
    Claim(state.lse, Facts::kAccumulating);
    facts_[state.lse].partner = state.out;
    if (state.biases != kNoBuffer) {
      Claim(state.biases, Facts::kComplete);
      RETURN_IF_ERROR(ReadMask(reset.mask, buffer(state.out).tokens, buffer(state.out).heads));
    }
    return ReadQueriesOf(state, reset.queries);
  }

  // Copy, Exchange and Finish write before they read, so that a source which shares memory with
  // a destination is found overwritten.
  absl::Status Do(const Copy& copy) {
    for (const auto& [from, to] : copy.moves) {
      const IndexSet tokens = Intersect(buffer(from).tokens, buffer(to).tokens);
      const Range heads = Intersect(buffer(from).heads, buffer(to).heads);
      Write(to, tokens, heads);
      AddParts(facts_[from].parts, tokens, heads, facts_[to].parts);
    }
    for (const auto& [from, to] : copy.moves) RETURN_IF_ERROR(Read(from, buffer(to).content));
    return absl::OkStatus();
  }

  absl::Status Do(const Exchange& exchange) {
    for (const auto& [peer, id, offsets] : exchange.receives)
      Write(id, buffer(id).tokens.Slice(offsets), buffer(id).heads);
    for (const auto& [peer, id, offsets] : exchange.sends) {
      if (facts_[id].phase == Facts::kFilling &&
          std::ranges::count(exchange.receives, id, &Exchange::Message::buffer) > 0) {
        return Fault("buffer ", id, " is sent while it is being received");
      }
      const Facts& facts = facts_[id];
      if (facts.phase != Facts::kAccumulating) RETURN_IF_ERROR(Read(id, buffer(id).content));
      if (!HasParts(buffer(id).content)) continue;
      const IndexSet tokens = buffer(id).tokens.Slice(offsets);
      std::vector<Part>& parts = ledger_.mail[{rank_, peer}].emplace_back();
      AddParts(facts.parts, tokens, buffer(id).heads, parts);
      if (facts.phase == Facts::kAccumulating) {
        parts.push_back({static_cast<int>(ledger_.attended.size()), tokens, buffer(id).heads});
        ledger_.attended.push_back(facts.cover);
      }
    }
    pending_ = &exchange;
    return absl::OkStatus();
  }

  void Receive(const Exchange& exchange) {
    for (const auto& [peer, id, offsets] : exchange.receives) {
      if (!HasParts(buffer(id).content)) continue;
      auto& mail = ledger_.mail[{peer, rank_}];
      std::ranges::move(mail.front(), std::back_inserter(facts_[id].parts));
      mail.pop_front();
    }
  }

  absl::Status Do(const Sum& sum) {
    if (sum.keeps) RETURN_IF_ERROR(Read(sum.to, Content::kKeyGradients));
    if (!sum.keeps) Claim(sum.to, Facts::kComplete);
    for (const BufferId term : sum.terms) {
      RETURN_IF_ERROR(Read(term, Content::kKeyGradients));
      if (term == sum.to) return Fault("buffer ", term, " is added to itself");
      AddParts(facts_[term].parts, buffer(sum.to).tokens, buffer(sum.to).heads,
               facts_[sum.to].parts);
    }
    return absl::OkStatus();
  }

  absl::Status Do(const Attend& attend) {
    RETURN_IF_ERROR(CheckOpen(attend.state));
    RETURN_IF_ERROR(Read(attend.queries, Content::kQueries));
    RETURN_IF_ERROR(Read(attend.key_values, Content::kKeyValues));
    if (!SameShape(attend.queries, attend.state.out))
      return Fault("the state is for other queries");
    const IndexSet& queries = buffer(attend.queries).tokens;
    const Range heads = HeadsOf(problem_, schedule_, attend);
    RETURN_IF_ERROR(ReadMask(attend.mask, queries, heads));
    RETURN_IF_ERROR(ReadBiasesOf(attend.state));
    // Every query of the state meets every key here, so the pairs are right if the keys are.
    facts_[attend.state.out].cover.Add(
        Intersect(buffer(attend.key_values).tokens, VisibleKeys(problem_, queries)), heads);
    if (!problem_.is_backward()) return absl::OkStatus();

    RETURN_IF_ERROR(Read(attend.gradients, Content::kKeyGradients));
    if (!SameShape(attend.gradients, attend.key_values))
      return Fault("the gradients are for other keys");
    const Part part{static_cast<int>(ledger_.contributions.size()), buffer(attend.gradients).tokens,
                    problem_.KvHeadsOf(heads)};
    ledger_.contributions.push_back(
        {absl::StrCat("rank ", rank_, ", step ", next_), part.tokens, part.heads});
    facts_[attend.gradients].parts.push_back(part);
    return absl::OkStatus();
  }

  // Gives a state the keys that other states, of this rank or received, have attended.
  absl::Status MergeStates(const Merge& merge) {
    const Buffer& state = buffer(merge.state.out);
    const IndexSet visible = VisibleKeys(problem_, state.tokens);
    for (const State partial : merge.partials) {
      if (!SameShape(partial.out, partial.lse) || buffer(partial.out).heads != state.heads ||
          !buffer(partial.out).tokens.Contains(state.tokens)) {
        return Fault("buffer ", partial.out, " is for other queries");
      }
      const Cover* keys = &facts_[partial.out].cover;
      if (!CheckOpen(partial).ok()) {
        RETURN_IF_ERROR(Read(partial.out, Content::kAccumulator));
        RETURN_IF_ERROR(Read(partial.lse, Content::kLse));
        if (facts_[partial.out].parts.size() != 1)
          return Fault("buffer ", partial.out, " is not one state");
        keys = &ledger_.attended[facts_[partial.out].parts[0].source];
      }
      facts_[merge.state.out].cover.Add(*keys, visible);
    }
    return absl::OkStatus();
  }

  absl::Status Do(const Merge& merge) {
    RETURN_IF_ERROR(CheckOpen(merge.state));
    if (problem_.kind != Problem::Kind::kMerge) return MergeStates(merge);
    if (2 * merge.partials.size() != problem_.inputs.size())
      return Fault("partial results are missing");
    const Buffer& state = buffer(merge.state.out);
    for (size_t i = 0; i < merge.partials.size(); ++i) {
      const State partial = merge.partials[i];
      RETURN_IF_ERROR(Read(partial.out, Content::kPartialOut));
      RETURN_IF_ERROR(Read(partial.lse, Content::kPartialLse));
      if (!SameShape(partial.out, partial.lse) || buffer(partial.out).heads != state.heads ||
          buffer(partial.out).tokens != Intersect(state.tokens, problem_.inputs[2 * i].tokens())) {
        return Fault("partial result ", i, " has the wrong rows");
      }
    }
    ++facts_[merge.state.out].merges;
    return absl::OkStatus();
  }

  absl::Status Do(const Finish& finish) {
    Claim(finish.out, Facts::kComplete);
    RETURN_IF_ERROR(CheckOpen(finish.state));
    if (!SameShape(finish.out, finish.state.out)) return Fault("the output is for other queries");
    RETURN_IF_ERROR(ReadQueriesOf(finish.state, finish.queries));
    RETURN_IF_ERROR(ReadBiasesOf(finish.state));
    const Buffer& state = buffer(finish.state.out);
    const Facts facts = std::exchange(facts_[finish.state.out], {});
    if (facts.merges != (problem_.kind == Problem::Kind::kMerge ? 1 : 0)) {
      return Fault("the partial results were merged ", facts.merges, " times");
    }
    facts_[finish.state.lse] = {Facts::kComplete};
    return In("visible keys",
              facts.cover.CheckTiles(VisibleKeys(problem_, state.tokens), state.heads));
  }

  const Problem& problem_;
  const Schedule& schedule_;
  int rank_;
  Ledger& ledger_;
  size_t next_ = 0;
  const Exchange* pending_ = nullptr;  // Sent, and yet to be received.
  BufferId pages_ = kNoBuffer;
  std::vector<Facts> facts_;
  std::map<int64_t, BufferId> owners_;  // The buffers that hold memory now, by where they end.
};

absl::Status CheckOutputs(const Problem& problem, std::span<const Schedule> schedules) {
  std::vector<Cover> covers(problem.outputs.size());
  for (const Schedule& schedule : schedules) {
    for (const Port& port : schedule.outputs) {
      covers[port.tensor].Add(schedule.buffers[port.buffer].tokens,
                              schedule.buffers[port.buffer].heads);
    }
  }
  for (size_t i = 0; i < covers.size(); ++i) {
    const WireTensor& output = problem.outputs[i];
    // The gradient of a key in no query's band is zero, and no rank holds it.
    const IndexSet tokens = i >= kKeyGradientOutput
                                ? KeysInBand(problem, IndexSet({0, problem.query_count()}))
                                : output.tokens();
    RETURN_IF_ERROR(In(output.info.name, covers[i].CheckTiles(tokens, {0, output.heads})));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status DryRun(const Problem& problem, std::span<const Schedule> schedules) {
  Ledger ledger;
  std::vector<RankRun> ranks;
  ranks.reserve(schedules.size());
  for (const Schedule& schedule : schedules)
    ranks.emplace_back(problem, schedule, static_cast<int>(ranks.size()), ledger);
  const auto on_all = [&](auto phase) -> absl::Status {
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      if (const absl::Status status = phase(ranks[rank]); !status.ok())
        return In(absl::StrCat("rank ", rank), status);
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(on_all([](RankRun& rank) { return rank.Begin(); }));
  for (int round = 0; round < schedules[0].rounds; ++round) {
    // The first call stops once the rank has sent, and the second goes on from receiving.
    for (int half = 0; half < 2; ++half)
      RETURN_IF_ERROR(on_all([&](RankRun& rank) { return rank.Play(round); }));
  }
  RETURN_IF_ERROR(on_all([](RankRun& rank) { return rank.End(); }));
  RETURN_IF_ERROR(CheckOutputs(problem, schedules));
  for (const auto& [place, tokens, heads, delivered] : ledger.contributions)
    RETURN_IF_ERROR(In("the key gradients of " + place, delivered.CheckTiles(tokens, heads)));
  return absl::OkStatus();
}

}  // namespace ringfold

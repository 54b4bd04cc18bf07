#include "engine/schedule/builder.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <utility>

#include "engine/base/util.h"

namespace ringfold {
namespace {

constexpr int64_t kResidentOffset = int64_t{1} << 60;
constexpr int64_t kBoundOffset = int64_t{1} << 61, kBoundPitch = int64_t{1} << 57;

// First-fit allocation in an unbounded address space.
class Arena {
 public:
  int64_t Take(int64_t bytes) {
    const auto gap =
        std::ranges::find_if(gaps_, [&](const auto& g) { return g.second - g.first >= bytes; });
    const auto [begin, end] = *gap;
    gaps_.erase(gap);
    if (begin + bytes < end) gaps_[begin + bytes] = end;
    return begin;
  }

  void Give(int64_t begin, int64_t bytes) {
    int64_t end = begin + bytes;
    if (const auto next = gaps_.extract(end)) end = next.mapped();
    const auto above = gaps_.lower_bound(begin);
    if (above != gaps_.begin() && std::prev(above)->second == begin)
      begin = std::prev(above)->first;
    gaps_[begin] = end;
  }

 private:
  std::map<int64_t, int64_t> gaps_ = {{0, std::numeric_limits<int64_t>::max()}};  // Begin to end.
};

}  // namespace

ScheduleBuilder::ScheduleBuilder(const Problem& problem, const Schedule& model)
    : problem_(problem), schedule_{model.buffers, model.inputs, model.outputs} {}

void ScheduleBuilder::Bind(BufferId id) {
  const int64_t earlier = std::ranges::count_if(schedule_.buffers, &Buffer::bound);
  schedule_.buffers[id].bound = true;
  schedule_.buffers[id].offset = kBoundOffset + earlier * kBoundPitch;
}

BufferId ScheduleBuilder::AddBoundTwin(BufferId id) {
  const BufferId twin = AddBuffer(buffer(id).content, buffer(id).tokens, buffer(id).heads);
  Bind(twin);
  for (auto* ports : {&schedule_.inputs, &schedule_.outputs}) {
    for (Port& port : *ports) port.buffer = port.buffer == id ? twin : port.buffer;
  }
  return twin;
}

int64_t ScheduleBuilder::RowBytes(Content content) const {
  switch (content) {
    case Content::kQueries:
      return problem_.query_row().bytes;
    case Content::kKeyGradients:
      return (problem_.head_dim + problem_.value_dim) * SizeOf(DType::kFloat32);
    case Content::kKeyValues:
    case Content::kKeyOutput:
      return problem_.key_value_bytes();
    case Content::kMask:
      return problem_.inputs[kMaskInput].row_bytes;
    case Content::kBiases:
      return sizeof(RowBias);
    case Content::kOutput:
      return problem_.result_dim() * SizeOf(problem_.result_dtype());
    case Content::kAccumulator:
    case Content::kPartialOut:
      return problem_.result_dim() * SizeOf(DType::kFloat32);
    case Content::kLse:
    case Content::kPartialLse:
      break;
  }
  return SizeOf(DType::kFloat32);
}

BufferId ScheduleBuilder::AddBuffer(Content content, IndexSet tokens, Range heads) {
  schedule_.buffers.push_back({content, std::move(tokens), heads, RowBytes(content)});
  return static_cast<BufferId>(schedule_.buffers.size() - 1);
}

void ScheduleBuilder::MakeInterchangeable(std::span<const BufferId> ids) {
  int64_t largest = 0;
  for (const BufferId id : ids) largest = std::max(largest, buffer(id).bytes());
  for (const BufferId id : ids) schedule_.buffers[id].room = std::max(buffer(id).room, largest);
}

BufferId ScheduleBuilder::InputQueries(IndexSet tokens, Range heads) {
  const BufferId id = AddBuffer(Content::kQueries, std::move(tokens), heads);
  schedule_.inputs.push_back({kQueryInput, id});
  if (problem_.is_backward()) {
    const QueryRow row = problem_.query_row();
    int tensor = static_cast<int>(problem_.inputs.size()) - 3;
    for (const int64_t column : {row.dout, row.out, row.lse})
      schedule_.inputs.push_back({tensor++, id, column});
  }
  return id;
}

BufferId ScheduleBuilder::InputKeyValues(IndexSet tokens, Range kv_heads) {
  const BufferId id = AddBuffer(Content::kKeyValues, std::move(tokens), kv_heads);
  schedule_.inputs.push_back({kKeyInput, id});
  if (!problem_.is_latent) schedule_.inputs.push_back({kValueInput, id, problem_.value_column()});
  return id;
}

BufferId ScheduleBuilder::InputMask(const IndexSet& queries, Range heads) {
  const std::optional<DenseMask>& mask = problem_.dense_mask;
  if (!mask) return kNoBuffer;
  const BufferId id = AddBuffer(Content::kMask, mask->TokensOf(queries), mask->HeadsOf(heads));
  schedule_.inputs.push_back({kMaskInput, id});
  return id;
}

State ScheduleBuilder::InputPartial(int index, const IndexSet& tokens) {
  const int out_tensor = 2 * index;
  const WireTensor& wire = problem_.inputs[out_tensor];
  const IndexSet held = Intersect(tokens, wire.tokens());
  const State partial{AddBuffer(Content::kPartialOut, held, {0, problem_.heads}),
                      AddBuffer(Content::kPartialLse, held, {0, problem_.heads})};
  schedule_.buffers[partial.out].row_bytes = wire.row_bytes;  // Each has its own type.
  schedule_.inputs.push_back({out_tensor, partial.out});
  schedule_.inputs.push_back({out_tensor + 1, partial.lse});
  return partial;
}

BufferId ScheduleBuilder::Resident(IndexSet tokens) {
  const Range heads{0, problem_.kv_heads};
  const BufferId appended =
      InputKeyValues(Intersect(tokens, problem_.inputs[kKeyInput].tokens()), heads);
  const BufferId id = AddBuffer(Content::kKeyValues, std::move(tokens), heads);
  schedule_.buffers[id].offset = kResidentOffset;
  schedule_.buffers[id].resident = true;
  Add(Copy{{{appended, id}}});
  return id;
}

void ScheduleBuilder::Output(State result) {
  schedule_.outputs = {{kOutOutput, result.out}};
  if (!problem_.is_backward() || !problem_.sinks.empty())
    schedule_.outputs.push_back({kLseOutput, result.lse});
}

void ScheduleBuilder::OutputKeyGradients(BufferId rounded) {
  schedule_.outputs.push_back({kKeyGradientOutput, rounded});
  schedule_.outputs.push_back(
      {kValueGradientOutput, rounded, problem_.inputs[kKeyInput].row_bytes});
}

State ScheduleBuilder::Begin(const IndexSet& tokens, Range heads, BufferId mask) {
  Reset reset{
      {AddBuffer(Content::kAccumulator, tokens, heads), AddBuffer(Content::kLse, tokens, heads)}};
  if (problem_.has_biases()) {
    reset.state.biases = AddBuffer(Content::kBiases, tokens, problem_.BiasHeadsOf(heads));
    reset.mask = mask;
  }
  Add(reset);
  return reset.state;
}

State ScheduleBuilder::End(State state) {
  const BufferId out =
      AddBuffer(Content::kOutput, buffer(state.out).tokens, buffer(state.out).heads);
  Add(Finish{state, out});
  return {out, state.lse};
}

void ScheduleBuilder::Add(Operation operation) {
  const auto is_empty = [&](BufferId id) { return buffer(id).bytes() == 0; };
  if (auto* copy = std::get_if<Copy>(&operation)) {
    std::erase_if(copy->moves,
                  [&](Copy::Move move) { return is_empty(move.from) || is_empty(move.to); });
    if (copy->moves.empty()) return;
  } else if (auto* exchange = std::get_if<Exchange>(&operation)) {
    for (auto* messages : {&exchange->sends, &exchange->receives}) {
      std::erase_if(*messages,
                    [&](const auto& message) { return BytesOf(schedule_, message) == 0; });
    }
    if (exchange->sends.empty() && exchange->receives.empty()) return;
  } else if (const auto* attend = std::get_if<Attend>(&operation)) {
    if (is_empty(attend->queries) || is_empty(attend->key_values)) return;
  } else if (const auto* sum = std::get_if<Sum>(&operation)) {
    if (is_empty(sum->to) || (sum->keeps && sum->terms.empty())) return;
  }
  schedule_.steps.push_back({std::move(operation), round_});
}

Schedule ScheduleBuilder::Build() && {
  schedule_.rounds = round_ + 1;
  PlaceBuffers();
  OrderLanes();
  return std::move(schedule_);
}

void ScheduleBuilder::PlaceBuffers() {
  // Time 0 is the upload, time i + 1 is step i, and the download comes last.
  const int64_t download = std::ssize(schedule_.steps) + 1;
  std::vector<Range> lives(schedule_.buffers.size());
  const auto use = [&](BufferId id, int64_t time) {
    lives[id] = {lives[id].empty() ? time : lives[id].begin, time + 1};
  };
  for (const Port& port : schedule_.inputs) use(port.buffer, 0);
  for (int64_t i = 0; i < std::ssize(schedule_.steps); ++i) {
    ForEachAccess(schedule_, schedule_.steps[i].operation,
                  [&](const Access& a) { use(a.buffer, i + 1); });
  }
  for (const Port& port : schedule_.outputs) use(port.buffer, download);

  struct Change {
    int64_t time;
    bool is_birth;
    BufferId id;
    auto operator<=>(const Change&) const = default;
  };
  std::vector<Change> changes;
  for (BufferId id = 0; id < std::ssize(lives); ++id) {
    if (!buffer(id).in_workspace()) continue;
    schedule_.buffers[id].offset = 0;
    if (lives[id].empty() || buffer(id).bytes() == 0) continue;
    changes.push_back({lives[id].begin, true, id});
    changes.push_back({lives[id].end, false, id});
  }
  std::ranges::sort(changes);
  Arena arena;
  for (const Change& change : changes) {
    Buffer& placed = schedule_.buffers[change.id];
    const int64_t room = RoundUp(std::max(placed.room, placed.bytes()), kBufferAlignment);
    if (change.is_birth) {
      placed.offset = arena.Take(room);
      schedule_.workspace_bytes =
          std::max(schedule_.workspace_bytes, placed.offset + placed.bytes());
    } else {
      arena.Give(placed.offset, room);
    }
  }
}

void ScheduleBuilder::OrderLanes() {
  // For each lane, its steps that the other lane has not yet waited for.
  std::array<std::vector<std::pair<int, Footprint>>, kLanes> unawaited;
  for (int i = 0; i < std::ssize(schedule_.steps); ++i) {
    Step& step = schedule_.steps[i];
    Footprint footprint = Footprint::Of(schedule_, step.operation);
    auto& others = unawaited[1 - step.lane()];
    const auto latest = std::find_if(others.rbegin(), others.rend(), [&](const auto& other) {
      return footprint.ConflictsWith(other.second);
    });
    if (latest != others.rend()) {
      step.after = latest->first;
      others.erase(others.begin(), latest.base());
    }
    unawaited[step.lane()].emplace_back(i, std::move(footprint));
  }
}

}  // namespace ringfold

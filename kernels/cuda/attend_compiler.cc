#include "kernels/cuda/attend_compiler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "engine/problem/patches.h"
#include "kernels/cuda/attend_builder.h"

namespace ringfold::cuda {
namespace {

// The buffer that a kernel may write the result to, if there is one.
BufferId ResultOf(const CompileContext& c) {
  const Schedule& schedule = c.addresses.schedule();
  return c.FinishOnlyRounds() && HasResultApart(schedule) ? FinishOfSoleAttend(schedule)->out
                                                          : kNoBuffer;
}

IndexSet QueriesWithOneBlock(std::span<const Block> blocks) {
  IndexSet queries;
  for (size_t i = 0; i < blocks.size(); ++i) {
    const auto differs = [&](size_t j) {
      return j >= blocks.size() || blocks[j].queries != blocks[i].queries;
    };
    if (differs(i - 1) && differs(i + 1)) queries.Append(blocks[i].queries);
  }
  return queries;
}

Operands<Strides> StridesOf(const CompileContext& c, const Attend& attend, BufferId result) {
  const auto of = [&](BufferId id) { return c.StridesOf(id); };
  const QueryRow row = c.problem.query_row();
  const Strides gradients = of(attend.gradients);
  return {.q = of(attend.queries),
          .k = of(attend.key_values),
          .v = c.StridesOf(attend.key_values, c.problem.value_column()),
          .mask = c.MaskStridesOf(attend.mask),
          .biases = c.MaskStridesOf(attend.state.biases),
          .dout = c.StridesOf(attend.queries, row.dout),
          .out = c.StridesOf(attend.queries, row.out),
          .lse = c.StridesOf(attend.queries, row.lse),
          .sums = of(attend.state.out),
          .stats = of(attend.state.lse),
          .dk = gradients,
          .dv = gradients,
          .result = of(result)};
}

Operands<Address> RowsOf(const CompileContext& c, const Attend& attend, BufferId result,
                         int64_t query, int64_t key, int64_t head) {
  const Problem& problem = c.problem;
  const int64_t kv_head = head / problem.group();
  Operands<Address> at{.q = c.Row(attend.queries, query, head),
                       .k = c.Row(attend.key_values, key, kv_head),
                       .sums = c.Row(attend.state.out, query, head),
                       .stats = c.Row(attend.state.lse, query, head)};
  at.v = c.Row(attend.key_values, key, kv_head, c.problem.value_column());
  if (result != kNoBuffer) at.result = c.Row(result, query, head);
  if (const auto& mask = problem.dense_mask) {
    const int64_t mask_head = mask->HeadsOf({head, head + 1}).begin;
    at.mask = c.Row(attend.mask, mask->TokenOf(query), mask_head) +
              mask->ColumnOf(key) * SizeOf(mask->dtype);
    if (problem.has_biases())
      at.biases = c.Row(attend.state.biases, query, problem.BiasHeadsOf({head, head + 1}).begin);
  }
  if (problem.is_backward()) {
    const QueryRow row = problem.query_row();
    at.dout = c.Row(attend.queries, query, head, row.dout);
    at.out = c.Row(attend.queries, query, head, row.out);
    at.lse = c.Row(attend.queries, query, head, row.lse);
    at.dk = c.Row(attend.gradients, key, kv_head);
    at.dv = at.dk + problem.head_dim * sizeof(float);
  }
  return at;
}

}  // namespace

Stretches CutIntoStretches(const CompileContext& c, const Attend& attend) {
  // Our kernels' patches have sides of up to 2^15, so a square of this side has 4096 of them.
  constexpr double kLongestSide = 1 << 21;
  constexpr size_t kMostBlocks = 1 << 14;
  const Range heads = HeadsOf(c.problem, c.addresses.schedule(), attend);
  if (heads.empty()) return {};
  const KernelTraits& family =
      c.kernels.families[KernelChoice(c.problem, c.kernels.families).first()];
  const double exact =
      std::sqrt(c.resources.stretch_seconds / PairSeconds(c.problem, heads, family));
  const auto side = static_cast<int64_t>(
      std::bit_floor(static_cast<uint64_t>(std::clamp(exact, 1.0, kLongestSide))));

  const std::vector<Block> blocks =
      BlocksOf(c.problem, c.buffer(attend.queries).tokens, c.buffer(attend.key_values).tokens);
  Stretches stretches;
  std::vector<Range> cut;
  int64_t room = 0;  // In the last stretch.
  for (const Block& block : blocks) {
    int64_t pairs = block.pairs(), height = side, width = side;
    if (CostsOnlyItsPicks(c.problem)) {
      pairs = std::min(pairs, block.queries.size() * PairsForPicks(c.problem));
      height = CeilDiv(side * side, PairsForPicks(c.problem));
      width = block.keys.size();
    }
    if (pairs > side * side) {
      cut.push_back(block.queries);
      for (const Block& square : CutIntoPatches(c.problem, {&block, 1}, height, width))
        stretches.blocks.push_back({square.Part(square.queries, square.keys)});
      room = 0;
      continue;
    }
    if (room <= 0 || stretches.blocks.back().size() == kMostBlocks) {
      stretches.blocks.emplace_back();
      room = side * side;
    }
    stretches.blocks.back().push_back(block);
    room -= pairs;
  }
  if (ResultOf(c) != kNoBuffer)
    stretches.finishable = Subtract(QueriesWithOneBlock(blocks), IndexSet::Of(std::move(cut)));
  return stretches;
}

AttendPlan CompileStretch(const CompileContext& c, const Attend& attend, const Stretches& stretches,
                          size_t index, Table& table) {
  const BufferId result = ResultOf(c);
  const AttendTask task{
      .problem = c.problem,
      .heads = HeadsOf(c.problem, c.addresses.schedule(), attend),
      .at = [&](int64_t query, int64_t key,
                int64_t head) { return RowsOf(c, attend, result, query, key, head); },
      .strides = StridesOf(c, attend, result),
      .keys_are_paged = c.buffer(attend.key_values).resident,
      .key_mask = c.key_mask,
      .slopes = c.slopes,
      .tree_mask = c.tree_mask,
      .sparse = c.sparse,
      .finishable = stretches.finishable,
      .resources = c.resources,
      .table = table};
  return c.kernels.Plan(task, stretches.blocks[index]);
}

}  // namespace ringfold::cuda

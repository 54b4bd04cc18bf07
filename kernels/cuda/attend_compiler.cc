#include "kernels/cuda/attend_compiler.h"

#include <utility>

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
  const Strides queries = of(attend.queries), keys = of(attend.key_values),
                gradients = of(attend.gradients);
  return {.q = queries,
          .k = keys,
          .v = keys,
          .mask = c.MaskStridesOf(attend.mask),
          .biases = c.MaskStridesOf(attend.state.biases),
          .dout = queries,
          .out = queries,
          .lse = queries,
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
  at.v = at.k + problem.head_dim * SizeOf(problem.dtype);
  if (result != kNoBuffer) at.result = c.Row(result, query, head);
  if (const auto& mask = problem.dense_mask) {
    const int64_t mask_head = mask->HeadsOf({head, head + 1}).begin;
    at.mask = c.Row(attend.mask, mask->TokenOf(query), mask_head) +
              mask->ColumnOf(key) * SizeOf(mask->dtype);
    if (problem.has_biases()) at.biases = c.Row(attend.state.biases, query, mask_head);
  }
  if (problem.is_backward()) {
    const QueryRow row = problem.query_row();
    at.dout = at.q + row.dout;
    at.out = at.q + row.out;
    at.lse = at.q + row.lse;
    at.dk = c.Row(attend.gradients, key, kv_head);
    at.dv = at.dk + problem.head_dim * sizeof(float);
  }
  return at;
}

}  // namespace

std::vector<Batch> CompileAttend(CompileContext& c, const Attend& attend) {
  const Range heads = HeadsOf(c.problem, c.addresses.schedule(), attend);
  if (heads.empty()) return {};
  const Buffer& key_values = c.buffer(attend.key_values);
  std::vector<Block> blocks =
      BlocksOf(c.problem, c.buffer(attend.queries).tokens, key_values.tokens);
  const BufferId result = ResultOf(c);
  const AttendTask task{
      .problem = c.problem,
      .heads = heads,
      .at = [&](int64_t query, int64_t key,
                int64_t head) { return RowsOf(c, attend, result, query, key, head); },
      .strides = StridesOf(c, attend, result),
      .keys_are_paged = key_values.resident,
      .key_mask = c.key_mask,
      .slopes = c.slopes,
      .finishable = result == kNoBuffer ? IndexSet() : QueriesWithOneBlock(blocks),
      .resources = c.resources,
      .table = c.table};
  AttendPlan plan = c.kernels.Plan(task, std::move(blocks));
  c.finished = IndexSet::Of(std::move(plan.finished));
  double seconds = 0;
  for (Batch& batch : plan.batches)
    batch.work_before = std::exchange(seconds, seconds + batch.seconds);
  for (Batch& batch : plan.batches) batch.work_before /= seconds;
  return std::move(plan.batches);
}

}  // namespace ringfold::cuda

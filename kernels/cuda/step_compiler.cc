#include "kernels/cuda/step_compiler.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "absl/functional/overload.h"
#include "kernels/cuda/row_launch.h"

namespace ringfold::cuda {
namespace {

// The only batch of a step whose kernel gives each warp a row.
template <typename Params>
std::vector<Batch> OverRows(int kernel, const Params& params) {
  if (params.rows == 0) return {};
  return {{{KernelLaunch{kernel, CeilDiv(params.rows, kRowsPerBlock), params}}}};
}

// The only batch of a step that gathers records.
template <typename Gathered>
std::vector<Batch> OverRecords(Table& table, Gathered& gathered) {
  Batch batch;
  gathered.AppendTo(batch.launches, table);
  return {std::move(batch)};
}

GradientRowParams GradientRows(const CompileContext& c, State state, BufferId queries) {
  const Buffer& held = c.buffer(queries);
  const RowView* view = c.addresses.ViewOf(queries);
  // Bound rows are counted from their tensor's first token.
  const int64_t own_first = held.tokens.runs()[0].begin,
                first = view != nullptr ? view->tokens.runs()[0].begin : own_first;
  const auto rows_of = [&](int64_t column) {
    const RowView* own = c.addresses.ViewOf(queries, column);
    const Strides strides = c.StridesOf(queries, column);
    return BatchedRows{c.Row(queries, first, held.heads.begin, column),
                       own != nullptr ? own->batch_stride : 0, strides.token, strides.head};
  };
  const QueryRow row = c.problem.query_row();
  return {.dout = rows_of(row.dout),
          .out = rows_of(row.out),
          .lse = rows_of(row.lse),
          .first_token = view != nullptr ? view->tokens.OffsetOf(own_first) : 0,
          .batch_tokens = view != nullptr ? view->batch_tokens : held.tokens.size(),
          .dq = c.Start(state.out),
          .dots = c.Start(state.lse),
          .rows = c.RowsOf(state.out),
          .heads = Small(c.buffer(state.out).heads.size()),
          .head_dim = Small(c.problem.head_dim),
          .value_dim = Small(c.problem.value_dim),
          .lse_unit = c.problem.lse_base2 ? std::numbers::ln2_v<float> : 1,
          .dtype = static_cast<Element>(c.problem.dtype),
          .out_dtype = static_cast<Element>(c.problem.out_dtype)};
}

SurveyParams Survey(const CompileContext& c, Table& table, const Reset& reset,
                    const DenseMask& mask) {
  constexpr int64_t kMostInGroup = 256;  // A warp takes them one by one.
  const Buffer& biases = c.buffer(reset.state.biases);
  std::vector<SurveyRun> runs;
  int64_t groups = 0;
  ForEachBlock(c.problem, biases.tokens, [&](const Block& block) {
    const auto [lowest, highest] = block.band;
    const int64_t query = block.queries.begin, key = block.keys.begin;
    const std::optional<Sparsity>& sparsity = c.problem.sparsity;
    const Sparsity::Origin origin =
        sparsity ? sparsity->origins[block.sequence->row] : Sparsity::Origin();
    runs.push_back(
        {.first_group = groups,
         .mask = c.Row(reset.mask, mask.TokenOf(query), mask.HeadsOf(biases.heads).begin) +
                 mask.ColumnOf(key) * SizeOf(mask.dtype),
         .biases = c.Row(reset.state.biases, query, biases.heads.begin),
         .first_key = key,
         .queries = block.queries.size(),
         .keys = block.keys.size(),
         .lowest = lowest + query - key,
         .highest = highest + query - key,
         .group_size =
             mask.is_full() || sparsity ? 1 : std::min(kMostInGroup, highest - lowest + 1),
         .sequence = block.sequence->row,
         .first_query = query,
         .query_in_sequence = Small(query - origin.query),
         .key_in_sequence = Small(key - origin.key)});
    groups += CeilDiv(block.queries.size(), runs.back().group_size);
  });
  return {.runs = table.Add(runs),
          .key_mask = c.key_mask,
          .run_count = Small(std::ssize(runs)),
          .heads = Small(biases.heads.size()),
          .rows = groups * biases.heads.size(),
          .mask_dtype = static_cast<Element>(mask.dtype),
          .mask = c.MaskStridesOf(reset.mask),
          .biases = c.MaskStridesOf(reset.state.biases),
          .mask_key_stride = mask.keys > 1 ? SizeOf(mask.dtype) : 0,
          .sparse = c.sparse,
          .first_head = Small(biases.heads.begin)};
}

std::vector<Batch> CompileStep(const CompileContext& c, Table& table, const Reset& reset) {
  const int64_t rows = c.RowsOf(reset.state.lse);
  if (rows == 0) return {};
  std::vector<Batch> batches =
      c.problem.is_backward()
          ? OverRows(kBeginGradientsKernel, GradientRows(c, reset.state, reset.queries))
          : std::vector<Batch>{{{ClearLaunch{c.Start(reset.state.lse), rows}}}};
  if (const auto& mask = c.problem.dense_mask; mask && reset.state.biases != kNoBuffer) {
    for (Batch& survey : OverRows(kSurveyKernel, Survey(c, table, reset, *mask)))
      batches[0].launches.push_back(std::move(survey.launches[0]));
  }
  return batches;
}

std::vector<Batch> CompileStep(const CompileContext& c, Table& table, const Copy& copy) {
  const auto address = [](const Strided& rows) { return reinterpret_cast<Address>(rows.data); };
  const auto strides = [](const Strided& rows) {
    return Strides{rows.token_stride, rows.head_stride};
  };
  CopyLaunch copies;
  std::vector<RowConversion> conversions;
  int64_t converted = 0;
  for (const Copy::Move move : copy.moves) {
    const IndexSet tokens = Intersect(c.buffer(move.from).tokens, c.buffer(move.to).tokens);
    c.addresses.ForEachCopy(move, tokens, [&](Addresses::Rows rows) {
      if (c.buffer(move.to).resident) {
        rows.to.data += c.resources.to_writable_page;
        if (rows.scales.data != nullptr) rows.scales.data += c.resources.to_writable_page;
      }
      const auto& [from, to, count, heads, bytes, alignment, scales, encodes] = rows;
      if (scales.data == nullptr)
        return copies.Add(address(from), strides(from), address(to), strides(to), count, heads,
                          bytes, alignment);
      const Strided &plain = encodes ? from : to, &codes = encodes ? to : from;
      conversions.push_back({converted, address(plain), address(codes), address(scales),
                             strides(plain), strides(codes), strides(scales), Small(heads),
                             Small(bytes / SizeOf(c.problem.dtype)), encodes});
      converted += count * heads;
    });
  }
  std::vector<Batch> batches = OverRecords(table, copies);
  for (Batch& batch : OverRows(
           kConvertKernel, ConversionParams{table.Add(conversions), Small(std::ssize(conversions)),
                                            converted, static_cast<Element>(c.problem.dtype)}))
    batches[0].launches.push_back(std::move(batch.launches[0]));
  return batches;
}

std::vector<Batch> CompileStep(const CompileContext& c, Table& table, const Merge& merge) {
  const Buffer& state = c.buffer(merge.state.out);
  if (state.bytes() == 0) return {};
  std::vector<Partial> partials;
  for (size_t i = 0; i < merge.partials.size(); ++i) {
    const State partial = merge.partials[i];
    const PartialFormat format = FormatOf(c.problem, i);
    const IndexSet common = Intersect(state.tokens, c.buffer(partial.out).tokens);
    for (const Range run : common.runs()) {
      partials.push_back({c.Row(partial.out, run.begin, state.heads.begin),
                          c.Row(partial.lse, run.begin, state.heads.begin),
                          state.tokens.OffsetOf(run.begin), run.size(),
                          format.lse_base2 ? std::numbers::ln2_v<float> : 1,
                          static_cast<Element>(format.dtype)});
    }
  }
  MergeParams params = c.Merging(merge.state);
  params.partials = table.Add(partials);
  params.partial_count = Small(std::ssize(partials));
  return {{{MergeLaunch(params)}}};
}

// A Finish that only rounds, in whole chunks of 8 elements.
std::vector<Batch> RoundRest(const CompileContext& c, Table& table, const Finish& finish) {
  const Buffer& out = c.buffer(finish.out);
  RunLaunch rounding(kRoundKernel, {.heads = Small(out.heads.size()),
                                    .dim = Small(c.problem.value_dim),
                                    .from = c.StridesOf(finish.state.out),
                                    .from_lse = c.StridesOf(finish.state.lse),
                                    .to = c.StridesOf(finish.out),
                                    .dtype = static_cast<Element>(c.problem.out_dtype)});
  const IndexSet rest = Subtract(out.tokens, c.finished);
  for (const Range run : rest.runs()) {
    const auto row = [&](BufferId id) { return c.Row(id, run.begin, out.heads.begin); };
    rounding.Add({.from = row(finish.state.out),
                  .from_lse = row(finish.state.lse),
                  .to = row(finish.out),
                  .tokens = run.size()});
  }
  return OverRecords(table, rounding);
}

std::vector<Batch> CompileStep(const CompileContext& c, Table& table, const Finish& finish) {
  const Buffer& out = c.buffer(finish.out);
  if (out.bytes() == 0) return {};
  if (c.problem.is_backward()) {
    GradientRowParams params = GradientRows(c, finish.state, finish.queries);
    params.result = c.Start(finish.out);
    params.sinks = c.SinksFrom(out.heads.begin);
    return OverRows(kFinishGradientsKernel, params);
  }
  if (c.FinishOnlyRounds()) return RoundRest(c, table, finish);
  MergeParams params = c.Merging(finish.state);
  params.result = c.Start(finish.out);
  params.result_dtype = static_cast<Element>(c.problem.out_dtype);
  params.sinks = c.SinksFrom(out.heads.begin);
  if (const BufferId biases = finish.state.biases; biases != kNoBuffer) {
    params.biases = c.Start(biases);
    params.rows_per_bias = Small(out.heads.size() / c.buffer(biases).heads.size());
  }
  params.lse_scale = c.problem.lse_base2 ? std::numbers::log2e_v<float> : 1;
  return {{{MergeLaunch(params)}}};
}

std::vector<Batch> CompileStep(const CompileContext& c, Table& table, const Sum& sum) {
  const Buffer& to = c.buffer(sum.to);
  std::vector<Term> terms;
  std::vector<TermRun> runs;
  for (const BufferId id : sum.terms) {
    const IndexSet tokens = Intersect(to.tokens, c.buffer(id).tokens);
    const Range heads = Intersect(to.heads, c.buffer(id).heads);
    if (tokens.empty() || heads.empty()) continue;
    terms.push_back({Small(std::ssize(runs)), Small(std::ssize(tokens.runs())),
                     Small(heads.begin - to.heads.begin), Small(heads.size()),
                     c.buffer(id).token_bytes()});
    for (const Range run : tokens.runs())
      runs.push_back(
          {to.tokens.OffsetOf(run.begin), run.size(), c.Row(id, run.begin, heads.begin)});
  }
  const DType dtype = to.content == Content::kKeyOutput ? c.problem.dtype : DType::kFloat32;
  return OverRows(kSumKernel, SumParams{.terms = table.Add(terms),
                                        .runs = table.Add(runs),
                                        .term_count = Small(std::ssize(terms)),
                                        .to = c.Start(sum.to),
                                        .dtype = static_cast<Element>(dtype),
                                        .keeps = sum.keeps,
                                        .rows = c.RowsOf(sum.to),
                                        .heads = Small(to.heads.size()),
                                        .dim = Small(c.problem.head_dim + c.problem.value_dim)});
}

}  // namespace

std::vector<Batch> CompileRowStep(const CompileContext& c, const Operation& operation,
                                  Table& table) {
  return std::visit(absl::Overload{[](const Exchange&) { return std::vector<Batch>(); },
                                   [](const Attend&) { return std::vector<Batch>(); },
                                   [&](const auto& step) { return CompileStep(c, table, step); }},
                    operation);
}

}  // namespace ringfold::cuda

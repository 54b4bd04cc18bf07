// The bench command.

#include <algorithm>
#include <iostream>
#include <optional>
#include <utility>

#include "app/commands.h"
#include "app/display.h"
#include "app/groups.h"
#include "app/requests.h"
#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold::cli {
namespace {

struct Discard final : TensorSink {
  absl::Status Begin(const std::vector<TensorInfo>&) override { return absl::OkStatus(); }
  absl::Status Write(int, int64_t, std::span<const std::byte>) override { return absl::OkStatus(); }
};

struct Sample {
  double seconds = 0;  // As the client saw it.
  v1::Summary summary;
};

struct Series {
  std::string strategy;
  v1::AttendOptions options;
  std::vector<Sample> samples;
};

void Print(std::vector<Series>& all, bool as_json) {
  Json json = Json::array();
  std::vector<std::vector<std::string>> table = {{"strategy", "ran", "time", "predicted", "upload",
                                                  "compute", "download", "GFLOP/s",
                                                  "between ranks"}};
  for (Series& series : all) {
    Json seconds = Json::array();
    for (const Sample& sample : series.samples) seconds.push_back(sample.seconds);
    std::ranges::sort(series.samples, {}, &Sample::seconds);
    const auto& [median, summary] = series.samples[series.samples.size() / 2];
    const double predicted =
        summary.predicted_compute_seconds() + summary.predicted_transfer_seconds();
    int64_t sent = 0;
    for (const v1::RankUsage& rank : summary.ranks()) sent += rank.sent_bytes();
    json.push_back({{"strategy", series.strategy},
                    {"ran", StrategyLabel(summary)},
                    {"median_seconds", median},
                    {"predicted_seconds", predicted},
                    {"seconds", seconds},
                    {"summary", ToJson(summary)}});
    table.push_back({series.strategy, StrategyLabel(summary), FormatSeconds(median),
                     FormatSeconds(predicted), FormatSeconds(summary.phases().upload()),
                     FormatSeconds(summary.phases().compute()),
                     FormatSeconds(summary.phases().download()),
                     absl::StrFormat("%.1f", summary.flops() / median / 1e9), FormatBytes(sent)});
  }
  as_json ? PrintJson(json) : PrintTable(table);
}

// Makes a context of the inputs' keys and values, and leaves them only the queries.
absl::StatusOr<Context> MoveToContext(const Target& target, std::vector<TensorSource>& inputs) {
  for (TensorSource& input : inputs) input.info.shape.erase(input.info.shape.begin());
  const TensorInfo &k = inputs[1].info, &v = inputs[2].info;
  v1::ContextSpec spec;
  spec.set_dtype(static_cast<v1::DataType>(k.dtype));
  spec.set_kv_heads(k.shape[1]);
  spec.set_head_dim(k.shape[2]);
  spec.set_value_dim(v.shape[2]);
  spec.set_ttl_seconds(60);  // In case the command is killed.
  ASSIGN_OR_RETURN(Context context, target.client.CreateContext(spec, target.call));
  RETURN_IF_ERROR(context.Append({inputs[1], inputs[2]}, target.call));
  inputs.resize(1);
  return context;
}

}  // namespace

absl::Status Run(const BenchFlags& flags) {
  ASSIGN_OR_RETURN(std::vector<TensorSource> inputs,
                   OpenInputs(flags.shape, flags.attention.format));
  if (flags.attention.ulysses_degree > 0 && std::ranges::count(flags.strategies, "hybrid") == 0) {
    return Invalid("--ulysses-degree goes with the strategy hybrid, which --strategies leaves out");
  }
  std::vector<Series> all;
  for (const std::string& strategy :
       flags.context ? std::vector<std::string>{"auto"} : flags.strategies) {
    ASSIGN_OR_RETURN(v1::AttendOptions options, ToOptions(flags.attention, strategy));
    if (strategy != "hybrid") options.clear_ulysses_degree();
    RETURN_IF_ERROR(CheckLocally(inputs, options).status());
    all.push_back({strategy, std::move(options)});
  }
  ASSIGN_OR_RETURN(const Target target, OpenTarget(flags.target, /*needs_rates=*/true));
  RETURN_IF_ERROR(
      target.client.GetStatus(target.call).status());  // So that no timed call connects.

  Result forward;
  if (flags.backward) {
    ASSIGN_OR_RETURN(forward, target.client.Attend(inputs, all.front().options, target.call));
    for (Series& series : all) series.options.set_seed(forward.summary.seed());
    inputs.push_back(View(forward.out.info, forward.out.data));
    inputs.push_back(View(forward.lse.info, forward.lse.data));
    inputs.push_back(
        View({"dout", forward.out.info.dtype, forward.out.info.shape}, forward.out.data));
  }

  std::optional<Context> context;
  if (flags.context) {
    ASSIGN_OR_RETURN(context, MoveToContext(target, inputs));
  }
  const auto run = [&](const v1::AttendOptions& options) -> absl::StatusOr<v1::Summary> {
    Discard sink;
    if (flags.backward) return target.client.Backward(inputs, options, sink, target.call);
    if (!context) return target.client.Attend(inputs, options, sink, target.call);
    ASSIGN_OR_RETURN(Result result, context->Attend(inputs, options, target.call));
    return std::move(result.summary);
  };

  // The strategies take turns, so that a drift in the machine's speed touches all alike.
  const int64_t calls = flags.repeats * std::ssize(all);
  {
    ProgressBar bar;
    for (int64_t call = 0; call < calls; ++call) {
      if (ProgressBar::IsPossible())
        bar.Show(CallPhase::kCompute, static_cast<double>(call) / static_cast<double>(calls));
      Series& series = all[call % std::ssize(all)];
      const double start = Now();
      ASSIGN_OR_RETURN(v1::Summary summary, run(series.options));
      series.samples.push_back({Now() - start, std::move(summary)});
    }
  }
  Print(all, flags.json);
  return context ? context->Drop(target.call) : absl::OkStatus();
}

}  // namespace ringfold::cli

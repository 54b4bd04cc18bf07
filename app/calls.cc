// The attend, backward, merge and status commands.

#include <iostream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "app/commands.h"
#include "app/display.h"
#include "app/groups.h"
#include "app/requests.h"
#include "client/safetensors.h"
#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold::cli {
namespace {

constexpr char kBoundaries[] = "cu_seqlens_q";

// A padded lse cannot be read without the sequences' boundaries, so its file keeps them.
std::vector<TensorSource> Extras(const std::vector<TensorSource>& inputs,
                                 const FormatFlags& format) {
  for (TensorSource input : inputs) {
    if (format.lse_layout != "padded" || !absl::EqualsIgnoreCase(input.info.name, kBoundaries))
      continue;
    input.info.name = kBoundaries;
    return {input};
  }
  return {};
}

void PrintSummary(const v1::Summary& summary, double seconds) {
  const v1::Phases& phases = summary.phases();
  std::cerr << absl::StrFormat(
      "%s on %d worker%s in %s: upload %s, compute %s",
      summary.strategy() == v1::STRATEGY_UNSPECIFIED ? "merge" : StrategyLabel(summary),
      summary.workers(), summary.workers() == 1 ? "" : "s", FormatSeconds(seconds),
      FormatSeconds(phases.upload()), FormatSeconds(phases.compute()));
  if (summary.flops() > 0)
    std::cerr << absl::StrFormat(" (%.1f GFLOP/s)", summary.flops() / phases.compute() / 1e9);
  if (phases.turn() > phases.compute() / 10)
    std::cerr << ", behind other calls " << FormatSeconds(phases.turn());
  std::cerr << ", download " << FormatSeconds(phases.download());
  if (summary.path() > 0 && summary.path() < std::ssize(kPathNames))
    std::cerr << ", " << kPathNames.at(summary.path());
  if (summary.seed() != 0) std::cerr << ", seed " << summary.seed();
  std::cerr << "\n";
}

using Send = absl::FunctionRef<absl::StatusOr<v1::Summary>(const Target&, TensorSink&)>;

// Opens the files first, so that a bad path costs no computation. `paths` are the inputs'.
absl::Status CallToFile(std::vector<std::string> paths, const OutputFlags& output,
                        const TargetFlags& flags, bool needs_rates,
                        std::vector<TensorSource> extras, Send send) {
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> file, OutputFile::Create(output.path));
  paths.push_back(output.path);
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> trace, OpenTrace(output.trace, paths));
  ASSIGN_OR_RETURN(Target target, OpenTarget(flags, needs_rates));

  const double start = Now();
  v1::Summary summary;
  {
    ProgressBar bar;
    if (!output.quiet && ProgressBar::IsPossible()) {
      target.call.on_progress = [&](CallPhase phase, double fraction) {
        bar.Show(phase, fraction);
      };
      target.call.on_retry = [](const absl::Status& status) {
        std::cerr << "\r\033[K" << status.message() << "; trying again\n";
      };
    }
    SafetensorsWriter writer(*file, std::move(extras));
    ASSIGN_OR_RETURN(summary, send(target, writer));
  }
  RETURN_IF_ERROR(file->Flush());  // Before the trace replaces a file.
  if (trace) RETURN_IF_ERROR(WriteTrace(summary.timeline(), "measured", *trace));
  RETURN_IF_ERROR(file->Commit());
  if (output.json) {
    PrintJson(ToJson(summary));
  } else if (!output.quiet) {
    PrintSummary(summary, Now() - start);
  }
  return absl::OkStatus();
}

// Numbers a file's out and lse, and adds them to `inputs`. The boundaries are added once.
absl::Status AddPartial(const std::string& path, size_t index, std::vector<TensorSource>& inputs) {
  ASSIGN_OR_RETURN(std::vector<TensorSource> tensors, OpenSafetensors(path));
  int found = 0;
  for (TensorSource& tensor : tensors) {
    const std::string name = absl::AsciiStrToLower(tensor.info.name);
    if (name == "out" || name == "lse") {
      tensor.info.name = absl::StrCat(name, ".", index);
      inputs.push_back(std::move(tensor));
      ++found;
      continue;
    }
    if (name != kBoundaries) {
      return Invalid(Quote(path), " holds the unknown tensor ", Quote(tensor.info.name),
                     "; expected out, lse and perhaps ", kBoundaries);
    }
    tensor.info.name = name;
    const auto earlier =
        std::ranges::find(inputs, name, [](const TensorSource& input) { return input.info.name; });
    if (earlier == inputs.end()) {
      inputs.push_back(std::move(tensor));
      continue;
    }
    ASSIGN_OR_RETURN(const std::string ours, ReadWhole(tensor));
    ASSIGN_OR_RETURN(const std::string theirs, ReadWhole(*earlier));
    bool same = tensor.info.shape == earlier->info.shape;
    for (int64_t i = 0; same && i < tensor.info.elements(); ++i) {
      same = LoadNumber(tensor.info.dtype, reinterpret_cast<const std::byte*>(ours.data()), i) ==
             LoadNumber(earlier->info.dtype, reinterpret_cast<const std::byte*>(theirs.data()), i);
    }
    if (!same)
      return Invalid(Quote(path), " holds another ", kBoundaries,
                     " than an earlier file; expected the same in each");
  }
  return found == 2 ? absl::OkStatus() : Invalid(Quote(path), " does not hold both out and lse");
}

absl::Status RunAttention(const AttendFlags& flags, bool backward) {
  ASSIGN_OR_RETURN(v1::AttendOptions options, ToOptions(flags.attention, flags.strategy));
  options.mutable_reporting()->set_timeline(flags.output.trace.has_value());
  ASSIGN_OR_RETURN(const std::vector<TensorSource> inputs, OpenSafetensors(flags.input));
  RETURN_IF_ERROR(CheckLocally(inputs, options, backward).status());
  return CallToFile({flags.input}, flags.output, flags.target, flags.strategy == "auto",
                    backward ? std::vector<TensorSource>() : Extras(inputs, flags.attention.format),
                    [&](const Target& target, TensorSink& sink) {
                      return backward ? target.client.Backward(inputs, options, sink, target.call)
                                      : target.client.Attend(inputs, options, sink, target.call);
                    });
}

}  // namespace

absl::Status Run(const AttendFlags& flags) { return RunAttention(flags, /*backward=*/false); }
absl::Status Run(const BackwardFlags& flags) { return RunAttention(flags, /*backward=*/true); }

absl::Status Run(const MergeFlags& flags) {
  v1::MergeOptions options;
  *options.mutable_format() = ToFormat(flags.format);
  options.mutable_row_offsets()->Assign(flags.row_offsets.begin(), flags.row_offsets.end());
  if (flags.rows) options.set_rows(*flags.rows);
  options.mutable_reporting()->set_timeline(flags.output.trace.has_value());
  std::vector<TensorSource> inputs;
  for (size_t i = 0; i < flags.inputs.size(); ++i)
    RETURN_IF_ERROR(AddPartial(flags.inputs[i], i, inputs));
  return CallToFile(flags.inputs, flags.output, flags.target, /*needs_rates=*/false,
                    Extras(inputs, flags.format), [&](const Target& target, TensorSink& sink) {
                      return target.client.Merge(inputs, options, sink, target.call);
                    });
}

}  // namespace ringfold::cli

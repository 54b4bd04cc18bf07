// The plan command.

#include "engine/strategy/plan.h"

#include <algorithm>
#include <iostream>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/match.h"
#include "app/commands.h"
#include "app/devices.h"
#include "app/display.h"
#include "app/groups.h"
#include "app/mask_picture.h"
#include "app/requests.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/problem/visibility.h"
#include "engine/schedule/verifier.h"
#include "engine/strategy/paths.h"
#include "engine/strategy/sample.h"
#include "engine/strategy/subgroup.h"
#include "kernels/cpu/cpu_backend.h"
#include "server/common/hardware_messages.h"
#include "server/worker/host.h"

namespace ringfold::cli {
namespace {

// All the schedules of a group grow with the square of its size.
constexpr int kMostUnsampled = 128, kMostVerified = 512;

bool Samples(const PlanFlags& flags, int world) {
  return world > kMostUnsampled && !flags.verify && !flags.svg;
}

struct Setting {
  int world = 0;
  Hardware hardware;
  std::string origin;  // Of the rates.
};

absl::StatusOr<Setting> FindSetting(const GroupFlags& flags) {
  Setting setting{flags.workers.value_or(0)};
  if (flags.hardware == "local") {
    // The default group has a link to measure. On CPUs, its workers get their share of the cores.
    GroupFlags sample = flags;
    sample.workers.reset();
    if (flags.device.threads == 0 && !PlaceOnGpus(flags.device, 0).ok() && flags.workers &&
        flags.device.backend != "cuda") {
      sample.device.threads = std::clamp(UsableCores() / *flags.workers, 1, cpu::kMaxThreads);
    }
    ASSIGN_OR_RETURN(const Target target, OpenTarget({.group = sample}, /*needs_rates=*/true));
    ASSIGN_OR_RETURN(const v1::GetStatusResponse status, target.client.GetStatus());
    ASSIGN_OR_RETURN(setting.hardware, ReadHardware(status.hardware()));
    setting.origin = absl::StrCat("rates measured here on ", status.world_size(), " x (",
                                  status.workers(0).device(), ")");
    if (setting.world == 0) setting.world = status.world_size();
    // CPU workers share the host's memory.
    if (status.backend() == "cpu")
      setting.hardware.memory_bytes =
          setting.hardware.memory_bytes * status.world_size() / setting.world;
  } else if (flags.device != DeviceFlags{}) {
    return Invalid("--backend, --threads, --gpus and --kernel go with --hardware local, not ",
                   Quote(flags.hardware));
  } else {
    ASSIGN_OR_RETURN(setting.hardware, LoadHardware(flags.hardware));
    setting.origin = absl::StrCat("the stated rates of ", Quote(setting.hardware.name));
    if (setting.world == 0) setting.world = 2;
  }
  if (flags.memory_limit) setting.hardware.memory_bytes = *flags.memory_limit;
  return setting;
}

absl::StatusOr<Problem> BuildProblem(const Request& request,
                                     const std::vector<TensorSource>& inputs) {
  std::string descriptors;
  for (const TensorInfo& descriptor : request.checked.descriptors) {
    ASSIGN_OR_RETURN(const std::string data,
                     ReadWhole(*std::ranges::find(inputs, descriptor.name,
                                                  [](const auto& t) { return t.info.name; })));
    descriptors += data;
  }
  return request.Build(descriptors);
}

// Unless the inputs are a backward pass's already, adds tensors in the place of out, lse and dout.
absl::Status AddBackwardInputs(const v1::AttendOptions& options,
                               std::vector<TensorSource>& inputs) {
  if (std::ranges::any_of(inputs, [](const TensorSource& t) {
        return absl::EqualsIgnoreCase(t.info.name, "dout");
      }))
    return absl::OkStatus();
  ASSIGN_OR_RETURN(const Request request, CheckLocally(inputs, options));
  ASSIGN_OR_RETURN(const Problem forward, BuildProblem(request, inputs));
  const TensorInfo& out = forward.outputs[kOutOutput].info;
  for (const TensorInfo& info :
       {out, forward.outputs[kLseOutput].info, {"dout", forward.dtype, out.shape}})
    inputs.push_back({info, info.bytes()});
  return absl::OkStatus();
}

struct Row {
  Strategy strategy;
  Estimate estimate;
  PathSeconds paths;
};

void Print(const std::vector<Row>& rows, std::optional<size_t> chosen, const Setting& setting,
           const Problem& problem, const PlanFlags& flags) {
  const double flops = CountFlops(problem);
  const int subgroup = SubgroupSize(problem, setting.world, setting.hardware);
  const auto fits = [&](const Row& row) { return Fits(row.estimate, setting.hardware); };
  const auto shares_of = [&](const Row& row) {
    std::map<std::string, double> shares = KernelShares(row.estimate, setting.hardware);
    for (const std::string_view name : kKernelNames) shares.emplace(name, 0);
    return shares;
  };
  const Row& shown = rows[chosen.value_or(0)];
  if (flags.json) {
    Json strategies = Json::array();
    for (const Row& row : rows) {
      const Estimate& e = row.estimate;
      strategies.push_back({{"strategy", row.strategy.Label()},
                            {"compute_seconds", e.run_seconds},
                            {"transfer_seconds", e.client_seconds},
                            {"direct_transfer_seconds", row.paths.direct},
                            {"shared_transfer_seconds", row.paths.shared},
                            {"balance", e.balance},
                            {"transport_bytes", e.transport_bytes},
                            {"client_bytes", e.client_bytes},
                            {"workspace_bytes", e.workspace_bytes},
                            {"bookkeeping_bytes", e.bookkeeping_bytes},
                            {"kernel_shares", shares_of(row)},
                            {"fits", fits(row)}});
    }
    PrintJson({{"workers", setting.world},
               {"workers_worth_using", subgroup},
               {"flops", flops},
               {"hardware", ToJson(ToMessage(setting.hardware))},
               {"chosen", chosen ? Json(rows[*chosen].strategy.Label()) : Json()},
               {"kernel_shares", shares_of(shown)},
               {"sampled", Samples(flags, setting.world)},
               {"verified", flags.verify},
               {"strategies", strategies}});
    return;
  }
  std::cout << absl::StrFormat("Simulated: %.3g FLOP on %d workers, from %s.\n\n", flops,
                               setting.world, setting.origin);
  std::vector<std::vector<std::string>> table = {{"strategy", "time", "+ routed", "or direct",
                                                  "or shared", "balance", "between ranks",
                                                  "memory/rank", ""}};
  for (size_t i = 0; i < rows.size(); ++i) {
    const Estimate& e = rows[i].estimate;
    table.push_back(
        {rows[i].strategy.Label(), FormatSeconds(e.run_seconds), FormatSeconds(e.client_seconds),
         FormatSeconds(rows[i].paths.direct), FormatSeconds(rows[i].paths.shared),
         absl::StrFormat("%.3f", e.balance), FormatBytes(e.transport_bytes),
         FormatBytes(e.memory_bytes()),
         !fits(rows[i]) ? "does not fit" : (chosen == i && rows.size() > 1 ? "<- auto" : "")});
  }
  PrintTable(table);
  std::cout << "\nKernels of " << shown.strategy.Label() << ", by FLOPs:";
  for (const auto& [kernel, share] : KernelShares(shown.estimate, setting.hardware))
    std::cout << absl::StrFormat(" %s %.1f%%", kernel, 100 * share);
  std::cout << "\nTo the time, add the client's transfer by one of the three paths.\nBalance is "
               "the busiest rank's work over the mean."
            << (flags.verify ? " The verifier passed every schedule." : "") << "\n";
  if (Samples(flags, setting.world))
    std::cout << "These figures are estimated from a few of the ranks.\n";
  if (flags.strategy == "auto" && subgroup < setting.world) {
    std::cout << absl::StrFormat(
        "The request is small, so auto would give it to only %d of the workers.\n"
        "For that plan, use --workers %d.\n",
        subgroup, subgroup);
  }
}

}  // namespace

absl::Status Run(const PlanFlags& flags) {
  if ((flags.verify || flags.svg) && flags.group.workers > kMostVerified) {
    return Invalid(flags.verify ? "--verify" : "--svg",
                   " needs every rank's schedule, and takes at most ", kMostVerified,
                   " workers, not ", flags.group.workers.value_or(0));
  }
  ASSIGN_OR_RETURN(const v1::AttendOptions options, ToOptions(flags.attention, flags.strategy));
  ASSIGN_OR_RETURN(std::vector<TensorSource> inputs,
                   OpenInputs(flags.shape, flags.attention.format));
  if (flags.backward) RETURN_IF_ERROR(AddBackwardInputs(options, inputs));
  ASSIGN_OR_RETURN(const Request request, CheckLocally(inputs, options, flags.backward));
  ASSIGN_OR_RETURN(const Problem problem, BuildProblem(request, inputs));
  ASSIGN_OR_RETURN(const std::unique_ptr<OutputFile> trace,
                   OpenTrace(flags.trace, {flags.shape.input, flags.shape.mask}));
  ASSIGN_OR_RETURN(
      const std::unique_ptr<OutputFile> svg,
      OpenTrace(flags.svg, {flags.shape.input, flags.shape.mask, flags.trace.value_or("")},
                "--svg"));
  ASSIGN_OR_RETURN(const Setting setting, FindSetting(flags.group));

  ASSIGN_OR_RETURN(std::vector<Strategy> candidates,
                   Candidates(problem, request.strategy, setting.world));
  // On a prime number of workers a hybrid is zigzag or Ulysses, but the table should still show it.
  if (flags.strategy == "auto" &&
      std::ranges::count(candidates, Strategy::kHybrid, &Strategy::kind) == 0) {
    candidates.push_back({Strategy::kHybrid, DefaultUlyssesDegree(problem, setting.world)});
  }
  const auto plan = [&](Strategy strategy) {
    return Samples(flags, setting.world) ? PlanSample(problem, strategy, setting.world)
                                         : Sample{PlanAllRanks(problem, strategy, setting.world)};
  };
  std::vector<Row> rows;
  std::optional<size_t> chosen;
  for (const Strategy candidate : candidates) {
    const auto [schedules, census] = plan(candidate);
    if (flags.verify) RETURN_IF_ERROR(Verify(problem, schedules));
    const Estimate estimate = Predict(problem, schedules, setting.hardware, nullptr, census);
    // As the Python client sends a large request to GPUs.
    const int64_t groups = setting.hardware.overlaps ? std::gcd(problem.kv_heads, 4) : 1;
    rows.push_back({candidate, estimate,
                    PredictPaths(problem, schedules, setting.hardware, census,
                                 {groups, estimate.run_seconds})});
    if (IsBetter(rows.back().estimate, chosen ? &rows[*chosen].estimate : nullptr,
                 setting.hardware))
      chosen = rows.size() - 1;
  }
  if (trace) {
    const Strategy strategy = rows[chosen.value_or(0)].strategy;
    std::vector<Span> timeline;
    const auto [schedules, census] = plan(strategy);
    Predict(problem, schedules, setting.hardware, &timeline, census);
    google::protobuf::RepeatedPtrField<v1::Span> spans;
    for (const Span& span : timeline) *spans.Add() = ToMessage(span);
    RETURN_IF_ERROR(WriteTrace(spans, "simulated " + strategy.Label(), *trace));
  }
  if (svg) {
    const Row& row = rows[chosen.value_or(0)];
    const std::string text =
        DrawMask(problem, plan(row.strategy).schedules, row.estimate, row.strategy.Label());
    RETURN_IF_ERROR(svg->Write(0, std::as_bytes(std::span(text))));
    RETURN_IF_ERROR(svg->Commit());
  }
  Print(rows, chosen, setting, problem, flags);
  return absl::OkStatus();
}

}  // namespace ringfold::cli

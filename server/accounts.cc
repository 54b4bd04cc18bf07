#include "server/accounts.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "server/telemetry/log.h"

namespace ringfold {

void Count(const Outcome& call, Metrics& metrics) {
  const JobRecord& record = call.record;
  Metrics::Method& counts = metrics.methods[static_cast<int>(call.method)];
  counts.requests[static_cast<int>(call.status.code())]->Increment();
  counts.duration->Observe(call.seconds());
  const v1::Phases& phases = record.summary.phases();
  for (const auto& [histogram, time] : {std::pair{&metrics.plan, phases.plan()},
                                        {&metrics.queue, phases.queue()},
                                        {&metrics.upload, phases.upload()},
                                        {&metrics.compute, phases.compute()},
                                        {&metrics.download, phases.download()}}) {
    if (time > 0) histogram->Observe(time);
  }
  if (phases.compute() + phases.turn() > 0) metrics.turn.Observe(phases.turn());
  metrics.routed_bytes.Increment(static_cast<double>(record.routed_bytes));
  if (!call.status.ok() || !call.attends()) return;
  metrics.strategies[record.strategy.kind]->Increment();
  metrics.query_tokens.Increment(static_cast<double>(record.query_tokens));
  metrics.key_tokens.Increment(static_cast<double>(record.key_tokens));
  metrics.request_keys.Observe(static_cast<double>(record.key_tokens));
  metrics.flops.Increment(record.summary.flops());
  for (const auto& [kernel, share] : record.summary.kernel_shares())
    metrics.kernel_flops.Add({{"kernel", kernel}}).Increment(share * record.summary.flops());
}

void WriteLog(const Outcome& call, double slow_step_seconds) {
  const v1::Summary& summary = call.record.summary;
  if (!call.status.ok()) {
    Log(absl::IsCancelled(call.status) ? LogLevel::kInfo : LogLevel::kWarning, "request failed",
        {{"request", summary.request_id()},
         {"method", call.method_name()},
         {"label", call.label},
         {"code", absl::StatusCodeToString(call.status.code())},
         {"seconds", call.seconds()},
         {"error", call.status.message()}});
    return;
  }
  // There is a step for each token and layer.
  const bool is_step = call.method == Problem::Kind::kStep,
             is_slow = is_step && call.seconds() >= slow_step_seconds;
  const v1::Phases& phases = summary.phases();
  Log(is_step && !is_slow ? LogLevel::kDebug : LogLevel::kInfo,
      is_slow ? "slow step" : "request done",
      {{"request", summary.request_id()},
       {"method", call.method_name()},
       {"label", call.label},
       {"strategy", call.attends() ? call.record.strategy.Label() : "none"},
       {"queries", call.record.query_tokens},
       {"keys", call.record.key_tokens},
       {"seconds", call.seconds()},
       {"plan_seconds", phases.plan()},
       {"queue_seconds", phases.queue()},
       {"upload_seconds", phases.upload()},
       {"turn_seconds", phases.turn()},
       {"compute_seconds", phases.compute()},
       {"download_seconds", phases.download()}});
}

void Trace(const Outcome& call, const TraceContext& caller, Tracer& tracer) {
  const JobRecord& record = call.record;
  const std::string strategy = call.attends() ? record.strategy.Label() : "none";
  std::vector<TraceSpan> spans = {{absl::StrCat("ringfold ", call.method_name()),
                                   call.begin,
                                   call.end,
                                   {{"ringfold.request", record.summary.request_id()},
                                    {"ringfold.label", call.label},
                                    {"ringfold.strategy", strategy},
                                    {"ringfold.queries", record.query_tokens},
                                    {"ringfold.keys", record.key_tokens},
                                    {"ringfold.flops", record.summary.flops()}}}};
  for (const JobRecord::Stretch& stretch : record.stretches) {
    const std::string_view name = v1::CallPhase_Name(stretch.phase);
    const size_t parent = spans.size();
    spans.push_back(
        {absl::AsciiStrToLower(name.substr(name.rfind('_') + 1)), stretch.begin, stretch.end});
    if (stretch.phase != v1::CALL_PHASE_COMPUTE) continue;
    for (int rank = 0; rank < std::ssize(record.turns.rank_ends); ++rank) {
      const double end = record.turns.rank_ends[rank];
      if (end == 0) continue;
      const v1::RankUsage& usage = record.summary.ranks(rank);
      spans.push_back(
          {"rank",
           std::min(stretch.begin, end),
           end,
           {{"ringfold.rank", int64_t{rank}},
            {"ringfold.compute_seconds", usage.compute_seconds()},
            {"ringfold.exposed_communication_seconds", usage.exposed_communication_seconds()},
            {"ringfold.sent_bytes", usage.sent_bytes()}},
           parent});
    }
  }
  tracer.Add(caller, spans, call.status.code());
}

}  // namespace ringfold

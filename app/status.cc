// The status and cancel commands.

#include "engine/base/status.h"

#include <unistd.h>

#include <iostream>

#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "app/commands.h"
#include "app/display.h"
#include "app/groups.h"
#include "engine/base/util.h"

namespace ringfold::cli {
namespace {

void Print(const v1::GetStatusResponse& status) {
  const Json json = ToJson(status);
  std::cout << absl::StrFormat("%s: ringfold %s, backend %s, epoch %d, %d running, %d waiting\n",
                               json["state"].get<std::string>(), status.version(), status.backend(),
                               status.epoch(), status.running_requests(),
                               status.waiting_requests());
  if (!status.reason().empty()) std::cout << status.reason() << "\n";
  std::vector<std::vector<std::string>> rows = {
      {"rank", "host", "pid", "device", "reserved", "contexts"}};
  for (const v1::WorkerStatus& worker : status.workers()) {
    rows.push_back({absl::StrCat(worker.rank()), worker.host(), absl::StrCat(worker.pid()),
                    worker.device(), FormatBytes(worker.reserved_bytes()),
                    FormatBytes(worker.context_bytes())});
  }
  PrintTable(rows);
  if (status.calls().empty()) return;
  rows = {{"call", "method", "size", "age", "phase", "label"}};
  for (const v1::CallStatus& call : status.calls()) {
    rows.push_back({call.id(), call.method(), FormatBytes(call.bytes()),
                    FormatSeconds(call.age_seconds()), ToJson(call)["phase"],
                    absl::CHexEscape(call.label())});
  }
  std::cout << "\n";
  PrintTable(rows);
}

// Several replicas are shown one after another, and any that fails fails the command.
absl::Status Show(const Target& target, const StatusFlags& flags) {
  ASSIGN_OR_RETURN(const std::vector<Client> replicas, target.client.ListReplicas());
  absl::Status failure;
  for (const Client& replica : replicas) {
    const absl::StatusOr<v1::GetStatusResponse> status = replica.GetStatus(target.call);
    failure.Update(status.status());
    if (!status.ok()) continue;
    if (flags.json) {
      Json json = ToJson(*status);
      json["address"] = replica.address();
      PrintJson(json, /*on_one_line=*/flags.follow || replicas.size() > 1);
      continue;
    }
    if (replicas.size() > 1) std::cout << replica.address() << " is ";
    Print(*status);
    if (&replica != &replicas.back()) std::cout << "\n";
  }
  return failure;
}

absl::StatusOr<Target> Open(const ServerFlags& flags) {
  return OpenTarget({.server = flags.server,
                     .credentials = flags.credentials,
                     .retries = 0,
                     .timeout = flags.timeout},
                    /*needs_rates=*/false);
}

}  // namespace

absl::Status Run(const StatusFlags& flags) {
  ASSIGN_OR_RETURN(const Target target, Open(flags));
  if (!flags.follow) return Show(target, flags);
  for (; std::cout.flush(); absl::SleepFor(absl::Seconds(flags.interval))) {
    if (!flags.json) std::cout << (isatty(STDOUT_FILENO) != 0 ? "\033[H\033[J" : "\n");
    absl::Status status = Show(target, flags);
    if (!status.ok() && !absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status))
      return status;
    if (!status.ok()) std::cerr << status.message() << "\n";
    std::cout.flush();
  }
  return absl::OkStatus();
}

absl::Status Run(const CancelFlags& flags) {
  ASSIGN_OR_RETURN(const Target target, Open(flags));
  return target.client.Cancel(flags.id, target.call);
}

}  // namespace ringfold::cli

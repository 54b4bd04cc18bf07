// The program's commands. An INVALID_ARGUMENT becomes exit status 2, and any other error 1.

#ifndef RINGFOLD_APP_COMMANDS_H_
#define RINGFOLD_APP_COMMANDS_H_

#include "absl/status/status.h"
#include "app/flags.h"

namespace ringfold::cli {

absl::Status Run(const ServeFlags& flags);
absl::Status Run(const WorkerFlags& flags);
absl::Status Run(const RankFlags& flags);
absl::Status Run(const SelftestFlags& flags);
absl::Status Run(const AttendFlags& flags);
absl::Status Run(const BackwardFlags& flags);
absl::Status Run(const MergeFlags& flags);
absl::Status Run(const StatusFlags& flags);
absl::Status Run(const CancelFlags& flags);
absl::Status Run(const ContextsFlags& flags);
absl::Status Run(const PlanFlags& flags);
absl::Status Run(const BenchFlags& flags);

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_COMMANDS_H_

#ifndef RINGFOLD_APP_COMMAND_LINE_H_
#define RINGFOLD_APP_COMMAND_LINE_H_

#include <variant>

#include "app/flags.h"

namespace ringfold::cli {

inline constexpr int kUsageExit = 2;

// Help or a usage error has been printed, and the program should end with this status.
struct Exit {
  int status = 0;
};

using Command = std::variant<Exit, ServeFlags, WorkerFlags, RankFlags, SelftestFlags, AttendFlags,
                             BackwardFlags, MergeFlags, StatusFlags, CancelFlags, ContextsFlags,
                             PlanFlags, BenchFlags>;

Command ParseCommandLine(int argc, char** argv);

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_COMMAND_LINE_H_

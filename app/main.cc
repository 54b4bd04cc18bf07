#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <type_traits>

#include "absl/functional/overload.h"
#include "app/command_line.h"
#include "app/commands.h"

// NOLINTNEXTLINE(bugprone-exception-escape): only when memory runs out.
int main(int argc, char** argv) {
  using namespace ringfold::cli;  // NOLINT(google-build-using-namespace)

  std::signal(SIGXFSZ, SIG_IGN);  // A file-size limit is then an error like any other.
  // A merge holds all its files open, and a server all its connections.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // Chunks come and go all the time. Keep their memory, rather than fault it in anew for each.
  mallopt(M_MMAP_THRESHOLD, 8 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);

  const auto run = [](const auto& flags) {
    // A command of one call has a few threads that take turns. Each would fault in its own heap.
    if constexpr (requires { flags.output; }) mallopt(M_ARENA_MAX, 1);
    absl::Status status = Run(flags);
    // Nobody need still be reading what a server printed.
    if (!std::is_same_v<decltype(flags), const ServeFlags&> && !std::cout.flush())
      status.Update(absl::DataLossError("cannot write to stdout"));
    if (status.ok()) return EXIT_SUCCESS;
    std::cerr << "ringfold: " << status.message() << "\n";
    return absl::IsInvalidArgument(status) ? kUsageExit : EXIT_FAILURE;
  };
  return std::visit(absl::Overload{[](const Exit& exit) { return exit.status; }, run},
                    ParseCommandLine(argc, argv));
}

#include "server/worker/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "engine/base/util.h"

namespace ringfold {

namespace {

// The folders whose limits hold for this process: its cgroup's and those above, in the unified
// hierarchy and in that of the older `controller`.
std::vector<std::filesystem::path> Cgroups(std::string_view controller) {
  const std::filesystem::path root = "/sys/fs/cgroup";
  std::vector<std::filesystem::path> folders;
  std::ifstream membership("/proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || (!fields[1].empty() && !absl::StrContains(fields[1], controller)))
      continue;
    folders.push_back(root / fields[1]);
    for (const auto& name : std::filesystem::path(fields[2]).relative_path())
      folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

int UsableCores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  for (const auto& folder : Cgroups("cpu")) {
    // Without a limit, the quota is "max", which fails the read, or -1.
    int64_t quota = 0, period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) cores = std::min(cores, CeilDiv(quota, period));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t UsableMemory() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& folder : Cgroups("memory")) {
    for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
      if (int64_t limit = 0; std::ifstream(folder / name) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

int64_t ResidentMemory() {
  int64_t mapped = 0, pages = 0;
  std::ifstream("/proc/self/statm") >> mapped >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

std::string HostName() {
  std::array<char, HOST_NAME_MAX + 1> name = {};
  return gethostname(name.data(), HOST_NAME_MAX) == 0 ? name.data() : "unknown";
}

}  // namespace ringfold

#include "server/group/supervisor.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/base/util.h"

namespace ringfold {
namespace {

constexpr char kParentVariable[] = "RINGFOLD_SUPERVISOR_PID";
constexpr absl::Duration kReapPeriod = absl::Milliseconds(100);
constexpr double kLeastRestartSeconds = 1;  // Between two starts in one slot.
// A coordinator cannot kill another host's frozen worker, so its supervisor does, soon after the
// coordinator would have given up on it. Counting periods allows for being stopped along with it.
constexpr int kMostStoppedPeriods = 120;
constexpr int kDrainSignal = SIGUSR1;

std::atomic<bool> told_to_drain = false;

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

Supervisor::Supervisor(Options options)
    : options_(std::move(options)),
      slabs_(options_.count),
      slots_(options_.count),
      thread_(&Supervisor::Run, this) {}

Supervisor::~Supervisor() {
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
  }
  thread_.join();
}

void Supervisor::Replace(pid_t pid) {
  const absl::MutexLock lock(mutex_);
  for (const Slot& slot : slots_) {
    if (slot.pid == pid && pid > 0) kill(pid, SIGKILL);
  }
}

absl::Status Supervisor::Drain(KeepWaiting keep_waiting) {
  const absl::MutexLock lock(mutex_);
  draining_ = true;
  for (const Slot& slot : slots_) {
    if (slot.pid != 0) kill(slot.pid, kDrainSignal);
  }
  return Await(
      mutex_,
      [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return std::ranges::none_of(slots_, &Slot::pid); },
      keep_waiting);
}

bool Supervisor::IsDraining() { return told_to_drain; }

SlabFiles Supervisor::TakeSlabFiles() {
  return SlabFiles(Descriptor(std::getenv(kParentVariable) == nullptr ? -1 : kSlabSocket));
}

void Supervisor::BindToSupervisor() {
  const char* parent = std::getenv(kParentVariable);
  if (parent == nullptr) return;
  prctl(PR_SET_NAME, "ringfold");  // Not "exe", after the link that it was started by.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (absl::StrCat(getppid()) != parent) std::_Exit(EXIT_FAILURE);  // It has died already.
  // These come to a whole process group, and the coordinator needs its workers in order to drain.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, SIG_IGN);
  std::signal(kDrainSignal, [](int) { told_to_drain = true; });
}

// The workers' parent-death signal follows the thread that started them, so this one must last.
void Supervisor::Run() {
  const absl::MutexLock lock(mutex_);
  do {
    for (int index = 0; index < options_.count; ++index) {
      const Slot& slot = slots_[index];
      if (slot.pid != 0) Reap(index);
      const bool may_start = slot.started == 0 || Now() - slot.started >= kLeastRestartSeconds;
      if (slot.pid == 0 && may_start && !draining_) Start(index);
    }
  } while (!mutex_.AwaitWithTimeout(absl::Condition(&stopping_), kReapPeriod));

  for (const Slot& slot : slots_) {
    if (slot.pid != 0) kill(slot.pid, SIGKILL);
  }
  for (Slot& slot : slots_) {
    if (slot.pid != 0) waitpid(std::exchange(slot.pid, 0), nullptr, 0);
  }
}

void Supervisor::Reap(int index) {
  Slot& slot = slots_[index];
  if (slot.stopped_periods >= 0) ++slot.stopped_periods;
  if (slot.stopped_periods > kMostStoppedPeriods) kill(slot.pid, SIGKILL);
  int status = 0;
  if (waitpid(slot.pid, &status, WNOHANG | WUNTRACED | WCONTINUED) == 0) return;
  slot.stopped_periods = WIFSTOPPED(status) ? 0 : -1;
  if (WIFSTOPPED(status) || WIFCONTINUED(status)) return;

  const pid_t pid = std::exchange(slot.pid, 0);
  if (draining_) return;
  const bool is_hopeless = WIFEXITED(status) && WEXITSTATUS(status) == kHopelessExit;
  options_.on_exit(absl::Status(
      is_hopeless ? absl::StatusCode::kFailedPrecondition : absl::StatusCode::kUnavailable,
      absl::StrCat("worker ", index, " (pid ", pid, ") ",
                   is_hopeless ? "cannot serve, for the reason above"
                   : WIFSIGNALED(status)
                       ? absl::StrCat("was killed by signal ", WTERMSIG(status))
                       : absl::StrCat("exited with status ", WEXITSTATUS(status)))));
}

void Supervisor::Start(int index) {
  std::vector<std::string> arguments = {program_invocation_name};
  arguments.insert(arguments.end(), options_.arguments.begin(), options_.arguments.end());
  arguments.push_back(absl::StrCat("--slot=", index));
  // Of two entries with one name, getenv finds the first.
  std::vector<std::string> environment = options_.environment;
  environment.push_back(absl::StrCat(kParentVariable, "=", getpid()));
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);

  const Descriptor slab = slabs_[index].Connect();
  if (!slab) {
    slots_[index].started = Now();
    return options_.on_exit(absl::ErrnoToStatus(errno, "cannot make a socket for pages"));
  }
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);  // Libraries print there.
  posix_spawn_file_actions_adddup2(&files, slab.get(), kSlabSocket);
  posix_spawn_file_actions_addclosefrom_np(&files, kSlabSocket + 1);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);

  pid_t pid = 0;
  // The link leads to this very program, even if its file has since been replaced.
  const int error = posix_spawn(&pid, "/proc/self/exe", &files, &attributes,
                                Pointers(arguments).data(), Pointers(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  slots_[index] = {error == 0 ? pid : 0, Now()};
  if (error != 0)
    options_.on_exit(absl::ErrnoToStatus(error, absl::StrCat("cannot start worker ", index)));
}

}  // namespace ringfold

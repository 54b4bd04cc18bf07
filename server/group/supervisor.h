#ifndef RINGFOLD_SERVER_GROUP_SUPERVISOR_H_
#define RINGFOLD_SERVER_GROUP_SUPERVISOR_H_

#include <sys/types.h>

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "proto/local.h"
#include "server/common/await.h"

namespace ringfold {

// How workers get the join secret from their supervisor, and how users may give it.
inline constexpr char kSecretVariable[] = "RINGFOLD_JOIN_SECRET";

// The exit status of a worker that starting again would not help.
inline constexpr int kHopelessExit = 78;

// Keeps one host's workers running: copies of this program, started again when they exit. They end
// with the supervisor, and with its process if that is killed. It holds a file in memory for each
// slot's pages, so that those outlive the slot's workers. Thread-safe.
class Supervisor {
 public:
  struct Options {
    int count = 0;
    std::vector<std::string> arguments;    // Each worker also gets --slot=N.
    std::vector<std::string> environment;  // NAME=value, over this process's own.
    // With FAILED_PRECONDITION after kHopelessExit, and otherwise UNAVAILABLE.
    std::function<void(const absl::Status&)> on_exit;
  };

  explicit Supervisor(Options options);
  ~Supervisor();

  // Kills a worker, so that it is started again. Ignores a process that is not one of them.
  void Replace(pid_t pid);

  // Asks the workers to leave their group once its calls are over, and waits until they have.
  absl::Status Drain(KeepWaiting keep_waiting);

  // A worker calls this first. If a supervisor started it, it will die with the supervisor's
  // process, and leave Ctrl-C to that.
  static void BindToSupervisor();
  // In a worker: whether its supervisor is draining.
  static bool IsDraining();
  // In a worker: the name of its slot's file, which it has as kSlabFile. Empty if it has none.
  static std::string SlabName();
  static constexpr int kSlabFile = 3;

 private:
  struct Slot {
    pid_t pid = 0;  // 0 while it has no process.
    double started = 0;
    int stopped_periods = -1;  // While a signal has stopped it.
  };

  void Run();
  void Reap(int index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Start(int index) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  const std::string name_;
  std::vector<Descriptor> slabs_;  // By slot.
  absl::Mutex mutex_;
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_GROUP_SUPERVISOR_H_

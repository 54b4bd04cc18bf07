#ifndef RINGFOLD_SERVER_GROUP_SUPERVISOR_H_
#define RINGFOLD_SERVER_GROUP_SUPERVISOR_H_

#include <sys/types.h>

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/common/await.h"
#include "server/group/slab_store.h"

namespace ringfold {

// How workers get the join secret from their supervisor, and how users may give it.
inline constexpr char kSecretVariable[] = "RINGFOLD_JOIN_SECRET";

// The exit status of a worker that starting again would not help.
inline constexpr int kHopelessExit = 78;

// A worker's socket to its slot's SlabStore, and the last descriptor that it inherits.
inline constexpr int kSlabSocket = 3;

// Keeps one host's workers running: copies of this program, started again when they exit. They end
// with the supervisor, and with its process if that is killed. It has a SlabStore for each slot.
// Thread-safe.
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
  // In a worker, once.
  static SlabFiles TakeSlabFiles();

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
  std::vector<SlabStore> slabs_;  // By slot.
  absl::Mutex mutex_;
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_GROUP_SUPERVISOR_H_

#ifndef RINGFOLD_SERVER_SCHEDULER_PRODUCERS_H_
#define RINGFOLD_SERVER_SCHEDULER_PRODUCERS_H_

#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/scheduler/job.h"

namespace ringfold {

// Brings together the calls of producers that share one request. Thread-safe.
class Producers {
 public:
  // Each waits up to `patience_seconds` for the others.
  explicit Producers(double patience_seconds) : patience_seconds_(patience_seconds) {}

  // It is given a Call that stands for all the producers, and the retry key of each.
  using Run = absl::FunctionRef<absl::Status(Call&, std::span<const std::string> retry_keys)>;

  // Once all have come, producer 0's thread calls `run`. Every producer gets its status and its
  // summary. A request with one producer simply runs. `spec` loses its enclosure, and if the
  // enclosures are used it is no longer direct.
  absl::Status Join(const std::string& caller, rpc::JobSpec& spec, Call& call, JobRecord& record,
                    Run run);

 private:
  struct Gathering;
  using Key = std::pair<std::string, std::string>;  // The caller and the share's name.

  const double patience_seconds_;
  absl::Mutex mutex_;  // Also guards the gatherings.
  std::map<Key, std::shared_ptr<Gathering>> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_PRODUCERS_H_

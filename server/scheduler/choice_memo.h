#ifndef RINGFOLD_SERVER_SCHEDULER_CHOICE_MEMO_H_
#define RINGFOLD_SERVER_SCHEDULER_CHOICE_MEMO_H_

#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "engine/strategy/strategy.h"

namespace ringfold {

// What `auto` chose for recent requests. A model's layers repeat one request, and choosing means
// planning every strategy on every rank. Thread-safe.
class ChoiceMemo {
 public:
  static constexpr size_t kLongestKey = 8 << 10;

  std::optional<Strategy> Find(const std::string& key) {
    const absl::MutexLock lock(mutex_);
    const auto found = choices_.find(key);
    return found == choices_.end() ? std::nullopt : std::optional(found->second);
  }

  void Keep(const std::string& key, Strategy choice) {
    constexpr size_t kMostChoices = 256;
    const absl::MutexLock lock(mutex_);
    if (choices_.size() >= kMostChoices) choices_.clear();
    choices_[key] = choice;
  }

 private:
  absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Strategy> choices_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_CHOICE_MEMO_H_

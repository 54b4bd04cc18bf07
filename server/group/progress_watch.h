#ifndef RINGFOLD_SERVER_GROUP_PROGRESS_WATCH_H_
#define RINGFOLD_SERVER_GROUP_PROGRESS_WATCH_H_

#include <cstdint>
#include <optional>
#include <vector>

namespace ringfold {

// Notices a group whose workers all live, but whose slices do not end: a kernel hangs, or the link
// between two ranks is cut. It never asks how long a slice has taken, only whether anything on any
// rank still advances, so a long computation cannot look like a fault. Times are in seconds.
class ProgressWatch {
 public:
  ProgressWatch(int world, double now) : ranks_(world), last_progress_(now) {}

  // From a heartbeat: a count that grows with the rank's work, and its oldest unfinished slice.
  void Hear(int rank, int64_t activity, std::optional<int64_t> slice, double now);
  void NoteProgress(double now) { last_progress_ = now; }

  // If nothing has advanced since `time`, the ranks that are furthest behind. The others only wait
  // for those.
  std::vector<int> StuckSince(double time) const;

 private:
  struct Rank {
    int64_t activity = 0;
    std::optional<int64_t> slice;

    bool operator==(const Rank&) const = default;
  };

  std::vector<Rank> ranks_;
  double last_progress_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_GROUP_PROGRESS_WATCH_H_

#ifndef RINGFOLD_SERVER_SCHEDULER_TIME_SHARE_H_
#define RINGFOLD_SERVER_SCHEDULER_TIME_SHARE_H_

#include <algorithm>
#include <limits>

namespace ringfold {

// Splits the group's time between long jobs and short ones, while there are both. A decoder
// has no job between two of its steps, so the short side keeps its turn through brief pauses.
class TimeShare {
 public:
  static constexpr double kTurnSeconds = 0.02;

  // Tells what has held since the last call: whether a long job was there, whether a short one
  // was, and whether the oldest slice in flight was of a long one.
  void Advance(double now, bool had_long, bool had_short, bool long_ran) {
    const double passed = now - now_;
    const bool was_shared = had_long && (had_short || is_pause());
    now_ = now;
    if (had_long && had_short) last_short_ = now;
    const double earned = long_ran ? kShortPerLong * passed : -passed;
    owed_ = was_shared ? std::clamp(owed_ + earned, -kMostOwed, kMostOwed) : 0;
  }

  // If so, long work goes in slices of one turn, one at a time.
  bool is_contended() const { return now_ - last_short_ < kMemorySeconds; }
  bool MayRunLong(bool has_short) const { return owed_ <= 0 || !(has_short || is_pause()); }
  bool MayRunShort() const { return owed_ > -kTurnSeconds; }

 private:
  // The seconds that a second of long work earns the short jobs.
  static constexpr double kShortPerLong = 0.9;
  static constexpr double kPauseSeconds = 0.01, kMemorySeconds = 1, kMostOwed = 0.3;

  bool is_pause() const { return now_ - last_short_ < kPauseSeconds; }

  double now_ = 0;
  double last_short_ = -std::numeric_limits<double>::infinity();  // Beside a long job.
  double owed_ = 0;                                               // To the short jobs.
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_TIME_SHARE_H_

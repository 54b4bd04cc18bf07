// Lets a worker outlive an optional part that crashes or hangs in the self-test. The process then
// starts afresh under the same id, knowing to leave that part out, so its supervisor sees no fault.

#ifndef RINGFOLD_APP_TRIAL_H_
#define RINGFOLD_APP_TRIAL_H_

#include <array>
#include <csignal>
#include <string>
#include <string_view>

namespace ringfold::cli {

// There may be one at a time, and no other use of alarm().
class Trial {
 public:
  // Whether the trial of this name ended an earlier life of the process.
  static bool HasFailed(std::string_view name);

  explicit Trial(std::string_view name);
  ~Trial();
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // Gives it its whole time again.
  static void Renew();

  // For a failure that has left the process unsound.
  [[noreturn]] static void StartAfresh();

 private:
  static constexpr auto kSignals =
      std::to_array({SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGALRM});
  std::array<struct sigaction, kSignals.size()> former_ = {};
};

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_TRIAL_H_

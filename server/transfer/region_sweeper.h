#ifndef RINGFOLD_SERVER_TRANSFER_REGION_SWEEPER_H_
#define RINGFOLD_SERVER_TRANSFER_REGION_SWEEPER_H_

#include <string>
#include <thread>
#include <utility>

#include "absl/synchronization/notification.h"
#include "server/transfer/shared_region.h"

namespace ringfold {

// For as long as it lives, removes what killed clients have left in the folder of shared memory.
class RegionSweeper {
 public:
  explicit RegionSweeper(std::string folder)
      : thread_([this, folder = std::move(folder)] {
          for (bool goes_on = !folder.empty(); goes_on;) {
            goes_on = !stopping_.WaitForNotificationWithTimeout(absl::Milliseconds(250));
            SharedRegion::RemoveOrphans(folder);
          }
        }) {}

  ~RegionSweeper() {
    stopping_.Notify();
    thread_.join();
  }

 private:
  absl::Notification stopping_;
  std::thread thread_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TRANSFER_REGION_SWEEPER_H_

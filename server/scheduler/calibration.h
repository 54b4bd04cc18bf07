#ifndef RINGFOLD_SERVER_SCHEDULER_CALIBRATION_H_
#define RINGFOLD_SERVER_SCHEDULER_CALIBRATION_H_

#include "absl/status/statusor.h"
#include "server/scheduler/sequencer.h"

namespace ringfold {

// Measures a group's rates by sending it a few made-up requests and reading their timelines. So the
// rates are those of the real path, with all ranks busy at once, whatever the backend and the
// transport are. `guess` supplies what is not measured.
absl::StatusOr<Hardware> Calibrate(Epoch& epoch, Sequencer& sequencer, const Hardware& guess);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_SCHEDULER_CALIBRATION_H_

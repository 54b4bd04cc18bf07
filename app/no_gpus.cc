// Takes the place of gpus.cc where there is no CUDA toolkit.

#include "app/devices.h"

namespace ringfold::cli {
namespace {

absl::Status NoCuda() {
  return absl::FailedPreconditionError(
      "this program was built without CUDA, because there was no nvcc");
}

}  // namespace

absl::StatusOr<Placement> PlaceOnGpus(const DeviceFlags&, int) { return NoCuda(); }

absl::StatusOr<TestedDevice> PrepareGpu(const RankFlags&, const std::shared_ptr<const SlabFiles>&) {
  return NoCuda();
}

}  // namespace ringfold::cli

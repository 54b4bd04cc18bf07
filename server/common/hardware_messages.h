// Rates and kernels, to and from their messages.

#ifndef RINGFOLD_SERVER_COMMON_HARDWARE_MESSAGES_H_
#define RINGFOLD_SERVER_COMMON_HARDWARE_MESSAGES_H_

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/strategy/hardware.h"
#include "ringfold/v1/attention.pb.h"

namespace ringfold {

using KernelMessages = google::protobuf::RepeatedPtrField<v1::Kernel>;

absl::StatusOr<Hardware> ReadHardware(const v1::Hardware& message);
absl::StatusOr<std::vector<KernelTraits>> ReadKernels(const KernelMessages& messages);

v1::Hardware ToMessage(const Hardware& hardware);
KernelMessages ToMessages(std::span<const KernelTraits> kernels);

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_COMMON_HARDWARE_MESSAGES_H_

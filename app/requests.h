// From flags to the parts of a request.

#ifndef RINGFOLD_APP_REQUESTS_H_
#define RINGFOLD_APP_REQUESTS_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "app/flags.h"
#include "client/tensor_io.h"
#include "server/common/messages.h"

namespace ringfold::cli {

v1::Format ToFormat(const FormatFlags& flags);
absl::StatusOr<v1::AttendOptions> ToOptions(const AttentionFlags& flags, std::string_view strategy);

// The tensors of the file or, without one, random q, k and v that take no memory to speak of.
absl::StatusOr<std::vector<TensorSource>> OpenInputs(const ShapeFlags& shape,
                                                     const FormatFlags& format);

// Checks the header as the server will, so that a mistake is told before anything is started.
absl::StatusOr<Request> CheckLocally(const std::vector<TensorSource>& inputs,
                                     const v1::AttendOptions& options, bool backward = false);

absl::StatusOr<std::string> ReadWhole(const TensorSource& tensor);

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_REQUESTS_H_

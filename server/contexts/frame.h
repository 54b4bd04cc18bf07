#ifndef RINGFOLD_SERVER_CONTEXTS_FRAME_H_
#define RINGFOLD_SERVER_CONTEXTS_FRAME_H_

#include <cstdint>
#include <string_view>

#include "absl/crc/crc32c.h"

namespace ringfold {

// What comes before each message in a file.
struct Frame {
  uint32_t size = 0, crc32c = 0;

  static Frame Of(std::string_view bytes) {
    return {static_cast<uint32_t>(bytes.size()), static_cast<uint32_t>(absl::ComputeCrc32c(bytes))};
  }
  bool operator==(const Frame&) const = default;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_CONTEXTS_FRAME_H_

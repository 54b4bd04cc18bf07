// Small things that every layer needs.

#ifndef RINGFOLD_ENGINE_BASE_UTIL_H_
#define RINGFOLD_ENGINE_BASE_UTIL_H_

#include <chrono>
#include <cstdint>
#include <limits>
#include <string>

#include "absl/strings/str_format.h"

namespace ringfold {

inline constexpr char kVersion[] = "0.1.0";

inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// Seconds on a monotonic clock.
inline double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// For example "1.5 GiB".
inline std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrFormat("%d B", bytes);
  double value = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; value >= 1024; value /= 1024) ++prefix;
  return absl::StrFormat("%.1f %ciB", value, *prefix);
}

// For example "12.3 ms".
inline std::string FormatSeconds(double seconds) {
  return seconds < 0.9995 ? absl::StrFormat("%.3g ms", seconds * 1e3)
                          : absl::StrFormat("%.2f s", seconds);
}

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_BASE_UTIL_H_

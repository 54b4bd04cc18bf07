#include "server/telemetry/log.h"

#include <array>
#include <atomic>

#include "absl/base/no_destructor.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"
#include "spdlog/logger.h"
#include "spdlog/sinks/stdout_color_sinks.h"

namespace ringfold {
namespace {

std::atomic<bool> as_json = false;

// Not spdlog's default logger, which exit destroys while gRPC's threads may still log.
spdlog::logger& Logger() {
  static absl::NoDestructor<spdlog::logger> logger(
      "ringfold", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  return *logger;
}

std::string Encode(const LogField& field) {
  if (const auto* text = std::get_if<std::string_view>(&field.value)) {
    return nlohmann::json(*text).dump(-1, ' ', /*ensure_ascii=*/true,
                                      nlohmann::json::error_handler_t::replace);
  }
  if (const auto* real = std::get_if<double>(&field.value)) return absl::StrCat(*real);
  return absl::StrCat(std::get<int64_t>(field.value));
}

// gRPC logs through Abseil. What matters of that also reaches us as a status.
class LibraryLog final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    Log(entry.log_severity() >= absl::LogSeverity::kError ? LogLevel::kWarning : LogLevel::kDebug,
        "library message", {{"file", entry.source_basename()}, {"text", entry.text_message()}});
  }
};

}  // namespace

void StartLogging(const LogOptions& options, const std::string& process) {
  as_json = options.format == "json";
  spdlog::logger& logger = Logger();
  logger = spdlog::logger(process, logger.sinks().front());
  logger.set_level(spdlog::level::from_str(options.level));
  logger.set_pattern(as_json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","process":"%n",%v})"
                             : "%Y-%m-%dT%H:%M:%S.%eZ %^%l%$ [%n] %v",
                     spdlog::pattern_time_type::utc);
  static absl::NoDestructor<LibraryLog> library_log;
  absl::AddLogSink(library_log.get());
  absl::SetStderrThreshold(absl::LogSeverity::kFatal);
  absl::InitializeLog();
}

void Log(LogLevel level, std::string_view event, std::initializer_list<LogField> fields) {
  constexpr std::array kLevels = {spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                  spdlog::level::err};
  if (!Logger().should_log(kLevels[static_cast<int>(level)])) return;
  std::string line = as_json ? absl::StrCat(R"("event":")", event, "\"") : std::string(event);
  for (const LogField& field : fields) {
    absl::StrAppend(&line, as_json ? ",\"" : " ", field.name, as_json ? "\":" : "=", Encode(field));
  }
  Logger().log(kLevels[static_cast<int>(level)], line);
}

}  // namespace ringfold

#include "app/display.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <set>

#include "absl/strings/ascii.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/strategy/strategy.h"
#include "google/protobuf/descriptor.h"

namespace ringfold::cli {
namespace {

using google::protobuf::FieldDescriptor;

Json FieldToJson(const google::protobuf::Message& message, const FieldDescriptor* field) {
  const google::protobuf::Reflection& get = *message.GetReflection();
  if (field->is_map()) {
    Json object = Json::object();
    for (int i = 0; i < get.FieldSize(message, field); ++i) {
      const Json entry = ToJson(get.GetRepeatedMessage(message, field, i));
      object[entry["key"].get<std::string>()] = entry["value"];
    }
    return object;
  }
  if (field->is_repeated()) {
    Json list = Json::array();
    for (int i = 0; i < get.FieldSize(message, field); ++i) {
      list.push_back(field->message_type() != nullptr
                         ? ToJson(get.GetRepeatedMessage(message, field, i))
                         : Json(get.GetRepeatedString(message, field, i)));
    }
    return list;
  }
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return get.HasField(message, field) ? ToJson(get.GetMessage(message, field)) : Json();
    case FieldDescriptor::CPPTYPE_INT32:
      return get.GetInt32(message, field);
    case FieldDescriptor::CPPTYPE_INT64:
      return get.GetInt64(message, field);
    case FieldDescriptor::CPPTYPE_UINT64:
      return get.GetUInt64(message, field);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return get.GetDouble(message, field);
    case FieldDescriptor::CPPTYPE_BOOL:
      return get.GetBool(message, field);
    case FieldDescriptor::CPPTYPE_ENUM: {
      const std::string_view name = get.GetEnum(message, field)->name();
      return absl::AsciiStrToLower(name.substr(name.rfind('_') + 1));
    }
    default:
      return get.GetString(message, field);
  }
}

}  // namespace

void PrintTable(const std::vector<std::vector<std::string>>& rows) {
  std::vector<int> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], static_cast<int>(row[i].size()));
  }
  for (const auto& row : rows) {
    std::string line = absl::StrFormat("%-*s", widths[0], row[0]);
    for (size_t i = 1; i < row.size(); ++i)
      absl::StrAppendFormat(&line, "  %*s", widths[i], row[i]);
    std::cout << absl::StripTrailingAsciiWhitespace(line) << "\n";
  }
}

void PrintJson(const Json& json, bool on_one_line) {
  std::cout << json.dump(on_one_line ? -1 : 2, ' ', false, Json::error_handler_t::replace) << "\n";
}

Json ToJson(const google::protobuf::Message& message) {
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    object[std::string(field->name())] = FieldToJson(message, field);
  }
  return object;
}

std::string StrategyLabel(const v1::Summary& summary) {
  if (!v1::Strategy_IsValid(summary.strategy()))
    return absl::StrCat("strategy ", summary.strategy());
  return Strategy{static_cast<Strategy::Kind>(summary.strategy()), summary.ulysses_degree()}
      .Label();
}

absl::StatusOr<std::unique_ptr<OutputFile>> OpenTrace(const std::optional<std::string>& path,
                                                      const std::vector<std::string>& others,
                                                      std::string_view flag) {
  if (!path) return nullptr;
  for (const std::string& other : others) {
    if (IsSameFile(*path, other))
      return Invalid(flag, " would replace ", Quote(other), "; expected a file of its own");
  }
  return OutputFile::Create(*path);
}

absl::Status WriteTrace(const google::protobuf::RepeatedPtrField<v1::Span>& spans,
                        const std::string& title, OutputFile& file) {
  constexpr double kMicroseconds = 1e6;
  std::string text = absl::StrCat(R"({"displayTimeUnit":"ms","otherData":{"title":)",
                                  Json(title).dump(), R"(},"traceEvents":[)");
  const char* separator = "\n";
  const auto add = [&](const Json& event) {
    absl::StrAppend(&text, std::exchange(separator, ",\n"), event.dump());
  };
  std::set<int> ranks;
  for (const v1::Span& span : spans) {
    // Perfetto gives process and thread 0 a meaning of their own, and wants thread ids to be
    // unique.
    const int process = span.rank() + 1, compute = 2 * process, communication = compute + 1;
    if (ranks.insert(span.rank()).second) {
      add({{"ph", "M"},
           {"name", "process_name"},
           {"pid", process},
           {"args", {{"name", absl::StrCat("rank ", span.rank())}}}});
      add({{"ph", "M"},
           {"name", "thread_name"},
           {"pid", process},
           {"tid", compute},
           {"args", {{"name", "compute"}}}});
      add({{"ph", "M"},
           {"name", "thread_name"},
           {"pid", process},
           {"tid", communication},
           {"args", {{"name", "communication"}}}});
    }
    // Whole nanoseconds, so that rounding cannot make neighbours overlap.
    const double begin = std::ceil(span.begin() * 1e9) / 1e9,
                 end = std::floor(span.end() * 1e9 - 1) / 1e9;
    add({{"ph", "X"},
         {"name", span.name()},
         {"pid", process},
         {"tid", span.communication() ? communication : compute},
         {"ts", begin * kMicroseconds},
         {"dur", std::max(0.0, end - begin) * kMicroseconds},
         {"args", {{"round", span.round()}}}});
  }
  text += "\n]}\n";
  RETURN_IF_ERROR(file.Write(0, std::as_bytes(std::span(text))));
  return file.Commit();
}

bool ProgressBar::IsPossible() {
  const char* terminal = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

ProgressBar::~ProgressBar() {
  if (last_drawn_ > 0) std::cerr << "\r\033[K";
}

void ProgressBar::Show(CallPhase phase, double fraction) {
  constexpr int kWidth = 30;
  constexpr std::array kPhases = {"upload", "compute", "download"};
  if (Now() - last_drawn_ < 0.05) return;
  last_drawn_ = Now();
  fraction = fraction > 0 ? std::min(fraction, 1.0) : 0;
  std::cerr << absl::StrFormat("\r%-8s [%-*s] %3.0f%%", kPhases[static_cast<int>(phase)], kWidth,
                               std::string(static_cast<int>(fraction * kWidth), '#'),
                               100 * fraction);
}

}  // namespace ringfold::cli

// What the commands show: tables, a progress bar, JSON and timelines.

#ifndef RINGFOLD_APP_DISPLAY_H_
#define RINGFOLD_APP_DISPLAY_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/client.h"
#include "client/file.h"
#include "nlohmann/json.hpp"

namespace ringfold::cli {

using Json = nlohmann::ordered_json;

// Prints rows of cells on stdout. The first column is aligned left, and the others right.
void PrintTable(const std::vector<std::vector<std::string>>& rows);
void PrintJson(const Json& json, bool on_one_line = false);

// With the fields' names in the .proto file, 64-bit integers as numbers, and enum values in
// lower case without their prefix.
Json ToJson(const google::protobuf::Message& message);

// For example "zigzag" or "hybrid/4".
std::string StrategyLabel(const v1::Summary& summary);

// The file for --trace, or null without one. It must be none of the command's other files.
absl::StatusOr<std::unique_ptr<OutputFile>> OpenTrace(const std::optional<std::string>& path,
                                                      const std::vector<std::string>& others,
                                                      std::string_view flag = "--trace");
// Writes a timeline in the Trace Event format, with a process for each rank and a thread for each
// lane.
absl::Status WriteTrace(const google::protobuf::RepeatedPtrField<v1::Span>& spans,
                        const std::string& title, OutputFile& file);

// One line on stderr that is redrawn, and erased at the end.
class ProgressBar {
 public:
  static bool IsPossible();  // Whether stderr is a terminal.
  ~ProgressBar();

  void Show(CallPhase phase, double fraction);

 private:
  double last_drawn_ = 0;
};

}  // namespace ringfold::cli

#endif  // RINGFOLD_APP_DISPLAY_H_

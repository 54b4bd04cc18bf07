// The header of a saved context: a safetensors file with one tensor, "kv", which is its tokens as
// pages hold them. docs/contexts.md has the format.

#ifndef RINGFOLD_ENGINE_PROBLEM_CONTEXT_FILE_H_
#define RINGFOLD_ENGINE_PROBLEM_CONTEXT_FILE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "engine/problem/request.h"

namespace ringfold {

struct ContextFile {
  ContextShape shape;
  int64_t page_tokens = 0;
  std::optional<int64_t> keep_tokens;
  int64_t length = 0, evicted = 0;

  // `start` is all that has come of a file. Gives the size of its header, or more than `start` has
  // if that is too short to tell. Both refuse a foreign file with INVALID_ARGUMENT.
  static absl::StatusOr<int64_t> HeaderBytes(std::string_view start);
  static absl::StatusOr<ContextFile> Parse(std::string_view header);

  std::string Header() const;
  int64_t data_bytes() const { return (length - evicted) * shape.token_bytes(); }
  // Refuses any other number of bytes after the header.
  absl::Status CheckData(int64_t bytes) const;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_CONTEXT_FILE_H_

// Files that are read and written at offsets. A path that cannot be opened is INVALID_ARGUMENT.

#ifndef RINGFOLD_CLIENT_FILE_H_
#define RINGFOLD_CLIENT_FILE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace ringfold {

// Whether writing one path would replace the other. Neither need exist.
bool IsSameFile(const std::string& a, const std::string& b);

class InputFile {
 public:
  static absl::StatusOr<std::shared_ptr<const InputFile>> Open(const std::string& path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  int64_t size() const { return size_; }
  absl::Status Read(int64_t offset, std::span<std::byte> to) const;
  absl::StatusOr<std::string> ReadText(int64_t offset, int64_t size) const;

 private:
  InputFile(std::string path, int fd) : path_(std::move(path)), fd_(fd) {}

  std::string path_;
  int fd_;
  int64_t size_ = 0;
};

// A file that appears at its path, whole, only on Commit. Until then an existing one is untouched.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  // Short writes that follow one another are gathered, so a later call may report their failure.
  absl::Status Write(int64_t offset, std::span<const std::byte> bytes);
  absl::Status Flush();
  absl::Status Commit();

 private:
  enum class Kind : uint8_t { kDevice, kNameless, kTemporary };

  OutputFile() = default;
  absl::Status WriteNow(int64_t offset, std::span<const std::byte> bytes);
  absl::Status Failure() const;

  std::string path_, temporary_;
  std::vector<std::byte> gathered_;
  int64_t gathered_offset_ = 0;
  int64_t unsent_bytes_ = 0;  // Written since the disk was last asked to take them.
  bool replaces_ = false;
  Kind kind_ = Kind::kNameless;
  int fd_ = -1;
};

}  // namespace ringfold

#endif  // RINGFOLD_CLIENT_FILE_H_

#ifndef RINGFOLD_SERVER_TRANSFER_ENCLOSURES_H_
#define RINGFOLD_SERVER_TRANSFER_ENCLOSURES_H_

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/index_set.h"
#include "engine/base/tensor.h"
#include "ringfold/v1/attention.pb.h"

namespace ringfold {

// Joins the tokens that a request's producers sent with their headers into whole inputs, and cuts
// its results up for them. See Enclosure, in attention.proto.
class Enclosures {
 public:
  static constexpr int64_t kMostBytes = 2 << 20;

  // `all` is by producer. Nothing if they cannot stand for the direct inputs. That is no error: the
  // workers then take the tokens, and name any that are missing or come twice.
  static std::optional<Enclosures> Open(
      const google::protobuf::RepeatedPtrField<v1::TensorInfo>& tensors, const v1::Format& format,
      std::span<const v1::Enclosure> all);

  // Of the inputs that are not enclosed, and that producer 0 sends as chunks.
  int64_t chunked_bytes() const { return chunked_bytes_; }
  // Gives each enclosed input once, whole.
  std::optional<v1::Chunk> TakeInput();

  absl::Status Expect(const v1::ResultHeader& header);
  // A result that has no tokens is producer 0's alone. A chunk may be left with no data.
  v1::ResultHeader HeaderFor(size_t producer) const;
  v1::Chunk PartFor(size_t producer, const v1::Chunk& whole);

 private:
  // A tensor as rows of tokens.
  struct Rows {
    int axis;
    bool is_of_keys;
    int64_t length, token_bytes;
  };
  struct Result {
    TensorInfo info;
    std::optional<Rows> rows;
    std::vector<int64_t> given_bytes;  // By producer.
  };

  explicit Enclosures(v1::Format format) : format_(std::move(format)) {}

  bool ReadTokens(std::span<const v1::Enclosure> all);
  bool AddInput(const TensorInfo& tensor, std::span<const v1::Enclosure> all);
  // Nothing unless it has tokens, and as many as the producers hold.
  std::optional<Rows> RowsOf(const TensorInfo& tensor) const;
  // Those of a producer's bytes that lie in `window`.
  std::vector<Range> BytesOf(size_t producer, const Rows& rows, Range window) const;

  v1::Format format_;
  std::array<std::vector<IndexSet>, 2> tokens_;  // Of queries and of keys, by producer.
  std::array<int64_t, 2> lengths_ = {};
  int64_t chunked_bytes_ = 0, enclosed_bytes_ = 0;
  std::vector<v1::Chunk> inputs_;
  std::vector<Result> results_;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TRANSFER_ENCLOSURES_H_

#ifndef RINGFOLD_SERVER_RPC_UNARY_CALL_H_
#define RINGFOLD_SERVER_RPC_UNARY_CALL_H_

#include <deque>
#include <functional>
#include <utility>

#include "server/transfer/call.h"

namespace ringfold {

// Presents the tensors of a unary call as chunks, and gathers the results into its reply.
class UnaryCall final : public Call {
 public:
  UnaryCall(std::function<absl::Status()> check, v1::Tensor& out, v1::Tensor& lse)
      : check_(std::move(check)), out_(out), lse_(lse) {}

  // Takes the request's tensors, and announces them in `infos`.
  absl::Status Load(const google::protobuf::RepeatedPtrField<v1::Tensor>& tensors,
                    google::protobuf::RepeatedPtrField<v1::TensorInfo>& infos);
  // Gives the results the form that the inputs had.
  void Finish();

  absl::Status Check() const override { return check_(); }
  absl::StatusOr<std::optional<v1::Chunk>> Read(KeepWaiting keep_waiting) override;
  absl::Status Expect(const v1::ResultHeader& header) override;
  void Report(double) override {}
  absl::Status Write(v1::Chunk chunk, KeepWaiting keep_waiting) override;

 private:
  std::function<absl::Status()> check_;
  v1::Tensor &out_, &lse_;
  std::deque<v1::Chunk> chunks_;
  bool as_values_ = false;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_RPC_UNARY_CALL_H_

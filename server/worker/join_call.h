#ifndef RINGFOLD_SERVER_WORKER_JOIN_CALL_H_
#define RINGFOLD_SERVER_WORKER_JOIN_CALL_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/common/messages.h"

namespace ringfold {

// A worker's end of GroupService.Join. One thread reads and finishes it, and any may write.
class JoinCall {
 public:
  // To the coordinator that started this worker, at the name of its socket.
  static absl::StatusOr<std::unique_ptr<JoinCall>> Local(const std::string& name,
                                                         const std::string& secret);
  static std::unique_ptr<JoinCall> Remote(const std::string& address, const std::string& secret);
  virtual ~JoinCall() = default;

  // Both block, and give false once the call has ended.
  virtual bool Read(rpc::JoinResponse& order) = 0;
  virtual bool Write(rpc::JoinRequest event) = 0;
  // Why it has.
  virtual absl::Status Finish() = 0;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_WORKER_JOIN_CALL_H_

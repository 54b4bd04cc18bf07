#ifndef RINGFOLD_SERVER_TRANSFER_TRANSFERS_H_
#define RINGFOLD_SERVER_TRANSFER_TRANSFERS_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "server/transfer/call.h"
#include "server/transfer/router.h"

namespace ringfold {

class ChunkOrder;

// The ways round the coordinator that a group offers.
struct SideChannels {
  std::span<const std::string> shard_addresses;  // By rank, or none.
  std::string shared_folder;                     // Empty for none.
};

// Gets one job's tensors to the workers and its results back, each by the way that the client
// chose: as chunks through the coordinator, directly, or through shared memory.
class Transfers {
 public:
  // What can be refused from the header alone.
  static absl::Status Check(const Request& request, const SideChannels& side_channels);

  // All the arguments must outlive it. `check` says whether the job should go on.
  Transfers(const Request& request, const Problem& problem, std::span<const Schedule> schedules,
            const SideChannels& side_channels, Call& call, KeepWaiting check);

  // Call these in turn. The job runs between the last two, and the router frees it.
  absl::Status Announce();
  // A job that `plans_slowly` gets streams of its own, so that it holds up no other.
  absl::Status Upload(Epoch& epoch, rpc::StartJob start, ChunkOrder& order, bool plans_slowly);
  absl::Status Download();

  Router& router() { return *router_; }
  int64_t routed_bytes() const { return routed_bytes_; }

 private:
  bool IsSmall(const rpc::StartJob& start) const;
  absl::Status Place(const rpc::StartJob& start);
  absl::Status RouteChunks(ChunkOrder& order);
  absl::Status Share(bool is_output, int tensor, const v1::SharedBytes& place);
  absl::Status FillGaps(int output, const v1::SharedBytes& place) const;
  absl::Status CollectChunks(std::span<const int> outputs);
  // As `check`, and meanwhile it follows what clients move directly, or write to shared memory.
  absl::Status Watch();

  const Request& request_;
  const Problem& problem_;
  const std::span<const Schedule> schedules_;
  const SideChannels& side_channels_;
  Call& call_;
  const KeepWaiting check_;
  const bool is_direct_;

  std::vector<v1::TensorInfo> results_;  // By output.
  std::unique_ptr<Router> router_;
  int64_t routed_bytes_ = 0, direct_bytes_ = 0, filled_bytes_ = 0;
  double last_asked_ = 0;
  bool router_failed_ = false;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TRANSFER_TRANSFERS_H_

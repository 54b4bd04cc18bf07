#ifndef RINGFOLD_SERVER_TRANSFER_TRANSFERS_H_
#define RINGFOLD_SERVER_TRANSFER_TRANSFERS_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/transfer/call.h"
#include "server/transfer/regions.h"
#include "server/transfer/router.h"

namespace ringfold {

class ChunkOrder;

// The ways round the coordinator that a group offers.
struct SideChannels {
  std::span<const std::string> shard_addresses;  // By rank, or none.
  const Regions* regions = nullptr;
  bool takes_devices = false;
  double ready_seconds = 0;  // How long tensors on a device may take to be ready.
};

// The regions that a request names, by their names.
using OpenRegions = absl::flat_hash_map<std::string, std::unique_ptr<SharedRegion>>;

// Gets one job's tensors to the workers and its results back, each by the way that the client
// chose: as chunks through the coordinator, directly, through shared memory, or in its GPU's.
class Transfers {
 public:
  // Refuses what can be refused from the header alone.
  static absl::StatusOr<OpenRegions> Check(const Request& request,
                                           const SideChannels& side_channels);

  // All the arguments must outlive it. `check` says whether the job should go on.
  Transfers(const Request& request, const Problem& problem, std::span<const Schedule> schedules,
            const SideChannels& side_channels, const OpenRegions& regions, Call& call,
            KeepWaiting check);

  // Call these in turn. The job runs between the last two, and the router frees it.
  absl::Status Announce();
  // A job that `plans_slowly` never rides with a slice, so that it holds up no other.
  absl::Status Upload(Epoch& epoch, rpc::StartJob start, ChunkOrder& order, bool plans_slowly);
  absl::Status Download();

  Riders riders(const std::optional<Escort>& escort) { return router_->riders(escort); }
  v1::Path path() const;
  int64_t routed_bytes() const { return routed_bytes_; }

 private:
  bool IsSmall(const rpc::StartJob& start) const;
  absl::Status Place(const rpc::StartJob& start);
  absl::Status Seal();
  absl::Status RouteChunks(ChunkOrder& order);
  absl::Status TakeSlot(int input, const v1::Chunk& chunk);
  // Moves some bytes of a tensor, which begin at `offset` from `place`.
  absl::Status Share(bool is_output, int tensor, Range bytes, const v1::SharedBytes& place,
                     int64_t offset = 0);
  absl::Status FillGaps(int output, SharedRegion& region, Range bytes) const;
  bool IsCollected(int output) const;
  absl::Status GiveInSlots();
  absl::Status CollectChunks();
  absl::Status AwaitDone();
  // As `check`, and meanwhile it follows what clients move directly, or write to shared memory.
  absl::Status Watch();

  const Request& request_;
  const Problem& problem_;
  const std::span<const Schedule> schedules_;
  const SideChannels& side_channels_;
  const OpenRegions& regions_;
  Call& call_;
  const KeepWaiting check_;
  const bool is_direct_;

  std::vector<v1::TensorInfo> results_;  // By output.
  std::unique_ptr<Router> router_;
  int64_t routed_bytes_ = 0, direct_bytes_ = 0, filled_bytes_ = 0, slots_taken_ = 0;
  double last_asked_ = 0;
  bool router_failed_ = false;
};

}  // namespace ringfold

#endif  // RINGFOLD_SERVER_TRANSFER_TRANSFERS_H_

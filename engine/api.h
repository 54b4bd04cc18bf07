// Ringfold's engine as a library: exact attention on the caller's own tensors, in the caller's
// processes. Plan once, and run many times:
//
//     engine = OpenGpu({.index = local_rank}, peers);
//     stream = engine->Adopt(cuda_stream);
//     plan = engine->MakePlan(attention, Sharding::Zigzag(tokens, world), tensors);
//     for (each layer) plan->Run(tensors, workspace, *stream);
//
// examples/cpp/two_ranks.cc is a whole program, and docs/requests.md has the arithmetic.

#ifndef RINGFOLD_ENGINE_API_H_
#define RINGFOLD_ENGINE_API_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/problem/request.h"
#include "engine/runtime/cache_plan.h"
#include "engine/runtime/plan.h"
#include "engine/strategy/cost_model.h"
#include "engine/strategy/hardware.h"
#include "engine/strategy/strategy.h"

namespace ringfold {

// What to compute. It must be the same on every rank.
struct Attention {
  AttendOptions options;
  Strategy strategy;
  // The small tensors, such as "cu_seqlens_q", "key_mask" and "sinks". They are for the whole
  // sequence, row-major and in host memory, and MakePlan copies what it needs of them.
  std::map<std::string, TensorView> small_tensors;
};

// Which rank holds which tokens, counted within a batch element or within the packed tokens. A
// rank's tensors hold its tokens in order. Shards may be uneven, in any number of pieces, or empty.
struct Sharding {
  std::vector<IndexSet> queries;  // By rank. None, for a rank that is alone.
  std::vector<IndexSet> keys;     // By default, as the queries.

  static Sharding Contiguous(int64_t tokens, int world);
  // Rank r has the pieces r and 2 * world - 1 - r, which evens out causal work.
  static Sharding Zigzag(int64_t tokens, int world);
};

// The processes that attend together, each with an engine.
struct Peers {
  int rank = 0, world = 1;
  // Takes this rank's bytes, and gives those of all the ranks in order, by any means of the
  // caller's.
  std::function<absl::StatusOr<std::vector<std::string>>(const std::string&)> all_gather;
  bool on_one_host = true;  // If so, a CPU engine listens only on loopback.
  // Given the transport while it connects, so that another thread can abort that, and then null.
  std::function<void(Transport*)> on_connecting = [](Transport*) {};
};

// What MakePlan chose, and expects of it.
struct Choice {
  Strategy strategy;
  Estimate estimate;
  std::map<std::string, double> kernel_shares;
};

// What a rank computes and communicates with.
struct Device {
  std::unique_ptr<Transport> transport;  // A rank that is alone needs none.
  std::unique_ptr<Backend> backend;      // Destroyed first, since its streams use the transport.
};

// One rank. It must outlive its plans, streams and workspaces, and any CUDA graph of theirs.
// Thread-safe.
class Engine {
 public:
  // Connects to the peers, which must all call this. `hardware` must be the same on all, since it
  // decides the strategy. engine/devices.h has this call ready for CPUs and for GPUs.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(Device device, const Peers& peers,
                                                        Hardware hardware);

  // Plans for tensors with the types, shapes, strides and alignment of `like`, whose addresses may
  // be null. With `dout`, it plans the backward pass. A forward pass may leave out `lse`. It talks
  // to no other rank.
  absl::StatusOr<std::unique_ptr<Plan>> MakePlan(const Attention& attention,
                                                 const Sharding& sharding, const Bindings& like,
                                                 Choice* choice = nullptr);
  // Plans a merge on this rank alone. It has no bindings: the parts and the result lie in the
  // workspace, at the ports of its schedule. `tensors` are as for CheckMerge, and `boundaries` is
  // the content of cu_seqlens_q.
  absl::StatusOr<std::unique_ptr<Plan>> MakeMergePlan(std::span<const TensorInfo> tensors,
                                                      const MergeOptions& options,
                                                      std::string_view boundaries,
                                                      Choice* choice = nullptr);

  // Plans a step on the caller's paged cache, for these very tensors.
  absl::StatusOr<CachePlan> MakeCachePlan(const CacheOptions& options,
                                          const CacheBindings& tensors);

  // The engine's own. Its Finish waits for what was run on it.
  Stream& stream() { return device_.backend->stream(kComputeLane); }
  // Wraps a cudaStream_t. A run on it makes its driver calls on the calling thread. After the
  // first, it allocates nothing on the GPU, makes no event and waits for no work, so a CUDA graph
  // can capture it. The exception is a plan of several seconds, or of over 16,384 sequences.
  absl::StatusOr<std::unique_ptr<Stream>> Adopt(void* cuda_stream) {
    return device_.backend->Adopt(cuda_stream);
  }
  // For a caller with no allocator of its own.
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int64_t bytes) {
    return device_.backend->NewWorkspace(bytes);
  }

  // Makes runs that wait for other ranks fail, now and for good. Call it if a peer has died.
  void Abort();

 private:
  Engine(Device device, int rank, int world, Hardware hardware);

  const Device device_;
  const int rank_, world_;
  const Hardware hardware_;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_API_H_

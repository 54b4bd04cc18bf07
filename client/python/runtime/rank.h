// What stands behind `ringfold.Engine`: an engine for each device that it has been given tensors
// on, and its channel to the other ranks. It knows nothing of Python.

#ifndef RINGFOLD_CLIENT_PYTHON_RUNTIME_RANK_H_
#define RINGFOLD_CLIENT_PYTHON_RUNTIME_RANK_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "engine/api.h"
#include "engine/runtime/host_stream.h"
#include "engine/transport/control_channel.h"

namespace ringfold::python {

inline constexpr int kHost = -1;  // In the place of a GPU's index.

// Called every so often during a wait or a run on the host, with the fraction of the run that is
// done. An error ends either.
using Poll = std::function<absl::Status(double)>;

// A plan, with what it needs in order to run and to be reported on.
struct Prepared {
  std::shared_ptr<Engine> engine;
  int device = kHost;
  std::unique_ptr<Plan> plan;
  Choice choice;
  std::vector<TensorInfo> results;  // Dense, and for the caller to allocate.
};

struct PreparedStep {
  std::shared_ptr<Engine> engine;
  int device = kHost;
  CachePlan plan;
  CacheOptions options;  // From which it was made.
  CacheBindings tensors;
};

// One thread at a time may call it.
class Rank {
 public:
  struct Options {
    int threads = 1;
    int rank = 0, world = 1;
    bool on_one_host = true;
    std::vector<int> sockets;  // Of the ControlChannel.
  };

  explicit Rank(Options options);

  // Each of these needs the other ranks to make the same call. Opening a device that is open
  // does nothing.
  absl::Status Open(int device, bool uses_cudnn, const Poll& poll);
  absl::StatusOr<std::vector<std::string>> AllGather(const std::string& own, const Poll& poll);
  // On the host it returns when the run is over. On a GPU it queues the run on `cuda_stream`.
  absl::Status Run(const Prepared& prepared, const Bindings& tensors,
                   std::span<std::byte> workspace, void* cuda_stream, const Poll& poll,
                   std::vector<Span>* timeline);
  absl::Status Run(const PreparedStep& prepared, std::span<std::byte> workspace, void* cuda_stream,
                   const Poll& poll);

  // `inputs` are without the results. The device must be open.
  absl::StatusOr<Prepared> Prepare(int device, const Attention& attention, const Sharding& sharding,
                                   Bindings inputs);
  absl::StatusOr<Prepared> PrepareMerge(int device, std::span<const TensorInfo> tensors,
                                        const MergeOptions& options, std::string_view boundaries);
  // On the host, it also checks what the small tensors hold.
  absl::StatusOr<PreparedStep> PrepareStep(int device, const CacheOptions& options,
                                           CacheBindings tensors);
  // Waits for what was queued on GPUs.
  absl::Status Finish();
  // Tells the other ranks of a failure here, and gives the group's first.
  absl::Status FailGroup(const absl::Status& failure);

 private:
  // Calls `run` with the device's stream, and ends the group if that fails.
  absl::Status OnStream(int device, void* cuda_stream, const Poll& poll,
                        absl::FunctionRef<absl::Status(Stream&)> run);
  absl::Status RunOnHost(const Prepared& prepared, const Bindings& tensors,
                         std::span<std::byte> workspace, Stream& stream, const Poll& poll,
                         std::vector<Span>* timeline);
  void AbortEngines();
  std::shared_ptr<Engine> EngineOf(int device);

  const Options options_;
  absl::Mutex mutex_;
  std::map<int, std::shared_ptr<Engine>> engines_ ABSL_GUARDED_BY(mutex_);
  Transport* connecting_ ABSL_GUARDED_BY(mutex_) = nullptr;
  bool is_aborted_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::pair<int, void*>, std::unique_ptr<Stream>> cuda_streams_;
  HostStream exchanges_{"exchange"};
  std::optional<ControlChannel> channel_;  // Destroyed first, since it aborts the engines.
};

}  // namespace ringfold::python

#endif  // RINGFOLD_CLIENT_PYTHON_RUNTIME_RANK_H_

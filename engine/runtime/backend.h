// A device: memory, streams and kernels.

#ifndef RINGFOLD_ENGINE_RUNTIME_BACKEND_H_
#define RINGFOLD_ENGINE_RUNTIME_BACKEND_H_

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/problem/cache_step.h"
#include "engine/runtime/slab.h"
#include "engine/runtime/stream.h"
#include "engine/schedule/addresses.h"
#include "engine/schedule/wire_cursor.h"

namespace ringfold {

// A schedule's compute steps, made ready for a device. It must outlive the work that it queues. One
// thread at a time may call it.
class Launcher {
 public:
  virtual ~Launcher() = default;

  // Each run begins with this, and then has all its steps on the same stream. A refusal
  // queues nothing.
  virtual absl::Status Begin(const Bases& bases, Stream& stream) = 0;
  // `operation` is one of the schedule's. An Attend's portions come in order. Their number, which
  // may double along the way, must not change a bit of the result.
  virtual void Launch(const Operation& operation, Portion portion, Stream& stream) = 0;
  // What it holds on the device.
  virtual int64_t bytes() const { return 0; }
};

// A device's kernels for steps on a paged cache. They only queue work.
class CacheKernels {
 public:
  struct Needs {
    int64_t scratch_bytes = 0;  // A multiple of 16.
    int64_t partials = 1;       // Among which Attend divides the keys.
  };

  virtual ~CacheKernels() = default;

  virtual Needs NeedsOf(const CacheStep& step) const = 0;
  // Appends, and attends to this rank's pages. The number of portions changes no bit.
  virtual void Attend(const CacheStep& step, uint64_t scratch, const Partials& partials,
                      Portion portion, Stream& stream) = 0;
  // Merges them in order. It may spoil them.
  virtual void Merge(const CacheStep& step, const Partials& partials, const StepResult& result,
                     Stream& stream) = 0;
};

// An allocation of another process's, mapped for as long as `data` is held.
struct ImportedMemory {
  std::shared_ptr<std::byte> data;
  int64_t bytes = 0;
};

// Thread-safe. It must outlive all that it makes.
class Backend {
 public:
  virtual ~Backend() = default;

  // For example "AVX2, 4 threads".
  virtual std::string Describe() const = 0;
  virtual Stream& stream(Lane lane) = 0;
  // A count that grows while steps advance, if the backend can see into them. It tells a slow
  // slice from one that hangs.
  virtual int64_t activity() const { return 0; }

  // Whether attention is as quick on a tensor that lies so as on a dense copy of it.
  virtual bool ReadsInPlace(const Problem&, const RowView&) const { return true; }
  // `problem` and `schedule` must outlive the result.
  virtual absl::StatusOr<std::unique_ptr<Launcher>> Compile(const Problem& problem,
                                                            const Schedule& schedule,
                                                            PageMemory pages) = 0;

  virtual CacheKernels& cache_kernels() = 0;

  // Whoever frees a page or a workspace must know that no step uses it.
  virtual Slab& slab() = 0;
  virtual absl::StatusOr<std::shared_ptr<std::byte>> NewWorkspace(int64_t bytes) = 0;

  // Copy between the device and host memory, where the pieces lie at their wire offsets. Both
  // return once they are finished with the host's.
  virtual absl::Status Upload(std::span<const Piece> pieces, const std::byte* host,
                              std::span<std::byte> device) = 0;
  virtual absl::Status Download(std::span<const Piece> pieces, const std::byte* device,
                                std::byte* host) = 0;
  // Holds the compute lane's later work back until the uploads so far have landed.
  virtual void FenceUploads() {}
  // Whether each of those copies has a cost of its own, so that fragments are worth gathering
  // first.
  virtual bool is_remote() const { return false; }

  // The 16 bytes that name a GPU to every process.
  virtual std::string uuid() const { return ""; }
  // These three take CUDA's handles: a cudaStream_t, and those of memory and events between
  // processes.
  virtual absl::StatusOr<std::unique_ptr<Stream>> Adopt(void* /*stream*/) { return NoGpu(); }
  virtual absl::StatusOr<ImportedMemory> ImportMemory(std::string_view) { return NoGpu(); }
  virtual absl::StatusOr<std::unique_ptr<Event>> ImportEvent(std::string_view) { return NoGpu(); }

 private:
  static absl::Status NoGpu() { return absl::FailedPreconditionError("the device is not a GPU"); }
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_RUNTIME_BACKEND_H_

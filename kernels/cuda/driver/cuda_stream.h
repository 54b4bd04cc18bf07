#ifndef RINGFOLD_KERNELS_CUDA_DRIVER_CUDA_STREAM_H_
#define RINGFOLD_KERNELS_CUDA_DRIVER_CUDA_STREAM_H_

#include <memory>

#include "absl/synchronization/mutex.h"
#include "engine/runtime/host_stream.h"
#include "kernels/cuda/driver/gpu.h"

namespace ringfold::cuda {

class Family;

// A CUDA stream with two threads. The *feeder* makes every call that queues device work, in order,
// so a call that is slow to queue, as NCCL's are, blocks nobody else. The *watcher* polls for the
// end of that work. Nothing ever synchronises with the device, so nothing can hang on it.
class CudaStream final : public Stream {
 public:
  // The streams of one backend are a family: they share a clock, and they fail together.
  static absl::StatusOr<std::shared_ptr<Family>> MakeFamily(const Gpu& gpu);
  static absl::StatusOr<std::unique_ptr<CudaStream>> Create(const Gpu& gpu,
                                                            std::shared_ptr<Family> family,
                                                            bool high_priority);
  ~CudaStream() override;

  // For work given to Launch, which runs on the feeder with the GPU current.
  CUstream handle() const { return handle_; }
  // Waits for all that is queued.
  absl::Status Finish();

  std::shared_ptr<const Event> Record() override;
  void Wait(std::shared_ptr<const Event> event) override;
  void Launch(absl::AnyInvocable<absl::Status() &&> work) override;
  void Notify(absl::AnyInvocable<void(const absl::Status&) &&> observer) override;
  // With OK, it only takes on a failure of the family.
  void Fail(absl::Status reason) override;

 private:
  CudaStream(Gpu gpu, std::shared_ptr<Family> family, CUstream handle);

  const Gpu gpu_;
  const std::shared_ptr<Family> family_;
  CUstream handle_;
  HostStream watcher_, feeder_;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DRIVER_CUDA_STREAM_H_

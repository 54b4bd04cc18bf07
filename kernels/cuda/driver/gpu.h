// One GPU, through CUDA's driver API. The driver is loaded at run time, and nothing links to CUDA.

#ifndef RINGFOLD_KERNELS_CUDA_DRIVER_GPU_H_
#define RINGFOLD_KERNELS_CUDA_DRIVER_GPU_H_

#include <cuda.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/base/dynamic_library.h"

// clang-format off
#define RINGFOLD_CUDA_FUNCTIONS(F) \
  F(cuInit) F(cuGetErrorString) F(cuDriverGetVersion) \
  F(cuDeviceGetCount) F(cuDeviceGet) F(cuDeviceGetName) F(cuDeviceGetAttribute) F(cuDeviceTotalMem) \
  F(cuDevicePrimaryCtxRetain) F(cuCtxSetCurrent) \
  F(cuCtxGetStreamPriorityRange) F(cuStreamCreateWithPriority) F(cuStreamDestroy) F(cuStreamWaitEvent) \
  F(cuStreamIsCapturing) F(cuMemcpyHtoDAsync) F(cuMemGetAddressRange) F(cuDeviceGetUuid) \
  F(cuIpcOpenMemHandle) F(cuIpcCloseMemHandle) F(cuIpcOpenEventHandle) F(cuThreadExchangeStreamCaptureMode) \
  F(cuEventCreate) F(cuEventDestroy) F(cuEventRecord) F(cuEventQuery) F(cuEventElapsedTime) \
  F(cuMemPoolCreate) F(cuMemPoolSetAttribute) F(cuMemPoolDestroy) F(cuMemAllocFromPoolAsync) F(cuMemFreeAsync) \
  F(cuMemPoolTrimTo) F(cuMemAddressReserve) F(cuMemAddressFree) F(cuMemCreate) F(cuMemRelease) F(cuMemMap) \
  F(cuMemUnmap) F(cuMemSetAccess) F(cuMemExportToShareableHandle) F(cuMemImportFromShareableHandle) \
  F(cuMemGetInfo) F(cuMemHostAlloc) F(cuMemFreeHost) F(cuMemcpy2DAsync) F(cuMemcpyDtoDAsync) F(cuMemsetD32Async) \
  F(cuModuleLoadData) F(cuModuleUnload) F(cuModuleGetFunction) F(cuFuncSetAttribute) F(cuLaunchKernelEx)
// clang-format on

// Calls one of those functions on a Gpu, and gives a Status that names it.
#define RINGFOLD_CUDA(gpu, function, ...) (gpu).Check((gpu).api().function(__VA_ARGS__), #function)

namespace ringfold::cuda {

struct DriverApi {
  RINGFOLD_FUNCTION_TABLE(RINGFOLD_CUDA_FUNCTIONS)
};

// Says what is missing, if there is no usable driver.
absl::StatusOr<DriverApi> LoadDriver();

struct GpuFacts {
  std::string name, uuid;
  int major = 0, minor = 0;  // The compute capability.
  int multiprocessors = 0;
  int64_t memory_bytes = 0;
};

// Makes no context, so a coordinator can ask without using a GPU's memory.
absl::StatusOr<std::vector<GpuFacts>> ListGpus(const DriverApi& api);

// A copyable handle, for any thread.
class Gpu {
 public:
  // Retains the device's primary context, which NCCL and cuDNN share, for the life of the process.
  static absl::StatusOr<Gpu> Open(const DriverApi& api, int index);

  const DriverApi& api() const { return *api_; }
  int index() const { return index_; }
  const GpuFacts& facts() const { return facts_; }

  // A thread calls this before anything else.
  absl::Status MakeCurrent() const { return RINGFOLD_CUDA(*this, cuCtxSetCurrent, context_); }
  absl::Status Check(CUresult result, std::string_view function) const;

 private:
  std::shared_ptr<const DriverApi> api_;
  int index_ = 0;
  GpuFacts facts_;
  CUcontext context_ = nullptr;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DRIVER_GPU_H_

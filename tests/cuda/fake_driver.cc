#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>

#include "engine/base/util.h"
#include "gtest/gtest.h"
#include "kernels/cuda/device/params.h"
#include "tests/cuda/fake_world.h"

struct CUfunc_st {
  std::string name;
  const ringfold::cuda::emulator::Kernel* kernel = nullptr;
  unsigned most_shared_bytes = 48 << 10;
};

struct CUmod_st {
  std::deque<CUfunc_st> functions;
};

namespace ringfold::cuda::fake {
namespace {

constexpr int kGpus = 8, kHighPriority = -5;
constexpr size_t kMemoryBytes = size_t{16} << 30;
constexpr int kPatience = 12;  // Polls for which a starved stream waits.
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool IsRestricted() { return world.is_capturing && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED; }

bool StepOneOf(bool high_priority) {
  std::ranges::shuffle(world.streams, world.random);
  for (CUstream stream : world.streams) {
    if (stream->high_priority != high_priority || stream->queue.empty() || !stream->queue.front()())
      continue;
    stream->queue.pop_front();
    return true;
  }
  return false;
}

void Advance() {
  const bool starved = world.behaviour.starves_high_priority;
  while (world.sticky == CUDA_SUCCESS && StepOneOf(!starved)) world.idle_polls = 0;
  if (++world.idle_polls < kPatience) return;
  while (world.sticky == CUDA_SUCCESS && StepOneOf(starved) && !StepOneOf(!starved)) {
  }
}

// For tests that run the program: FAKE_CUDA_TRACE names a file for each copy and kernel as it runs.
void Trace(std::string_view what, size_t size) {
  if (const char* path = std::getenv("FAKE_CUDA_TRACE"))
    std::ofstream(path, std::ios::app) << what << " " << size << "\n";
}

void Copy2D(const CUDA_MEMCPY2D& c) {
  const bool up = c.dstMemoryType == CU_MEMORYTYPE_DEVICE;
  const uint64_t from = up ? reinterpret_cast<uint64_t>(c.srcHost) : c.srcDevice,
                 to = up ? c.dstDevice : reinterpret_cast<uint64_t>(c.dstHost);
  world.host_bytes += static_cast<int64_t>(c.WidthInBytes * c.Height);
  Trace(up ? "up" : "down", c.WidthInBytes * c.Height);
  EXPECT_LE(c.WidthInBytes, std::min(c.srcPitch, c.dstPitch));
  for (size_t row = 0; row < c.Height; ++row) {
    // The host's side must be pinned, so it is an allocation too.
    ASSERT_TRUE(world.IsAllocated(from + row * c.srcPitch, c.WidthInBytes) &&
                world.IsAllocated(to + row * c.dstPitch, c.WidthInBytes));
    std::memcpy(reinterpret_cast<void*>(to + row * c.dstPitch),
                reinterpret_cast<void*>(from + row * c.srcPitch), c.WidthInBytes);
  }
}

void* Allocate(size_t bytes) {
  constexpr size_t kMostPoisoned = 2 << 20;
  void* memory = std::aligned_alloc(256, RoundUp(static_cast<int64_t>(bytes), 256));
  std::memset(memory, 0xff, std::min(bytes, kMostPoisoned));
  world.allocations[reinterpret_cast<uint64_t>(memory)] = bytes;
  world.largest_allocation = std::clamp(bytes, world.largest_allocation, kMemoryBytes);
  ++world.live_objects;
  return memory;
}

void Free(uint64_t address) {
  EXPECT_EQ(world.allocations.erase(address), 1);
  std::free(reinterpret_cast<void*>(address));
}

void AddDevices(DriverApi& api) {
  api.cuInit = [](unsigned) { return CUDA_SUCCESS; };
  api.cuGetErrorString = [](CUresult, const char** text) {
    return *text = "a fake error", CUDA_SUCCESS;
  };
  api.cuDriverGetVersion = [](int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; };
  api.cuDeviceGetCount = [](int* count) { return *count = kGpus, CUDA_SUCCESS; };
  api.cuDeviceGet = [](CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; };
  api.cuDeviceGetName = [](char* name, int, CUdevice) {
    return std::memcpy(name, "Fake", 5), CUDA_SUCCESS;
  };
  api.cuDeviceGetAttribute = [](int* value, CUdevice_attribute which, CUdevice) {
    if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 6, CUDA_SUCCESS;
    return *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, CUDA_SUCCESS;
  };
  api.cuDeviceGetUuid = [](CUuuid* uuid, CUdevice device) {
    return std::memset(uuid, 'a' + device, sizeof(*uuid)), CUDA_SUCCESS;
  };
  api.cuThreadExchangeStreamCaptureMode = [](CUstreamCaptureMode* mode) {
    return std::swap(*mode, capture_mode), CUDA_SUCCESS;
  };
  api.cuDeviceTotalMem = [](size_t* bytes, CUdevice) {
    return *bytes = kMemoryBytes, CUDA_SUCCESS;
  };
  api.cuDevicePrimaryCtxRetain = [](CUcontext* context, CUdevice device) {
    return *context = reinterpret_cast<CUcontext>(intptr_t{device} + 1), CUDA_SUCCESS;
  };
  api.cuCtxSetCurrent = [](CUcontext context) {
    return current_gpu = static_cast<int>(reinterpret_cast<intptr_t>(context)) - 1, CUDA_SUCCESS;
  };
  api.cuCtxGetStreamPriorityRange = [](int* low, int* high) {
    return *low = 0, *high = kHighPriority, CUDA_SUCCESS;
  };
}

void AddStreams(DriverApi& api) {
  api.cuStreamCreateWithPriority = [](CUstream* stream, unsigned flags, int priority) {
    return Call("cuStreamCreate", [&] {
      EXPECT_EQ(flags, CU_STREAM_NON_BLOCKING);
      world.streams.push_back(*stream = new CUstream_st{priority == kHighPriority});
      ++world.live_objects;
    });
  };
  api.cuStreamDestroy = [](CUstream stream) {
    return Release([&] {
      std::erase(world.streams, stream);
      delete stream;
    });
  };
  api.cuStreamWaitEvent = [](CUstream stream, CUevent event, unsigned) {
    return Call("cuStreamWaitEvent", [&] {
      ASSERT_TRUE(event->time) << "waiting on an event that is not yet recorded does nothing";
      if (stream != nullptr && world.behaviour.drops_waits_of != stream->high_priority)
        stream->queue.emplace_back([time = event->time] { return *time != 0; });
    });
  };
  api.cuStreamIsCapturing = [](CUstream stream, CUstreamCaptureStatus* status) {
    return Call("cuStreamIsCapturing", [&] {
      *status = stream->capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                           : CU_STREAM_CAPTURE_STATUS_NONE;
    });
  };
  api.cuEventCreate = [](CUevent* event, unsigned flags) {
    return Call("cuEventCreate", [&] {
      *event = new CUevent_st, ++world.live_objects;
      if ((flags & CU_EVENT_INTERPROCESS) != 0) ShareEvent(*event);
    });
  };
  api.cuEventDestroy = [](CUevent event) {
    return Release([&] { UnshareEvent(event), delete event; });
  };
  api.cuEventRecord = [](CUevent event, CUstream stream) {
    return Call("cuEventRecord", [&] {
      if (event->unreached != nullptr) ++*event->unreached;
      Queue(stream, [time = event->time = std::make_shared<double>(0), count = event->unreached] {
        *time = Now();
        if (count != nullptr) --*count;
      });
    });
  };
  api.cuEventQuery = [](CUevent event) {
    const std::scoped_lock lock(world.mutex);
    EXPECT_FALSE(IsRestricted()) << "an event was queried during a capture";
    ++world.calls["cuEventQuery"];
    if (!event->time)
      return event->unreached != nullptr && *event->unreached > 0 ? CUDA_ERROR_NOT_READY
                                                                  : CUDA_SUCCESS;
    if (*event->time == 0) Advance();
    if (world.sticky != CUDA_SUCCESS) return world.sticky;
    return *event->time != 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  };
  api.cuEventElapsedTime = [](float* milliseconds, CUevent begin, CUevent end) {
    const std::scoped_lock lock(world.mutex);
    if (*begin->time == 0 || *end->time == 0) return CUDA_ERROR_NOT_READY;
    return *milliseconds = static_cast<float>(1e3 * (*end->time - *begin->time)), CUDA_SUCCESS;
  };
}

void AddMemory(DriverApi& api) {
  api.cuMemPoolCreate = [](CUmemoryPool* pool, const CUmemPoolProps*) {
    return Call("cuMemPoolCreate",
                [&] { *pool = reinterpret_cast<CUmemoryPool>(&world), ++world.live_objects; });
  };
  api.cuMemPoolSetAttribute = [](CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; };
  api.cuMemPoolTrimTo = [](CUmemoryPool, size_t) { return Call("cuMemPoolTrimTo", [] {}); };
  api.cuMemPoolDestroy = [](CUmemoryPool) { return Release([] {}); };
  api.cuMemAllocFromPoolAsync = [](CUdeviceptr* address, size_t bytes, CUmemoryPool, CUstream) {
    return Call("cuMemAllocFromPoolAsync",
                [&] { *address = reinterpret_cast<CUdeviceptr>(Allocate(bytes)); });
  };
  // As early as a real one could.
  api.cuMemFreeAsync = [](CUdeviceptr address, CUstream stream) {
    return Release([&] {
      const bool is_idle = stream->queue.empty() || world.sticky != CUDA_SUCCESS;
      Queue(is_idle ? nullptr : stream, [address] { Free(address); });
    });
  };
  api.cuMemGetInfo = [](size_t* free, size_t* total) {
    return Call("cuMemGetInfo",
                [&] { *free = (*total = kMemoryBytes) - world.largest_allocation; });
  };
  api.cuMemHostAlloc = [](void** memory, size_t bytes, unsigned) {
    return Call("cuMemHostAlloc", [&] { *memory = Allocate(bytes); });
  };
  api.cuMemFreeHost = [](void* memory) {
    return Release([&] { Free(reinterpret_cast<uint64_t>(memory)); });
  };
  api.cuMemcpy2DAsync = [](const CUDA_MEMCPY2D* copy, CUstream stream) {
    return Call("cuMemcpy2DAsync", [&] { Queue(stream, [copy = *copy] { Copy2D(copy); }); });
  };
  // From pageable memory, which it reads at once.
  api.cuMemcpyHtoDAsync = [](CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    return Call("cuMemcpyHtoDAsync", [&] {
      world.host_bytes += static_cast<int64_t>(bytes);
      Queue(stream, [to, staged = std::string(static_cast<const char*>(from), bytes)] {
        ASSERT_TRUE(world.IsAllocated(to, staged.size()));
        staged.copy(reinterpret_cast<char*>(to), staged.size());
      });
    });
  };
  api.cuMemcpyDtoDAsync = [](CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return Call("cuMemcpyDtoDAsync", [&] {
      Queue(stream, [=] {
        ASSERT_TRUE(world.IsAllocated(from, bytes) && world.IsAllocated(to, bytes));
        std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
      });
    });
  };
  api.cuMemsetD32Async = [](CUdeviceptr address, unsigned value, size_t count, CUstream stream) {
    return Call("cuMemsetD32Async", [&] {
      Queue(stream, [=] {
        ASSERT_TRUE(world.IsAllocated(address, 4 * count));
        std::fill_n(reinterpret_cast<unsigned*>(address), count, value);
      });
    });
  };
}

void AddKernels(DriverApi& api) {
  api.cuModuleLoadData = [](CUmodule* module, const void*) {
    return Call("cuModuleLoadData", [&] { *module = new CUmod_st, ++world.live_objects; });
  };
  api.cuModuleUnload = [](CUmodule module) { return Release([&] { delete module; }); };
  api.cuModuleGetFunction = [](CUfunction* function, CUmodule module, const char* name) {
    *function = &module->functions.emplace_back(name, emulator::FindKernel(name));
    return (*function)->kernel != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
  };
  api.cuFuncSetAttribute = [](CUfunction function, CUfunction_attribute, int bytes) {
    return function->most_shared_bytes = bytes, CUDA_SUCCESS;
  };
  api.cuLaunchKernelEx = [](const CUlaunchConfig* config, CUfunction function, void** arguments,
                            void**) {
    const unsigned blocks = config->gridDimX, shared_bytes = config->sharedMemBytes;
    if (blocks == 0 || config->blockDimX != kThreads || shared_bytes > function->most_shared_bytes)
      return CUDA_ERROR_INVALID_VALUE;
    return Call("cuLaunchKernelEx", [&] {
      ++world.launched[function->name];
      const auto* params = static_cast<const std::byte*>(arguments[0]);
      Queue(config->hStream, [=, kernel = function->kernel,
                              copy = std::vector(params, params + function->kernel->params_bytes)] {
        Trace(function->name, blocks);
        const absl::Status status =
            emulator::Launch(*kernel, copy.data(), blocks, shared_bytes, world.behaviour.kernels);
        if (status.ok()) return;
        std::fprintf(stderr, "%s\n", status.ToString().c_str());
        world.sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
      });
    });
  };
}

}  // namespace

CUresult Call(std::string_view name, const std::function<void()>& body) {
  const std::scoped_lock lock(world.mutex);
  EXPECT_GE(current_gpu, 0) << name << " was called without a context";
  EXPECT_FALSE(IsRestricted() && (name.starts_with("cuMemAlloc") || name == "cuMemHostAlloc" ||
                                  name == "cuMemcpyHtoDAsync"))
      << name << " was called during a capture";
  ++world.calls[std::string(name)];
  if (world.sticky != CUDA_SUCCESS) return world.sticky;
  if (world.ShouldFail(name))
    return name == "cuMemAllocFromPoolAsync" || name == "cuMemCreate" ? CUDA_ERROR_OUT_OF_MEMORY
                                                                      : CUDA_ERROR_UNKNOWN;
  body();
  return CUDA_SUCCESS;
}

CUresult Release(const std::function<void()>& body) {
  const std::scoped_lock lock(world.mutex);
  --world.live_objects;
  body();
  return CUDA_SUCCESS;
}

void Queue(CUstream stream, std::function<void()> work) {
  if (stream == nullptr) return work();
  EXPECT_FALSE(stream->owes_transfer) << "work was queued before NCCL had queued its transfer";
  if (stream->capture != nullptr) return stream->capture->push_back(std::move(work));
  stream->queue.emplace_back([work = std::move(work)] { return work(), true; });
}

Graph Capture(CUstream stream, const std::function<void()>& queue) {
  Graph graph;
  const auto set = [&](Graph* capture) {
    const std::scoped_lock lock(world.mutex);
    stream->capture = capture;
    world.is_capturing = capture != nullptr;
  };
  set(&graph);
  queue();
  set(nullptr);
  return graph;
}

std::map<std::string, int> DriverCalls() {
  const std::scoped_lock lock(world.mutex);
  return world.calls;
}

int64_t HostBytes() {
  const std::scoped_lock lock(world.mutex);
  return world.host_bytes;
}

void Behave(const Behaviour& behaviour) {
  const std::scoped_lock lock(world.mutex);
  world.behaviour = behaviour;
  if (!behaviour.kernels.is_allocated) {
    world.behaviour.kernels.is_allocated = [](uint64_t address, size_t bytes) {
      return world.IsAllocated(address, bytes);
    };
  }
  world.random.seed(behaviour.seed);
  world.launched.clear();
  world.calls.clear();
  world.host_bytes = 0;
  world.connected_pairs.clear();
}

void Heal() {
  const std::scoped_lock lock(world.mutex);
  world.sticky = CUDA_SUCCESS;
  world.live_objects = 0;
  world.largest_allocation = 0;
}

std::map<std::string, int> LaunchedKernels() {
  const std::scoped_lock lock(world.mutex);
  return world.launched;
}

int ConnectedPairs() {
  const std::scoped_lock lock(world.mutex);
  return static_cast<int>(world.connected_pairs.size());
}

int LiveObjects() {
  const std::scoped_lock lock(world.mutex);
  return world.live_objects;
}

void LaunchOnStream(CUstream stream, std::function<void()> kernel) {
  const std::scoped_lock lock(world.mutex);
  Queue(stream, std::move(kernel));
}

DriverApi Driver() {
  DriverApi api;
  for (const auto add : {AddDevices, AddStreams, AddMemory, AddMappings, AddKernels, AddSharing})
    add(api);
  api.ForEachFunction(
      [](const char* name, auto function) { EXPECT_NE(function, nullptr) << name; });
  return api;
}

}  // namespace ringfold::cuda::fake

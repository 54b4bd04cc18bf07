// CUDA's virtual memory, on memfds and mmap. A store through a read-only mapping is a crash.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gtest/gtest.h"
#include "tests/cuda/fake_world.h"

namespace ringfold::cuda::fake {
namespace {

constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

void* At(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace

void AddMappings(DriverApi& api) {
  using Handle = CUmemGenericAllocationHandle;
  using Flags = unsigned long long;  // NOLINT(google-runtime-int): the driver's type.
  api.cuMemAddressReserve = [](CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, Flags) {
    return Call("cuMemAddressReserve", [&] {
      *address = reinterpret_cast<CUdeviceptr>(mmap(nullptr, bytes, PROT_NONE, kReserved, -1, 0));
      ++world.live_objects;
    });
  };
  api.cuMemAddressFree = [](CUdeviceptr address, size_t bytes) {
    return Release([&] { munmap(At(address), bytes); });
  };
  api.cuMemCreate = [](Handle* memory, size_t bytes, const CUmemAllocationProp*, Flags) {
    return Call("cuMemCreate", [&] {
      const int file = memfd_create("fake-gpu", MFD_CLOEXEC);
      const std::string poison(size_t{2} << 20, '\xff');
      EXPECT_EQ(write(file, poison.data(), poison.size()), poison.size());
      EXPECT_EQ(ftruncate(file, static_cast<off_t>(bytes)), 0);
      *memory = file, ++world.live_objects;
    });
  };
  api.cuMemRelease = [](Handle memory) {
    return Release([&] { close(static_cast<int>(memory)); });
  };
  api.cuMemExportToShareableHandle = [](void* file, Handle memory, CUmemAllocationHandleType,
                                        Flags) {
    return Call("cuMemExportToShareableHandle", [&] {
      *static_cast<int*>(file) = fcntl(static_cast<int>(memory), F_DUPFD_CLOEXEC, 0);
    });
  };
  api.cuMemImportFromShareableHandle = [](Handle* memory, void* file, CUmemAllocationHandleType) {
    return Call("cuMemImportFromShareableHandle", [&] {
      *memory = fcntl(static_cast<int>(reinterpret_cast<intptr_t>(file)), F_DUPFD_CLOEXEC, 0);
      ++world.live_objects;
    });
  };
  api.cuMemMap = [](CUdeviceptr address, size_t bytes, size_t, Handle memory, Flags) {
    return Call("cuMemMap", [&] {
      EXPECT_TRUE(world.allocations.emplace(address, bytes).second) << "it is mapped already";
      EXPECT_NE(
          mmap(At(address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, static_cast<int>(memory), 0),
          MAP_FAILED);
      ++world.live_objects;
    });
  };
  api.cuMemSetAccess = [](CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access,
                          size_t) {
    return Call("cuMemSetAccess", [&] {
      const bool writes = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
      mprotect(At(address), bytes, writes ? PROT_READ | PROT_WRITE : PROT_READ);
    });
  };
  api.cuMemUnmap = [](CUdeviceptr address, size_t bytes) {
    const std::scoped_lock lock(world.mutex);
    if (world.allocations.erase(address) == 0) return CUDA_ERROR_INVALID_VALUE;
    EXPECT_NE(mmap(At(address), bytes, PROT_NONE, kReserved | MAP_FIXED, -1, 0), MAP_FAILED);
    return --world.live_objects, CUDA_SUCCESS;
  };
}

}  // namespace ringfold::cuda::fake

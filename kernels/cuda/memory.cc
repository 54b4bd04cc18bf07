#include "kernels/cuda/memory.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold::cuda {
namespace {

// Cuts pieces into loads of at most `bytes`.
std::vector<std::vector<Piece>> InLoads(std::span<const Piece> pieces, int64_t bytes) {
  std::vector<std::vector<Piece>> loads;
  int64_t room = 0;
  for (const Piece& piece : pieces) {
    for (PieceCutter cutter(piece); !cutter.empty(); room -= loads.back().back().bytes()) {
      if (room == 0) {
        loads.emplace_back();
        room = bytes;
      }
      loads.back().push_back(cutter.Cut(room));
    }
  }
  return loads;
}

// Joins pieces that continue one another, as those of a rank with only some heads do. The copy
// engine then takes them all at once.
std::vector<Piece> Joined(std::span<const Piece> pieces) {
  std::vector<Piece> joined;
  for (Piece piece : pieces) {
    // Dense rows count as bytes, so that they can be joined and cut anywhere.
    if (piece.stride == piece.row_bytes) piece = {0, piece.workspace_offset, piece.bytes(), 1, 1};
    Piece* last = joined.empty() ? nullptr : &joined.back();
    if (last != nullptr && last->row_bytes == piece.row_bytes && last->stride == piece.stride &&
        last->workspace_offset + last->rows * last->stride == piece.workspace_offset) {
      last->rows += piece.rows;
    } else {
      joined.push_back(piece);
    }
  }
  for (Piece& piece : joined) {
    if (piece.stride == piece.row_bytes)
      piece = {0, piece.workspace_offset, 1, piece.bytes(), piece.bytes()};
  }
  return joined;
}

CUDA_MEMCPY2D Describe(const Piece& piece, std::byte* host, Address device, bool up) {
  const auto width = static_cast<size_t>(piece.row_bytes),
             stride = static_cast<size_t>(piece.stride);
  const Address address = device + piece.workspace_offset;
  return {.srcMemoryType = up ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE,
          .srcHost = up ? host : nullptr,
          .srcDevice = up ? 0 : address,
          .srcPitch = up ? width : stride,
          .dstMemoryType = up ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST,
          .dstHost = up ? nullptr : host,
          .dstDevice = up ? address : 0,
          .dstPitch = up ? stride : width,
          .WidthInBytes = width,
          .Height = static_cast<size_t>(piece.rows)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Memory>> Memory::Create(const Gpu& gpu,
                                                       std::unique_ptr<CudaStream> stream,
                                                       int64_t reserved_bytes) {
  std::unique_ptr<Memory> memory(new Memory(gpu, std::move(stream)));
  RETURN_IF_ERROR(gpu.MakeCurrent());
  CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED};
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu.index();
  RETURN_IF_ERROR(RINGFOLD_CUDA(gpu, cuMemPoolCreate, &memory->pool_, &properties));
  cuuint64_t keep_all = std::numeric_limits<cuuint64_t>::max();
  RETURN_IF_ERROR(RINGFOLD_CUDA(gpu, cuMemPoolSetAttribute, memory->pool_,
                                CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep_all));
  for (Ring* ring : {&memory->uploads_, &memory->downloads_}) {
    RETURN_IF_ERROR(
        RINGFOLD_CUDA(gpu, cuMemHostAlloc, &ring->memory, Ring::kBuffers * Ring::kBufferBytes, 0));
  }
  RETURN_IF_ERROR(memory->Allocate(reserved_bytes).status());  // Freed into the pool.
  return memory;
}

Memory::~Memory() {
  stream_->Finish().IgnoreError();
  gpu_.MakeCurrent().IgnoreError();
  if (pool_ != nullptr) gpu_.api().cuMemPoolDestroy(pool_);
  for (const Ring* ring : {&uploads_, &downloads_}) {
    if (ring->memory != nullptr) gpu_.api().cuMemFreeHost(ring->memory);
  }
}

absl::StatusOr<Memory::Allocation> Memory::Allocate(int64_t bytes) {
  CUdeviceptr address = 0;
  absl::Status status;  // Apart from the stream's, since a lack of memory is not for good.
  stream_->Launch([&] {
    status = RINGFOLD_CUDA(gpu_, cuMemAllocFromPoolAsync, &address, std::max<int64_t>(bytes, 1),
                           pool_, stream_->handle());
    return absl::OkStatus();
  });
  const absl::Status finished = stream_->Finish();  // From then on, any stream may use it.
  // It is freed after the uploads to it, and even if the stream has failed.
  Allocation allocation(reinterpret_cast<std::byte*>(address), [this, address](std::byte*) {
    stream_->LaunchAlways(
        [this, address] { gpu_.api().cuMemFreeAsync(address, stream_->handle()); });
  });
  RETURN_IF_ERROR(finished);
  if (status.ok()) return allocation;
  return absl::Status(status.code(),
                      absl::StrCat("cannot allocate ", FormatBytes(bytes), " on GPU ", gpu_.index(),
                                   ": ", status.message()));
}

void Memory::ShrinkTo(int64_t bytes) const {
  gpu_.MakeCurrent().IgnoreError();
  gpu_.api().cuMemPoolTrimTo(pool_, bytes);
}

absl::Status Memory::Copy(std::span<const std::byte> from, Address to) {
  stream_->Launch([this, from, to] {
    return RINGFOLD_CUDA(gpu_, cuMemcpyDtoDAsync, to, reinterpret_cast<Address>(from.data()),
                         from.size(), stream_->handle());
  });
  return stream_->Finish();
}

absl::Status Memory::Ring::Await(int64_t turn) {
  std::future<absl::Status>& copy = copies[turn % kBuffers];
  return copy.valid() ? copy.get() : absl::OkStatus();
}

void Memory::Send(Ring& ring, std::span<const Piece> pieces, Address device) {
  stream_->Launch([this, joined = Joined(pieces), device, host = ring.at(ring.next),
                   up = &ring == &uploads_]() mutable -> absl::Status {
    for (const Piece& piece : joined) {
      const CUDA_MEMCPY2D copy =
          Describe(piece, std::exchange(host, host + piece.bytes()), device, up);
      RETURN_IF_ERROR(RINGFOLD_CUDA(gpu_, cuMemcpy2DAsync, &copy, stream_->handle()));
    }
    return absl::OkStatus();
  });
  std::promise<absl::Status> promise;
  ring.copies[ring.next++ % Ring::kBuffers] = promise.get_future();
  stream_->Notify([promise = std::move(promise)](const absl::Status& status) mutable {
    promise.set_value(status);
  });
}

absl::Status Memory::Upload(std::span<const Piece> pieces, const std::byte* host, Address device) {
  for (const std::vector<Piece>& load : InLoads(pieces, Ring::kBufferBytes)) {
    const absl::MutexLock lock(uploads_.mutex);
    RETURN_IF_ERROR(uploads_.Await(uploads_.next));
    std::byte* to = uploads_.at(uploads_.next);
    for (const Piece& piece : load) to = std::copy_n(host + piece.wire_offset, piece.bytes(), to);
    Send(uploads_, load, device);
  }
  return absl::OkStatus();
}

absl::Status Memory::Download(std::span<const Piece> pieces, Address device, std::byte* host) {
  const std::vector<std::vector<Piece>> loads = InLoads(pieces, Ring::kBufferBytes);
  const absl::MutexLock lock(downloads_.mutex);
  downloads_.next = 0;
  for (int64_t turn = 0; turn < std::ssize(loads); ++turn) {
    while (downloads_.next < std::min(std::ssize(loads), turn + Ring::kBuffers))
      Send(downloads_, loads[downloads_.next], device);
    RETURN_IF_ERROR(downloads_.Await(turn));
    const std::byte* from = downloads_.at(turn);
    for (const Piece& piece : loads[turn])
      std::copy_n(std::exchange(from, from + piece.bytes()), piece.bytes(),
                  host + piece.wire_offset);
  }
  return absl::OkStatus();
}

}  // namespace ringfold::cuda

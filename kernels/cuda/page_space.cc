#include "kernels/cuda/page_space.h"

#include <unistd.h>

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "engine/base/status.h"

namespace ringfold::cuda {
namespace {

constexpr CUmemAllocationHandleType kFile = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

CUmemLocation LocationOf(const Gpu& gpu) {
  CUmemLocation location{.type = CU_MEM_LOCATION_TYPE_DEVICE};
  location.id = gpu.index();
  return location;
}

}  // namespace

absl::StatusOr<std::shared_ptr<PageSpace>> PageSpace::Create(const Gpu& gpu, int64_t bytes,
                                                             Holder holder) {
  std::shared_ptr<PageSpace> space(new PageSpace(gpu, bytes, std::move(holder)));
  RETURN_IF_ERROR(gpu.MakeCurrent());
  RETURN_IF_ERROR(RINGFOLD_CUDA(gpu, cuMemAddressReserve, &space->start_, 2 * space->to_writable(),
                                kChunkBytes, 0, 0));
  return space;
}

PageSpace::~PageSpace() {
  gpu_.MakeCurrent().IgnoreError();
  for (const auto& [index, chunk] : chunks_) Unmap(index);
  if (start_ != 0) gpu_.api().cuMemAddressFree(start_, 2 * to_writable());
}

absl::Status PageSpace::Import(int64_t chunk, int file) {
  const absl::MutexLock lock(mutex_);
  RETURN_IF_ERROR(gpu_.MakeCurrent());
  CUmemGenericAllocationHandle memory = 0;
  RETURN_IF_ERROR(RINGFOLD_CUDA(gpu_, cuMemImportFromShareableHandle, &memory,
                                reinterpret_cast<void*>(intptr_t{file}), kFile));
  const absl::Cleanup release = [&] { gpu_.api().cuMemRelease(memory); };
  RETURN_IF_ERROR(Map(chunk, memory));
  chunks_[chunk].is_kept = true;
  return absl::OkStatus();
}

absl::Status PageSpace::Make(int64_t chunk) {
  RETURN_IF_ERROR(gpu_.MakeCurrent());
  const CUmemAllocationProp properties{
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .requestedHandleTypes = holder_ ? kFile : CU_MEM_HANDLE_TYPE_NONE,
      .location = LocationOf(gpu_)};
  CUmemGenericAllocationHandle memory = 0;
  RETURN_IF_ERROR(RINGFOLD_CUDA(gpu_, cuMemCreate, &memory, kChunkBytes, &properties, 0));
  const absl::Cleanup release = [&] { gpu_.api().cuMemRelease(memory); };  // Mappings hold it.
  RETURN_IF_ERROR(Map(chunk, memory));
  if (!holder_) return absl::OkStatus();
  int file = -1;
  RETURN_IF_ERROR(RINGFOLD_CUDA(gpu_, cuMemExportToShareableHandle, &file, memory, kFile, 0));
  const absl::Cleanup close_file = [file] { close(file); };
  return holder_(chunk, file);
}

absl::Status PageSpace::Map(int64_t chunk, CUmemGenericAllocationHandle memory) {
  absl::Cleanup undo = [&] { Unmap(chunk); };
  for (const auto& [offset, flags] : {std::pair{int64_t{0}, CU_MEM_ACCESS_FLAGS_PROT_READ},
                                      {to_writable(), CU_MEM_ACCESS_FLAGS_PROT_READWRITE}}) {
    const CUdeviceptr address = start_ + offset + chunk * kChunkBytes;
    const CUmemAccessDesc access{LocationOf(gpu_), flags};
    RETURN_IF_ERROR(RINGFOLD_CUDA(gpu_, cuMemMap, address, kChunkBytes, 0, memory, 0));
    RETURN_IF_ERROR(RINGFOLD_CUDA(gpu_, cuMemSetAccess, address, kChunkBytes, &access, 1));
  }
  std::move(undo).Cancel();
  chunks_[chunk] = {};
  return absl::OkStatus();
}

void PageSpace::Unmap(int64_t chunk) const {
  for (const int64_t offset : {int64_t{0}, to_writable()})
    gpu_.api().cuMemUnmap(start_ + offset + chunk * kChunkBytes, kChunkBytes);
}

int64_t PageSpace::backed_bytes() const {
  const absl::MutexLock lock(mutex_);
  return std::ssize(chunks_) * kChunkBytes;
}

absl::StatusOr<Slab::Memory> PageSpace::New(Range page,
                                            absl::FunctionRef<void(int64_t)> make_room) {
  if (!Range{0, bytes_}.Contains(page))
    return absl::InternalError(absl::StrCat("the page ", page, " is outside the slab"));
  const absl::MutexLock lock(mutex_);
  const Range chunks = ChunksOf(page);
  for (int64_t chunk = chunks.begin; chunk < chunks.end; ++chunk) {
    if (chunks_.contains(chunk)) continue;
    make_room((std::ssize(chunks_) + 1) * kChunkBytes);
    const absl::Status status = Make(chunk);
    if (status.ok()) continue;
    Update(chunks, [](Chunk&) {});
    return absl::Status(status.code(), absl::StrCat("cannot allocate pages on GPU ", gpu_.index(),
                                                    ": ", status.message()));
  }
  return Use(page);
}

void PageSpace::Keep(Range page) {
  const absl::MutexLock lock(mutex_);
  Update(ChunksOf(page), [](Chunk& chunk) { chunk.is_kept = true; });
}

absl::StatusOr<Slab::Memory> PageSpace::Find(Range page) {
  const absl::MutexLock lock(mutex_);
  return Use(page);
}

void PageSpace::Free(Range unused) {
  const absl::MutexLock lock(mutex_);
  const int64_t end = unused.end < bytes_ ? unused.end : to_writable();
  Update({CeilDiv(unused.begin, kChunkBytes), end / kChunkBytes},
         [](Chunk& chunk) { chunk.is_kept = false; });
}

absl::StatusOr<Slab::Memory> PageSpace::Use(Range page) {
  const Range chunks = ChunksOf(page);
  if (std::distance(chunks_.lower_bound(chunks.begin), chunks_.lower_bound(chunks.end)) !=
      chunks.size())
    return absl::InternalError(absl::StrCat("the page ", page, " is not here"));
  Update(chunks, [](Chunk& chunk) { ++chunk.users; });
  return Slab::Memory(reinterpret_cast<std::byte*>(start_ + page.begin), [this, chunks](void*) {
    const absl::MutexLock lock(mutex_);
    Update(chunks, [](Chunk& chunk) { --chunk.users; });
  });
}

void PageSpace::Update(Range chunks, absl::FunctionRef<void(Chunk&)> visit) {
  for (auto next = chunks_.lower_bound(chunks.begin);
       next != chunks_.end() && next->first < chunks.end;) {
    auto& [index, chunk] = *next++;
    visit(chunk);
    if (chunk.is_kept || chunk.users > 0) continue;
    gpu_.MakeCurrent().IgnoreError();
    Unmap(index);
    if (holder_) holder_(index, -1).IgnoreError();
    chunks_.erase(std::prev(next));
  }
}

}  // namespace ringfold::cuda

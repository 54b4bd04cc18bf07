#include "kernels/cuda/launcher.h"

#include <bit>
#include <utility>

#include "engine/base/status.h"
#include "kernels/cuda/program.h"

namespace ringfold::cuda {
namespace {

// Room on the device for a table as the kernels read it, for the original, and for its marks.
struct TableMemory {
  static absl::StatusOr<TableMemory> For(Memory& memory, int64_t bytes) {
    TableMemory table{.capacity = bytes};
    if (bytes == 0) return table;
    ASSIGN_OR_RETURN(table.allocation, memory.Allocate(table.bytes()));
    return table;
  }

  int64_t bytes() const { return 2 * capacity + capacity / 8; }
  Address resolved() const { return Memory::AddressOf(allocation); }
  Address original() const { return resolved() + capacity; }
  Address marks() const { return resolved() + 2 * capacity; }

  int64_t capacity = 0;
  Memory::Allocation allocation;
};

class CudaLauncher final : public Launcher {
 public:
  CudaLauncher(const Runtime& runtime, const Problem& problem, const Schedule& schedule,
               PageMemory pages)
      : runtime_(runtime),
        program_(problem, schedule, std::move(pages), runtime.kernels, runtime.resources) {}

  absl::Status Open() {
    Memory& memory = *runtime_.memory;
    const Table& table = program_.main().table;
    ASSIGN_OR_RETURN(main_, TableMemory::For(memory, std::ssize(table.bytes())));
    ASSIGN_OR_RETURN(stretch_, TableMemory::For(memory, program_.stretch_table_bytes()));
    for (const auto& [bytes, to] :
         {std::pair{table.bytes(), main_.original()}, {table.marks(), main_.marks()}}) {
      const Piece whole{.rows = std::ssize(bytes), .row_bytes = 1, .stride = 1};
      RETURN_IF_ERROR(memory.Upload({&whole, 1}, bytes.data(), to));
    }
    return memory.stream().Finish();
  }

  int64_t bytes() const override { return main_.bytes() + stretch_.bytes(); }

  absl::Status Begin(const Bases& bases, Stream& stream) override {
    if (stretch_.capacity > 0 && stream.is_callers())
      RETURN_IF_ERROR(RefuseCapture(HandleOf(stream)));
    Regions regions;
    regions.starts[kWorkspaceRegion] = reinterpret_cast<Address>(bases.workspace);
    regions.starts[kTableRegion] = main_.resolved();
    regions.starts[kStretchRegion] = stretch_.resolved();
    for (int i = 0; i < kArguments; ++i)
      regions.starts[kFirstArgumentRegion + i] = reinterpret_cast<Address>(bases.arguments[i]);
    loaded_.reset();
    stream.Launch([this, regions, handle = HandleOf(stream)]() -> absl::Status {
      regions_ = regions;
      return Resolve(program_.main().table, main_, handle);
    });
    return absl::OkStatus();
  }

  void Launch(const Operation& operation, Portion portion, Stream& stream) override {
    CUstream handle = HandleOf(stream);
    bool is_first = true;
    program_.ForEachBatch(operation, portion, [&](const auto& listing, const Batch& batch) {
      // However slow a slice is, it then cannot look like one that hangs.
      if (!std::exchange(is_first, false) && !stream.is_callers())
        stream.Notify([&done = runtime_.batches_done](const absl::Status&) { ++done; });
      const bool loads =
          listing.get() != &program_.main() && std::exchange(loaded_, listing) != listing;
      stream.Launch([this, listing, &batch, loads, handle]() -> absl::Status {
        if (loads) RETURN_IF_ERROR(LoadStretch(listing->table, handle));
        for (const cuda::Launch& launch : batch.launches)
          RETURN_IF_ERROR(std::visit([&](const auto& x) { return Start(x, handle); }, launch));
        return absl::OkStatus();
      });
    });
  }

 private:
  static CUstream HandleOf(Stream& stream) { return static_cast<GpuStream&>(stream).handle(); }

  absl::Status RefuseCapture(CUstream stream) const {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    RETURN_IF_ERROR(runtime_.gpu.MakeCurrent());
    RETURN_IF_ERROR(RINGFOLD_CUDA(runtime_.gpu, cuStreamIsCapturing, stream, &capture));
    if (capture == CU_STREAM_CAPTURE_STATUS_NONE) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "the plan has too many launches for a CUDA graph: it takes seconds, or has very many "
        "sequences");
  }

  // The driver stages pageable memory before it returns, and may wait for the stream to do so.
  absl::Status LoadStretch(const Table& table, CUstream stream) const {
    if (std::ssize(table.bytes()) > stretch_.capacity)
      return absl::InternalError("a stretch has grown since it was first compiled");
    for (const auto& [bytes, to] :
         {std::pair{table.bytes(), stretch_.original()}, {table.marks(), stretch_.marks()}}) {
      RETURN_IF_ERROR(
          RINGFOLD_CUDA(runtime_.gpu, cuMemcpyHtoDAsync, to, bytes.data(), bytes.size(), stream));
    }
    return Resolve(table, stretch_, stream);
  }

  absl::Status Resolve(const Table& table, const TableMemory& memory, CUstream stream) const {
    TableParams params{memory.original(), memory.marks(), memory.resolved(),
                       std::ssize(table.marks()), regions_};
    if (params.words == 0) return absl::OkStatus();
    return runtime_.Start(kLoadTableKernel, CeilDiv(params.words, kThreads), &params, stream);
  }

  absl::Status Start(const LibraryLaunch& launch, CUstream stream) const {
    return launch(regions_, stream);
  }

  absl::Status Start(const ClearLaunch& launch, CUstream stream) const {
    return RINGFOLD_CUDA(runtime_.gpu, cuMemsetD32Async, regions_.Resolve(launch.lse),
                         std::bit_cast<uint32_t>(kMinusInfinity), launch.count, stream);
  }

  absl::Status Start(const KernelLaunch& launch, CUstream stream) const {
    return std::visit(
        [&](auto params) {
          VisitAddresses(params, [this](auto&... all) { ((all = regions_.Resolve(all)), ...); });
          return runtime_.Start(launch.kernel, launch.blocks, &params, stream);
        },
        launch.params);
  }

  const Runtime& runtime_;
  Program program_;
  TableMemory main_, stretch_;
  std::shared_ptr<const Listing> loaded_;  // The last that was queued for stretch_.
  Regions regions_;                        // Only the stream's work touches it.
};

}  // namespace

absl::Status Runtime::Start(int kernel, int64_t blocks, void* params, CUstream stream,
                            Timing timing) const {
  CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{
      .gridDimX = static_cast<unsigned>(blocks),
      .gridDimY = 1,
      .gridDimZ = 1,
      .blockDimX = kThreads,
      .blockDimY = 1,
      .blockDimZ = 1,
      .sharedMemBytes = static_cast<unsigned>(kKernels[kernel].shared_bytes),
      .hStream = stream,
      .attrs = &early,
      .numAttrs = timing == kEarly && gpu.facts().major >= 9 ? 1U : 0U};
  return RINGFOLD_CUDA(gpu, cuLaunchKernelEx, &config, functions[kernel], &params, nullptr);
}

absl::StatusOr<std::unique_ptr<Launcher>> MakeLauncher(const Runtime& runtime,
                                                       const Problem& problem,
                                                       const Schedule& schedule, PageMemory pages) {
  RETURN_IF_ERROR(runtime.gpu.MakeCurrent());
  auto launcher = std::make_unique<CudaLauncher>(runtime, problem, schedule, std::move(pages));
  RETURN_IF_ERROR(launcher->Open());
  return launcher;
}

}  // namespace ringfold::cuda

#include "kernels/cuda/cuda_backend.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "kernels/cuda/kernel_table.h"
#include "kernels/cuda/memory.h"
#include "kernels/cuda/program.h"

namespace ringfold::cuda {
namespace {

// What a backend's workspaces share.
struct Runtime {
  Gpu gpu;
  std::shared_ptr<CUmod_st> module;
  std::array<CUfunction, kKernelCount> functions = {};
  std::unique_ptr<Memory> memory;
  Memory::Allocation scratch;
  mutable std::atomic<int64_t> batches_done = 0;
  // Last, so that they finish first.
  std::array<std::unique_ptr<CudaStream>, kLanes> streams;
};

class CudaWorkspace final : public Workspace {
 public:
  CudaWorkspace(const Runtime& runtime, Memory::Allocation data, Addresses addresses,
                Program program, Memory::Allocation table)
      : runtime_(runtime),
        stream_(*runtime.streams[kComputeLane]),
        data_(std::move(data)),
        addresses_(std::move(addresses)),
        program_(std::move(program)),
        table_(std::move(table)) {}

  std::byte* data() override { return data_.get(); }

  absl::Status Upload(std::span<const Piece> pieces, const std::byte* host) override {
    return runtime_.memory->Upload(pieces, host, Memory::AddressOf(data_));
  }
  absl::Status Download(std::span<const Piece> pieces, std::byte* host) override {
    return runtime_.memory->Download(pieces, Memory::AddressOf(data_), host);
  }
  bool is_remote() const override { return true; }

  void Launch(const Reset& reset) override { Queue(&reset); }
  void Launch(const Copy& copy) override { Queue(&copy); }
  void Launch(const Merge& merge) override { Queue(&merge); }
  void Launch(const Finish& finish) override { Queue(&finish); }
  void Launch(const Sum& sum) override { Queue(&sum); }
  void Launch(const Attend& attend, Portion portion) override { Queue(&attend, portion); }

 private:
  void Queue(const void* operation, Portion portion = {}) {
    const std::span<const Batch> batches = program_.BatchesOf(operation, portion);
    for (const Batch& batch : batches) {
      // However slow a slice is, it then cannot look like one that hangs.
      if (&batch != batches.data())
        stream_.Notify([&done = runtime_.batches_done](const absl::Status&) { ++done; });
      stream_.Launch([this, &batch]() -> absl::Status {
        for (const cuda::Launch& launch : batch.launches) {
          RETURN_IF_ERROR(std::visit([this](const auto& which) { return Start(which); }, launch));
        }
        return absl::OkStatus();
      });
    }
  }

  absl::Status Start(const LibraryLaunch& launch) const {
    return launch(Memory::AddressOf(table_), stream_.handle());
  }

  absl::Status Start(const ClearLaunch& launch) const {
    return RINGFOLD_CUDA(runtime_.gpu, cuMemsetD32Async, launch.lse,
                         std::bit_cast<uint32_t>(kMinusInfinity), launch.count, stream_.handle());
  }

  absl::Status Start(KernelLaunch launch) const {
    void* argument = std::visit([](auto& params) -> void* { return &params; }, launch.params);
    return RINGFOLD_CUDA(runtime_.gpu, cuLaunchKernel, runtime_.functions[launch.kernel],
                         static_cast<unsigned>(launch.blocks), 1, 1, kThreads, 1, 1,
                         kKernels[launch.kernel].shared_bytes, stream_.handle(), &argument,
                         nullptr);
  }

  const Runtime& runtime_;
  CudaStream& stream_;
  const Memory::Allocation data_;
  const Addresses addresses_;  // It keeps the pages alive.
  const Program program_;
  const Memory::Allocation table_;
};

class CudaBackend final : public Backend {
 public:
  CudaBackend(Gpu gpu, KernelSet kernels)
      : kernels_(std::move(kernels)), runtime_{std::move(gpu)} {}
  ~CudaBackend() override { runtime_.gpu.MakeCurrent().IgnoreError(); }

  absl::Status Open(const BackendOptions& options) {
    const Gpu& gpu = runtime_.gpu;
    RETURN_IF_ERROR(gpu.MakeCurrent());
    CUmodule module = nullptr;
    RETURN_IF_ERROR(RINGFOLD_CUDA(gpu, cuModuleLoadData, &module, options.image));
    runtime_.module.reset(module, gpu.api().cuModuleUnload);
    for (int i = 0; i < kKernelCount; ++i) {
      RETURN_IF_ERROR(RINGFOLD_CUDA(gpu, cuModuleGetFunction, &runtime_.functions[i], module,
                                    kKernels[i].name));
      RETURN_IF_ERROR(RINGFOLD_CUDA(gpu, cuFuncSetAttribute, runtime_.functions[i],
                                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    kKernels[i].shared_bytes));
    }

    // Transfers are kernels too, and must get the first multiprocessors that come free.
    ASSIGN_OR_RETURN(const std::shared_ptr<Family> family, CudaStream::MakeFamily(gpu));
    ASSIGN_OR_RETURN(runtime_.streams[kComputeLane],
                     CudaStream::Create(gpu, family, /*high_priority=*/false));
    ASSIGN_OR_RETURN(runtime_.streams[kCommunicationLane],
                     CudaStream::Create(gpu, family, /*high_priority=*/true));
    ASSIGN_OR_RETURN(auto copy_stream, CudaStream::Create(gpu, family, /*high_priority=*/false));
    ASSIGN_OR_RETURN(runtime_.memory,
                     Memory::Create(gpu, std::move(copy_stream),
                                    options.reserved_bytes + options.scratch_bytes));
    ASSIGN_OR_RETURN(runtime_.scratch, runtime_.memory->Allocate(options.scratch_bytes));
    resources_ = {gpu.facts().multiprocessors, Memory::AddressOf(runtime_.scratch),
                  options.scratch_bytes};

    size_t free = 0, total = 0;
    RETURN_IF_ERROR(RINGFOLD_CUDA(gpu, cuMemGetInfo, &free, &total));
    if (std::cmp_greater_equal(free, options.spare_bytes)) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        absl::StrCat("only ", FormatBytes(static_cast<int64_t>(free)), " would be left on GPU ",
                     gpu.index(), ", and NCCL needs ", FormatBytes(options.spare_bytes)));
  }

  std::string Describe() const override { return cuda::Describe(runtime_.gpu, kernels_); }

  Stream& stream(Lane lane) override { return *runtime_.streams[lane]; }
  int64_t activity() const override { return runtime_.batches_done; }

  absl::StatusOr<std::shared_ptr<std::byte>> NewPage(int64_t bytes,
                                                     std::span<const std::byte> from) override {
    ASSIGN_OR_RETURN(Memory::Allocation page, runtime_.memory->Allocate(bytes));
    if (!from.empty()) RETURN_IF_ERROR(runtime_.memory->Copy(from, Memory::AddressOf(page)));
    return std::shared_ptr<std::byte>(std::move(page));
  }

  absl::StatusOr<std::unique_ptr<Workspace>> Reserve(const Problem& problem,
                                                     const Schedule& schedule,
                                                     PageMemory pages) override {
    RETURN_IF_ERROR(runtime_.gpu.MakeCurrent());
    Memory& memory = *runtime_.memory;
    ASSIGN_OR_RETURN(Memory::Allocation data, memory.Allocate(schedule.workspace_bytes));
    Addresses addresses(problem, schedule, data.get(), std::move(pages));
    Program program = Program::Compile(addresses, kernels_, resources_);
    ASSIGN_OR_RETURN(Memory::Allocation table, memory.Allocate(std::ssize(program.table.bytes())));
    program.Relocate(Memory::AddressOf(table));
    const Piece whole{.rows = std::ssize(program.table.bytes()), .row_bytes = 1, .stride = 1};
    if (whole.rows > 0)
      RETURN_IF_ERROR(
          memory.Upload({&whole, 1}, program.table.bytes().data(), Memory::AddressOf(table)));
    return std::make_unique<CudaWorkspace>(runtime_, std::move(data), std::move(addresses),
                                           std::move(program), std::move(table));
  }

 private:
  const KernelSet kernels_;
  Resources resources_;
  Runtime runtime_;
};

}  // namespace

std::string Describe(const Gpu& gpu, const KernelSet& kernels) {
  const GpuFacts& facts = gpu.facts();
  const bool has_cudnn = std::ranges::count(kernels.families, "cudnn", &KernelTraits::kernel) > 0;
  return absl::StrCat(facts.name, ", sm_", facts.major, facts.minor, has_cudnn ? ", cuDNN" : "");
}

absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const Gpu& gpu,
                                                       const BackendOptions& options) {
  auto backend = std::make_unique<CudaBackend>(gpu, options.kernels);
  RETURN_IF_ERROR(backend->Open(options));
  return backend;
}

}  // namespace ringfold::cuda

#include "kernels/cuda/cuda_backend.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "engine/base/status.h"
#include "engine/base/util.h"
#include "kernels/cuda/cache.h"
#include "kernels/cuda/driver/callers_stream.h"
#include "kernels/cuda/driver/imports.h"
#include "kernels/cuda/gpu_slab.h"
#include "kernels/cuda/launcher.h"

namespace ringfold::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(Gpu gpu, KernelSet kernels) : runtime_{std::move(gpu), std::move(kernels)} {}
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
    ASSIGN_OR_RETURN(streams_[kComputeLane],
                     CudaStream::Create(gpu, family, /*high_priority=*/false));
    ASSIGN_OR_RETURN(streams_[kCommunicationLane],
                     CudaStream::Create(gpu, family, /*high_priority=*/true));
    ASSIGN_OR_RETURN(auto copy_stream, CudaStream::Create(gpu, family, /*high_priority=*/false));
    pages_ = options.pages;
    if (!pages_) {
      ASSIGN_OR_RETURN(pages_, PageSpace::Create(gpu, int64_t{1} << 32));
    }
    const int64_t unbacked = std::max<int64_t>(0, options.reserved_bytes - pages_->backed_bytes());
    ASSIGN_OR_RETURN(runtime_.memory,
                     Memory::Create(gpu, std::move(copy_stream), unbacked + options.scratch_bytes));
    slab_ = std::make_unique<GpuSlab>(*pages_, *runtime_.memory,
                                      options.reserved_bytes + options.scratch_bytes);
    ASSIGN_OR_RETURN(scratch_, runtime_.memory->Allocate(options.scratch_bytes));
    runtime_.resources = {gpu.facts().multiprocessors, Memory::AddressOf(scratch_),
                          options.scratch_bytes, options.stretch_seconds, pages_->to_writable()};

    size_t free = 0, total = 0;
    RETURN_IF_ERROR(RINGFOLD_CUDA(gpu, cuMemGetInfo, &free, &total));
    if (std::cmp_greater_equal(free, options.spare_bytes)) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        absl::StrCat("only ", FormatBytes(static_cast<int64_t>(free)), " would be left on GPU ",
                     gpu.index(), ", and NCCL needs ", FormatBytes(options.spare_bytes)));
  }

  std::string Describe() const override { return cuda::Describe(runtime_.gpu, runtime_.kernels); }

  Stream& stream(Lane lane) override { return *streams_[lane]; }
  int64_t activity() const override { return runtime_.batches_done; }

  Slab& slab() override { return *slab_; }

  absl::StatusOr<std::shared_ptr<std::byte>> NewWorkspace(int64_t bytes) override {
    ASSIGN_OR_RETURN(Memory::Allocation workspace, runtime_.memory->Allocate(bytes));
    return std::shared_ptr<std::byte>(std::move(workspace));
  }

  bool ReadsInPlace(const Problem& problem, const RowView& view) const override {
    if (view.alignment % std::gcd(view.row_bytes, 16) != 0) return false;
    const std::vector<KernelTraits>& families = runtime_.kernels.families;
    if (!families[KernelChoice(problem, families).first()].plans_slowly || view.row_bytes <= 4)
      return true;
    // cuDNN's ragged tensors have their tokens outermost.
    const int64_t heads = view.argument == kKeyInput || view.argument == kValueInput
                              ? problem.kv_heads
                              : problem.heads;
    return view.head_stride >= view.row_bytes && view.token_stride >= heads * view.head_stride &&
           view.batch_stride % view.token_stride == 0;
  }

  absl::StatusOr<std::unique_ptr<Launcher>> Compile(const Problem& problem,
                                                    const Schedule& schedule,
                                                    PageMemory pages) override {
    return MakeLauncher(runtime_, problem, schedule, std::move(pages));
  }

  CacheKernels& cache_kernels() override { return *cache_kernels_; }

  absl::Status Upload(std::span<const Piece> pieces, const std::byte* host,
                      std::span<std::byte> device) override {
    return runtime_.memory->Upload(pieces, host, reinterpret_cast<Address>(device.data()));
  }
  absl::Status Download(std::span<const Piece> pieces, const std::byte* device,
                        std::byte* host) override {
    return runtime_.memory->Download(pieces, reinterpret_cast<Address>(device), host);
  }
  void FenceUploads() override { streams_[kComputeLane]->Wait(runtime_.memory->stream().Record()); }
  bool is_remote() const override { return true; }

  std::string uuid() const override { return runtime_.gpu.facts().uuid; }
  absl::StatusOr<std::unique_ptr<Stream>> Adopt(void* stream) override {
    return WrapCallersStream(runtime_.gpu, static_cast<CUstream>(stream));
  }
  absl::StatusOr<ImportedMemory> ImportMemory(std::string_view handle) override {
    return cuda::ImportMemory(runtime_.gpu, handle);
  }
  absl::StatusOr<std::unique_ptr<Event>> ImportEvent(std::string_view handle) override {
    return cuda::ImportEvent(runtime_.gpu, handle);
  }

 private:
  std::shared_ptr<PageSpace> pages_;
  Runtime runtime_;
  const std::unique_ptr<CacheKernels> cache_kernels_ = MakeCacheKernels(runtime_);
  Memory::Allocation scratch_;
  std::unique_ptr<Slab> slab_;
  // Last, so that they finish first.
  std::array<std::unique_ptr<CudaStream>, kLanes> streams_;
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

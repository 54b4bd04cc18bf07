#include "kernels/cuda/own_kernels.h"

#include <utility>

#include "engine/problem/patches.h"
#include "kernels/cuda/attend_builder.h"
#include "kernels/cuda/chains.h"

namespace ringfold::cuda {
namespace {

// Many queries against keys in the workspace, forward or backward, a wave at a time.
void AddWaves(AttendBuilder& builder, std::span<const Block> blocks) {
  const Problem& problem = builder.task().problem;
  const int64_t side = builder.side();
  std::vector<WaveBlock> patches = problem.is_backward()
                                       ? CutIntoCells(blocks, side, side)
                                       : CutIntoPatches(problem, blocks, side, side);
  std::erase_if(patches, [&](const Block& patch) { return builder.CostOf(patch) == 0; });
  for (auto patch = patches.begin(); patch != patches.end(); ++patch) {
    builder.Add(patch->Part(patch->queries, patch->keys));
    if (builder.is_full() || patch + 1 == patches.end() || (patch + 1)->wave != patch->wave)
      builder.EndBatch(builder.Launches());
  }
}

class OwnKernel final : public AttentionKernel {
 public:
  OwnKernel(std::string_view name, std::vector<KernelTraits> families)
      : families_(std::move(families)) {
    for (KernelTraits& family : families_) family.kernel = name;
  }

  std::string_view name() const override { return families_[0].kernel; }
  std::vector<KernelTraits> Families() const override { return families_; }

  absl::StatusOr<AttendPlan> Plan(const AttendTask& task, const KernelTraits& family,
                                  std::span<const Block> blocks) const override {
    AttendBuilder builder(task, family);
    if (task.problem.is_backward()) {
      AddWaves(builder, blocks);
    } else {
      (task.keys_are_paged || task.problem.sparsity ? AddChains : AddWaves)(
          builder, AddDecodeSteps(builder, blocks));
    }
    return std::move(builder).Build();
  }

 private:
  std::vector<KernelTraits> families_;
};

}  // namespace

// docs/planning.md says where the speeds come from. Forward, few queries have their keys split to
// fill the GPU.
std::shared_ptr<const AttentionKernel> TensorCoreKernel() {
  using enum Feature;
  constexpr Features kUnfit{kFloat32, kUnalignedRows};  // cp.async moves 16 aligned bytes.
  constexpr Features kNarrow = kUnfit | Features{kHeadsTo512, kHeadsTo576};
  constexpr Features kPlain = kNarrow | Features{kSoftcap, kAlibi, kMaskTensor, kDropout};
  return std::make_shared<OwnKernel>(
      "tensor_cores",
      std::vector<KernelTraits>{
          {.family = "forward",
           .needs = {kForward},
           .refuses = kPlain | Features{kPages, kSparse},
           .speed = 0.5,
           .tile = 64},
          {.family = "pages", .needs = {kForward}, .refuses = kPlain, .speed = 0.35, .tile = 32},
          {.family = "masks", .needs = {kForward}, .refuses = kNarrow, .speed = 0.08, .tile = 32},
          {.family = "wide", .needs = {kForward}, .refuses = kUnfit, .speed = 0.08, .tile = 16},
          {.family = "backward", .refuses = kPlain, .speed = 0.25, .tile = 64, .busy_rows = 8192},
          {.family = "backward_masks",
           .refuses = kNarrow,
           .speed = 0.06,
           .tile = 64,
           .busy_rows = 8192}});
}

std::shared_ptr<const AttentionKernel> GeneralKernel() {
  return std::make_shared<OwnKernel>(
      "general", std::vector<KernelTraits>{{.family = "backward",
                                            .needs = {Feature::kBackward},
                                            .speed = 0.5,
                                            .in_float32 = true,
                                            .tile = 32,
                                            .busy_rows = 4096},
                                           {.family = "forward", .in_float32 = true, .tile = 32}});
}

}  // namespace ringfold::cuda

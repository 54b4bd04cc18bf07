#include "kernels/cuda/kernel_set.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kernels/cuda/own_kernels.h"

namespace ringfold::cuda {

KernelSet::KernelSet(std::shared_ptr<const AttentionKernel> library)
    : kernels{TensorCoreKernel(), GeneralKernel()} {
  if (library) kernels.insert(kernels.begin(), std::move(library));
  for (const auto& kernel : kernels)
    std::ranges::move(kernel->Families(), std::back_inserter(families));
}

AttendPlan KernelSet::Plan(const AttendTask& task, std::vector<Block> blocks) const {
  AttendPlan all;
  for (std::span<const KernelTraits> left = families; !blocks.empty();) {
    const KernelChoice choice(task.problem, left);
    const KernelTraits& family = left[choice.first()];
    std::vector<Block> taken, others;
    for (const Block& block : blocks)
      (choice.For(block, task.keys_are_paged) == choice.first() ? taken : others).push_back(block);
    left = left.subspan(choice.first() + 1);
    if (taken.empty()) continue;

    const auto kernel =
        std::ranges::find(kernels, family.kernel, [](const auto& k) { return k->name(); });
    absl::StatusOr<AttendPlan> plan = (*kernel)->Plan(task, family, taken);
    if (!plan.ok()) {
      on_refusal(plan.status());
      continue;
    }
    std::ranges::move(plan->batches, std::back_inserter(all.batches));
    std::ranges::move(plan->finished, std::back_inserter(all.finished));
    blocks = std::move(others);
  }
  return all;
}

}  // namespace ringfold::cuda

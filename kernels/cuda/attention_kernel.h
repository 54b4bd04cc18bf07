// What every attention kernel on a GPU implements: ours, and those of libraries.

#ifndef RINGFOLD_KERNELS_CUDA_ATTENTION_KERNEL_H_
#define RINGFOLD_KERNELS_CUDA_ATTENTION_KERNEL_H_

#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/problem/kernel_traits.h"
#include "engine/strategy/hardware.h"
#include "kernels/cuda/launch.h"

namespace ringfold::cuda {

// What a plan may count on.
struct Resources {
  int multiprocessors = 132;
  // The backend's scratch memory. What a batch leaves there does not last until the next.
  Address scratch = 0;
  int64_t scratch_bytes = int64_t{32} << 20;
  // An Attend that is predicted to take longer than this is compiled a stretch at a time.
  double stretch_seconds = 4;
  int64_t to_writable_page = 0;  // As in PageSpace.
};

// How long a family of kernels takes over a pair of some heads, as Batch::seconds counts.
inline double PairSeconds(const Problem& problem, Range heads, const KernelTraits& family) {
  const double rate = family.speed * (family.in_float32 ? kH100Float32Flops : kH100Flops);
  return static_cast<double>(heads.size() * problem.flops_per_pair()) / rate;
}

// One Attend, as strided views.
struct AttendTask {
  const Problem& problem;
  Range heads;
  // The rows of a query, a key and a head, by their global positions. Within a block, or within a
  // page if the keys are paged, the other rows follow at these strides.
  std::function<Operands<Address>(int64_t query, int64_t key, int64_t head)> at;
  Operands<Strides> strides;
  bool keys_are_paged = false;
  Address key_mask = 0;  // In the table, or 0.
  Address slopes = 0, tree_mask = 0;
  SparseParams sparse;
  // The queries whose `result` a kernel may write, because they have only one block.
  IndexSet finishable;

  Resources resources;
  Table& table;

  Range kv_heads() const { return problem.KvHeadsOf(heads); }
  double PairSeconds(const KernelTraits& family) const {
    return cuda::PairSeconds(problem, heads, family);
  }
};

// Long enough to fill the GPU, and a small part of a slice.
inline constexpr double kBatchSeconds = 0.04;

// For the splits of few queries' keys. More would only be more to merge.
inline constexpr int64_t kMostSplitBytes = int64_t{128} << 20;

struct AttendPlan {
  std::vector<Batch> batches;
  std::vector<Range> finished;  // The queries whose `result` and lse they leave complete.
};

// Thread-safe.
class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  virtual std::string_view name() const = 0;
  // What it supports and at what rate, the most specific first.
  virtual std::vector<KernelTraits> Families() const = 0;

  // The launches that fold the blocks into the task's state, with the same bits on every run.
  // `family` is one of its own, and takes them all. They are in the order of ForEachBlock.
  virtual absl::StatusOr<AttendPlan> Plan(const AttendTask& task, const KernelTraits& family,
                                          std::span<const Block> blocks) const = 0;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_ATTENTION_KERNEL_H_

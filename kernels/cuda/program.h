// A schedule's compute steps, turned into kernel launches on symbols.

#ifndef RINGFOLD_KERNELS_CUDA_PROGRAM_H_
#define RINGFOLD_KERNELS_CUDA_PROGRAM_H_

#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "kernels/cuda/attend_compiler.h"

namespace ringfold::cuda {

// Launches, and the records that they point to.
struct Listing {
  Table table;
  std::vector<Batch> batches;
};

// Nearly always, all the launches are in the *main* listing. But an Attend of several stretches, or
// one that would make that listing too long, is compiled again as each stretch is reached. So a
// program's memory stays small, however long it runs.
class Program {
 public:
  // It compiles every stretch once, which leaves the kernels with their plans. The references must
  // outlive it.
  Program(const Problem& problem, const Schedule& schedule, PageMemory pages,
          const KernelSet& kernels, const Resources& resources);
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  const Listing& main() const { return *main_; }
  // The most bytes in the table of any other listing. It is 0 if there is none.
  int64_t stretch_table_bytes() const { return stretch_table_bytes_; }

  // Visits a portion's batches in order, each with its listing. `operation` is the schedule's.
  using Visit = absl::FunctionRef<void(const std::shared_ptr<const Listing>&, const Batch&)>;
  void ForEachBatch(const Operation& operation, Portion portion, Visit visit);

 private:
  struct Deferred {
    Stretches stretches;
    std::vector<double> seconds_before = {0};  // Each stretch, and the end.
  };

  void AddAttend(const Operation& operation, Listing& main);
  const std::shared_ptr<const Listing>& Reach(const Operation& operation, size_t stretch);

  Addresses addresses_;
  CompileContext context_;
  int64_t problem_bytes_ = 0;  // With which the main table begins.
  std::shared_ptr<const Listing> main_;
  absl::flat_hash_map<const Operation*, Range> listed_;  // Which of the main batches.
  absl::flat_hash_map<const Operation*, Deferred> deferred_;
  int64_t stretch_table_bytes_ = 0;

  // The stretch that was reached last.
  std::pair<const Operation*, size_t> reached_;
  std::shared_ptr<const Listing> stretch_;
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_PROGRAM_H_

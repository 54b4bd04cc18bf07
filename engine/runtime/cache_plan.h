#ifndef RINGFOLD_ENGINE_RUNTIME_CACHE_PLAN_H_
#define RINGFOLD_ENGINE_RUNTIME_CACHE_PLAN_H_

#include <span>

#include "engine/runtime/backend.h"
#include "engine/runtime/cache_request.h"
#include "engine/runtime/transport.h"

namespace ringfold {

// A step on a paged cache: it appends, and then attends. It is bound to its tensors' addresses but
// not to what they hold, and has nothing on the device. So it is cheap to make, and neither its
// queued work nor a CUDA graph of that needs it to live on.
//
// In a group, every rank gives the same queries and new tokens, and has its own pages, as Paging
// says. Each attends to those, and all get the same result.
//
// A length or a page that is out of range fails the run on a CPU, before anything is written. A GPU
// cannot report it: that sequence's results are NaN, and nothing outside the tensors is touched.
class CachePlan {
 public:
  // `backend` and `transport` must outlive it. A rank that is alone needs no transport.
  CachePlan(const CheckedStep& checked, Backend& backend, Transport* transport);

  const CacheStep& step() const { return step_; }
  int64_t workspace_bytes() const;

  // As Plan::Run. A run's portions must come in order, with the same arguments.
  absl::Status Run(std::span<std::byte> workspace, Stream& stream, Portion portion = {}) const;

 private:
  Partials PartialsAt(uint64_t address, int64_t count) const;
  void MergeRanks(const Partials& own, const Partials& all, Stream& stream) const;

  CacheStep step_;
  StepResult result_;
  Backend* backend_;
  Transport* transport_;
  CacheKernels::Needs needs_;
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_RUNTIME_CACHE_PLAN_H_

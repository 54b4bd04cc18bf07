// Times the attention kernel on one thread, in turns with a loop of nothing but multiply-adds.
// Prints one JSON object for each shape.

#include <sched.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "absl/log/check.h"
#include "bench/fma_peak.h"
#include "engine/base/util.h"
#include "engine/problem/visibility.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/local_group.h"
#include "tests/support/local_transport.h"

namespace ringfold {
namespace {

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void Measure(DType dtype, int64_t dim) {
  constexpr int kRepeats = 31;
  test::LocalGroup group(test::MakeLocalTransports(1), [](int) { return cpu::CreateBackend(1); });
  const reference::Case c =
      reference::MakeCase({.queries = 6144, .head_dim = dim, .dtype = dtype}, {.causal = true});
  std::vector<double> rates, shares;
  for (int i = 0; i < kRepeats; ++i) {
    const test::LocalGroup::Job job = group.Load(c, {Strategy::kRing});
    const double peak = MeasureFmaPeak(), start = Now();
    CHECK_OK(test::LocalGroup::Run(job, test::LocalGroup::SlicesOf(job, 1)));
    rates.push_back(CountFlops(*job.problem) / (Now() - start));
    shares.push_back(rates.back() / peak);
  }
  absl::PrintF(
      "{\"target\": \"%s\", \"dtype\": \"%s\", \"head_dim\": %d, \"gflops\": %.1f, "
      "\"share_of_peak\": %.3f}\n",
      cpu::InstructionSet(), NameOf(dtype), dim, Median(rates) / 1e9, Median(shares));
}

}  // namespace
}  // namespace ringfold

int main() {
  using ringfold::DType;
  // The kernel has a thread of its own, and must run on the core whose peak is measured.
  cpu_set_t core = {};
  CPU_SET(sched_getcpu(), &core);
  CHECK_EQ(sched_setaffinity(0, sizeof(core), &core), 0);
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    for (const int64_t dim : {64, 128}) ringfold::Measure(dtype, dim);
  }
}

// What a caller gives for a step on its paged cache, and the check of that.

#ifndef RINGFOLD_ENGINE_RUNTIME_CACHE_REQUEST_H_
#define RINGFOLD_ENGINE_RUNTIME_CACHE_REQUEST_H_

#include <array>
#include <optional>
#include <string_view>

#include "engine/problem/cache_step.h"
#include "engine/problem/request.h"
#include "engine/runtime/bindings.h"

namespace ringfold {

// All are in the device's memory. Integers are int32 or int64.
struct CacheBindings {
  // [sequences, tokens, heads, dim], or packed [tokens, heads, dim]. k and v are appended first. v
  // is left out if v_cache is the beginning of k_cache, and both if nothing is appended.
  TensorView q, k, v;
  // [sequences + 1], for packed tokens that do not divide evenly. Those after the last are padding.
  TensorView cu_seqlens_q, cu_seqlens_new;
  TensorView k_cache, v_cache;  // [pages, page_tokens, kv_heads, dim]
  TensorView block_table;       // [sequences, columns]. Without it, sequence i has the page i.
  TensorView lengths;           // [sequences], before the step. The caller advances them.
  TensorView first_keys;        // [sequences], optional. Earlier keys are padding.
  TensorView alibi_slopes, sinks, tree_mask;  // Optional, and dense. The first two are float32.
  // Optional and dense, int32 [all the queries, K]: each one's keys in rising order, after its -1s.
  TensorView key_indices;
  TensorView out;  // As q with v's dim, and dense.
  TensorView lse;  // As q without its dim, with any strides.
};

struct CacheArgument {
  std::string_view name;
  TensorView CacheBindings::* member;
};
inline constexpr auto kCacheArguments =
    std::to_array<CacheArgument>({{"q", &CacheBindings::q},
                                  {"k", &CacheBindings::k},
                                  {"v", &CacheBindings::v},
                                  {"cu_seqlens_q", &CacheBindings::cu_seqlens_q},
                                  {"cu_seqlens_new", &CacheBindings::cu_seqlens_new},
                                  {"k_cache", &CacheBindings::k_cache},
                                  {"v_cache", &CacheBindings::v_cache},
                                  {"block_table", &CacheBindings::block_table},
                                  {"lengths", &CacheBindings::lengths},
                                  {"first_keys", &CacheBindings::first_keys},
                                  {"alibi_slopes", &CacheBindings::alibi_slopes},
                                  {"sinks", &CacheBindings::sinks},
                                  {"tree_mask", &CacheBindings::tree_mask},
                                  {"key_indices", &CacheBindings::key_indices},
                                  {"out", &CacheBindings::out},
                                  {"lse", &CacheBindings::lse}});

struct CacheOptions {
  AttendOptions attend;  // Of its format, only the lse's base counts.
  // For one sequence, where there are boundaries.
  int64_t most_queries = 0, most_appended = 0;
  // In the place of k_cache and v_cache: pages that lie anywhere, in this shape's KvFormat. The
  // block table then holds their addresses, which are multiples of 16.
  std::optional<ContextShape> shape;
  int64_t page_tokens = 0;
};

struct CheckedStep {
  CacheStep step;
  StepResult result;
};

// Checks all but what the tensors hold. Fails with INVALID_ARGUMENT.
absl::StatusOr<CheckedStep> CheckCacheStep(const CacheOptions& options,
                                           const CacheBindings& tensors, int rank, int world);

// For a step in the host's memory.
struct HostReader {
  template <typename T>
  static T Read(uint64_t address) {
    return *reinterpret_cast<const T*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
};
// Checks such a step's lengths, boundaries, slopes, indices and pages.
absl::Status CheckContents(const CacheStep& step);

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_RUNTIME_CACHE_REQUEST_H_

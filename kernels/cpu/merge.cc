#include "kernels/cpu/merge.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "engine/base/util.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/merge.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/vector_ops-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace ringfold::cpu::HWY_NAMESPACE {
namespace {

// Calls visit(state's row, partial's row, natural-log lse) for each row that is not empty.
template <typename Visitor>
HWY_INLINE void ForEachFullRow(const PartialRows& partial, Visitor visit) {
  const double unit = partial.lse_base2 ? std::numbers::ln2 : 1;
  for (int64_t i = 0; i < partial.rows.size(); ++i) {
    if (!std::isinf(partial.lse[i])) visit(partial.rows.begin + i, i, partial.lse[i] * unit);
  }
}

}  // namespace

void MergeRows(const StateRows& state, std::span<const PartialRows> partials) {
  std::vector<double> top(state.lse, state.lse + state.count), total(state.count);
  for (const PartialRows& partial : partials) {
    ForEachFullRow(partial,
                   [&](int64_t row, int64_t, double lse) { top[row] = std::max(top[row], lse); });
  }
  for (int64_t row = 0; row < state.count; ++row) {
    float* out = state.out + row * state.dim;
    if (state.lse[row] == kMinusInfinity) {
      std::fill_n(out, state.dim, 0.0f);
      continue;
    }
    total[row] = std::exp(state.lse[row] - top[row]);
    const Vector weight = hn::Set(kFloats, static_cast<float>(total[row]));
    ForEachVector(state.dim, [&](int64_t d, int64_t n) HWY_ATTR {
      StoreFloats(hn::Mul(LoadFloats(out + d, n), weight), out + d, n);
    });
  }
  for (const PartialRows& partial : partials) {
    WithElement(partial.dtype, [&]<typename T>(T*) HWY_ATTR {
      ForEachFullRow(partial, [&](int64_t row, int64_t i, double lse) HWY_ATTR {
        const auto weight = static_cast<float>(std::exp(lse - top[row]));
        total[row] += weight;
        const T* in = reinterpret_cast<const T*>(partial.out) + i * state.dim;
        float* out = state.out + row * state.dim;
        ForEachVector(state.dim, [&](int64_t d, int64_t n) HWY_ATTR {
          StoreFloats(
              hn::MulAdd(LoadFloats(in + d, n), hn::Set(kFloats, weight), LoadFloats(out + d, n)),
              out + d, n);
        });
      });
    });
  }
  for (int64_t row = 0; row < state.count; ++row) {
    if (total[row] == 0) continue;
    state.lse[row] = static_cast<float>(top[row] + std::log(total[row]));
    const Vector inverse = hn::Set(kFloats, static_cast<float>(1 / total[row]));
    float* out = state.out + row * state.dim;
    ForEachVector(state.dim, [&](int64_t d, int64_t n) HWY_ATTR {
      StoreFloats(hn::Mul(LoadFloats(out + d, n), inverse), out + d, n);
    });
  }
}

void FinishRows(const StateRows& state, const FinishOptions& options, std::byte* out) {
  WithElement(options.out_dtype, [&]<typename T>(T*) HWY_ATTR {
    for (int64_t row = 0; row < state.count; ++row) {
      T* to = reinterpret_cast<T*>(out) + row * state.dim;
      const double sink =
          options.sinks.empty() ? kMinusInfinity : options.sinks[row % options.sinks.size()];
      double lse = state.lse[row];
      if (lse == kMinusInfinity) {
        lse = sink;
        hwy::ZeroBytes(to, state.dim * sizeof(T));
      } else {
        const double offset =
            options.biases == nullptr ? 0 : options.biases[row / options.rows_per_bias].offset();
        const double lead = lse - (sink - offset);  // Of the keys over the sink.
        double share = 1;                           // Of the row's weight, for its keys.
        lse += offset;
        if (sink != kMinusInfinity) {
          share = 1 / (1 + std::exp(-lead));
          lse = std::max(lse, sink) + std::log1p(std::exp(-std::abs(lead)));
        }
        const Vector factor = hn::Set(kFloats, static_cast<float>(share));
        const float* from = state.out + row * state.dim;
        ForEachVector(state.dim, [&](int64_t d, int64_t n) HWY_ATTR {
          StoreFloats(hn::Mul(LoadFloats(from + d, n), factor), to + d, n);
        });
      }
      state.lse[row] = Saturated(options.lse_base2 ? lse * std::numbers::log2e : lse);
    }
  });
}

}  // namespace ringfold::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringfold::cpu {

HWY_EXPORT(MergeRows);
HWY_EXPORT(FinishRows);

void MergeRows(const StateRows& state, std::span<const PartialRows> partials) {
  HWY_DYNAMIC_DISPATCH(MergeRows)(state, partials);
}

void FinishRows(const StateRows& state, const FinishOptions& options, std::byte* out) {
  HWY_DYNAMIC_DISPATCH(FinishRows)(state, options, out);
}

}  // namespace ringfold::cpu
#endif

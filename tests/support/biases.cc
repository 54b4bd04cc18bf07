#include "tests/support/biases.h"

#include <cfloat>
#include <cmath>
#include <numbers>
#include <utility>

#include "absl/strings/str_cat.h"

namespace ringfold::test {
namespace {

using reference::MakeCase;
using reference::Oracle;

constexpr int64_t kDim = 8;

std::string Judge(LocalGroup& group, Strategy strategy, const Case& c) {
  const std::string fault =
      Oracle(c).Judge(group.Attend(c, strategy), /*weights_are_rounded=*/true);
  return fault.empty() ? "" : absl::StrCat(fault, " in ", c.ToString(), "\n");
}

// Times log2(e), the lowest float32 overflows, and would look like the lse of an empty row.
std::string CheckBase2(LocalGroup& group, Strategy strategy, DType dtype) {
  std::string faults;
  for (const double bias : {-1e9, double{-FLT_MAX}}) {
    Case c = MakeCase({.queries = 9, .keys = 30, .head_dim = kDim, .dtype = dtype});
    c.Add({"attn_mask", DType::kFloat32, {1, 1, 1, 1}}, [&](int64_t) { return bias; });
    Case backward = Oracle::MakeBackward(c);
    c.options.format.lse_base2 = backward.options.format.lse_base2 = true;
    const Outputs got = group.Attend(c, strategy);
    if (std::abs(got.lse[0] / std::max(bias * std::numbers::log2e, double{-FLT_MAX}) - 1) > 1e-6)
      faults += absl::StrCat("the lse to base 2 is ", got.lse[0], "\n");
    backward.tensors["lse"].data = got.lse.data;
    faults += Judge(group, strategy, backward);
  }
  return faults;
}

}  // namespace

std::string CheckHugeBiases(LocalGroup& group, Strategy strategy, DType dtype) {
  constexpr int64_t kTokens = 70;
  std::string faults = CheckBase2(group, strategy, dtype);
  for (const auto& [type, bias] : {std::pair{DType::kFloat32, -1e9},
                                   {DType::kBFloat16, -1e9},
                                   {DType::kFloat32, 3e38},
                                   {DType::kFloat32, -1e5},
                                   {DType::kFloat16, -65504},
                                   {DType::kFloat64, -DBL_MAX}}) {
    for (const auto& [queries, keys] : {std::pair{kTokens, kTokens}, {1, kTokens}, {kTokens, 1}}) {
      Case c = MakeCase(
          {.queries = kTokens, .heads = 2, .kv_heads = 1, .head_dim = kDim, .dtype = dtype},
          {.causal = true, .window_left = 12});
      c.Add({"key_mask", DType::kBool, {1, kTokens}}, [](int64_t key) { return key % 5 != 3; });
      // Whether a row has any other bias depends on its window, and on the key mask.
      c.Add({"attn_mask", type, {1, 1, queries, keys}},
            [&](int64_t i) { return i % 19 == 3 ? 0.5 : bias; });
      faults += Judge(group, strategy, c) + Judge(group, strategy, Oracle::MakeBackward(c));
    }
  }
  return faults;
}

std::string CheckWhatABiasHides(LocalGroup& group, Strategy strategy, DType dtype) {
  constexpr int64_t kKeys = 600;
  for (const int64_t spoilt : {int64_t{0}, kKeys - 1}) {
    for (const double bias : {-1e9, double{-FLT_MAX}}) {
      Case c = MakeCase({.queries = 20, .keys = kKeys, .head_dim = kDim, .dtype = dtype});
      c.Add({"attn_mask", DType::kFloat32, {1, 1, 1, kKeys}},
            [&](int64_t key) { return key == kKeys / 2 ? 0 : bias; });
      c.tensors["v"].Set(spoilt * kDim, NAN);
      const Outputs got = group.Attend(c, strategy);
      for (int64_t row = 0; row < 20; ++row) {
        if (std::isnan(got.out[row * kDim]) != (bias == -1e9) ||
            std::isnan(got.out[row * kDim + 1]))
          return absl::StrCat("row ", row, " with key ", spoilt, " spoilt under ", bias);
      }
    }
  }
  return "";
}

}  // namespace ringfold::test

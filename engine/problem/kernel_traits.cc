#include "engine/problem/kernel_traits.h"

#include <algorithm>
#include <utility>

namespace ringfold {
namespace {

Feature ClassOfHeads(int64_t head_dim, int64_t value_dim) {
  const int64_t larger = std::max(head_dim, value_dim);
  if (larger < 64) return Feature::kHeadsBelow64;
  if (larger <= 128) return Feature::kHeadsTo128;
  if (head_dim == 192 && value_dim == 128) return Feature::kHeads192And128;
  if (larger <= 256) return Feature::kHeadsTo256;
  return larger <= 512 ? Feature::kHeadsTo512 : Feature::kHeadsTo576;
}

}  // namespace

Features Features::Of(const Problem& p) {
  using enum Feature;
  Features features{p.is_backward() ? kBackward : kForward, ClassOfHeads(p.head_dim, p.value_dim)};
  for (const auto& [feature, applies] :
       {std::pair{kFloat32, p.dtype == DType::kFloat32},
        {kFloat16, p.dtype == DType::kFloat16},
        {kUnalignedRows, (p.head_dim | p.value_dim) % 8 != 0},
        {kWindow, p.window.left < Window::kUnbounded},
        {kSoftcap, p.softcap > 0},
        {kLargeSoftcap, p.softcap > 64},
        {kAlibi, !p.alibi_slopes.empty()},
        {kMaskTensor, !p.key_mask.empty() || p.dense_mask.has_value() || !p.tree_mask.empty()},
        {kDropout, p.dropout.is_on()},
        {kPages, !p.pages.empty()},
        {kFloat8Pages, p.is_float8},
        {kSparse, p.sparsity.has_value()},
        {kNonPositiveScale, p.scale <= 0},
        {kGivenFloat32Out, p.is_backward() && p.out_dtype != p.dtype}}) {
    if (applies) features = features | Features{feature};
  }
  return features;
}

KernelChoice::KernelChoice(const Problem& problem, std::span<const KernelTraits> families)
    : families_(families) {
  const Features features = Features::Of(problem);
  for (int i = 0; i < std::ssize(families); ++i) {
    const KernelTraits& family = families[i];
    if (family.Takes(features) &&
        (family.least_flops == 0 || CountFlops(problem) >= family.least_flops))
      candidates_.push_back(i);
  }
}

int KernelChoice::For(const Block& block, bool keys_are_paged) const {
  const int64_t queries = block.band.QueriesSeeing(block.queries, block.keys).size();
  // Pages that all the queries see can be taken together, whatever lies between them.
  const bool joins = keys_are_paged && block.band.Covers(block.queries, block.keys);
  const int64_t keys = (joins ? block.sequence->keys : block.keys).size();
  return *std::ranges::find_if(candidates_, [&](int i) {
    return queries >= families_[i].least_queries &&
           keys >= std::min(queries, families_[i].least_keys);
  });
}

}  // namespace ringfold

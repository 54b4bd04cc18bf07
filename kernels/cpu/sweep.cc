#include "kernels/cpu/sweep.h"

#include <algorithm>

namespace ringfold::cpu {
namespace {

// A window's side, in tiles. That keeps many threads busy, and its lists take a few MiB.
constexpr int64_t kWindowTiles = 256;
constexpr int64_t kMostSlabSequences = 1 << 14;

}  // namespace

Sweep::Sweep(const Addresses& addresses, const Attend& attend)
    : at_(addresses),
      attend_(attend),
      queries_(addresses.buffer(attend.queries).tokens),
      keys_(addresses.buffer(attend.key_values).tokens) {
  const Range heads = HeadsOf(at_.problem(), at_.schedule(), attend);
  if (heads.empty()) {
    next_query_ = queries_.size();
    return;
  }
  size_ = TileSize::For(at_.problem(), heads);
  group_ = std::min(at_.problem().group(), heads.size());
  for (int64_t offset = 0; offset < queries_.size();) {
    const IndexSet slab = SlabAt(offset);
    ForEachBlock(at_.problem(), slab, keys_,
                 [&](const Block& block) { work_ += static_cast<double>(WorkOf(block, group_)); });
    offset += slab.size();
  }
}

void Sweep::Run(Portion portion, Team& team) {
  const double goal =
      work_ * static_cast<double>(portion.index + 1) / static_cast<double>(portion.count);
  while (window_ || OpenNextWindow()) {
    const double fraction =
        portion.last() ? 1 : std::clamp((goal - work_before_) / window_work_, 0.0, 1.0);
    if (window_) window_->RunUntil(fraction, team);
    if (fraction < 1) return;
    work_before_ += window_work_;
    window_.reset();
  }
}

IndexSet Sweep::SlabAt(int64_t offset) const {
  IndexSet slab =
      queries_.Slice({offset, std::min(queries_.size(), offset + kWindowTiles * size_.tokens)});
  const std::vector<Sequence>& sequences = at_.problem().sequences;
  const auto first = std::ranges::partition_point(
      sequences, [&](const Sequence& s) { return s.queries.end <= slab.runs().front().begin; });
  if (sequences.end() - first <= kMostSlabSequences) return slab;
  return Intersect(slab, IndexSet({0, first[kMostSlabSequences].queries.begin}));
}

bool Sweep::OpenNextWindow() {
  std::vector<Block> parts;
  window_work_ = 0;
  while (true) {
    const Range stretch =
        Range{0, kWindowTiles * size_.keys}.Shifted(next_stretch_++ * kWindowTiles * size_.keys);
    for (const Block& block : slab_) {
      Block part = block;
      part.keys = Intersect(block.keys, stretch.Shifted(block.keys.begin));
      if (part.keys.empty()) continue;
      window_work_ += static_cast<double>(WorkOf(block, group_)) *
                      static_cast<double>(part.pairs()) / static_cast<double>(block.pairs());
      parts.push_back(part);
    }
    if (!parts.empty()) break;
    if (next_query_ == queries_.size()) return false;
    const IndexSet queries = SlabAt(next_query_);
    next_query_ += queries.size();
    next_stretch_ = 0;
    slab_ = BlocksOf(at_.problem(), queries, keys_);
  }
  window_.emplace(at_, attend_, size_, parts);
  return true;
}

}  // namespace ringfold::cpu

#include "engine/runtime/cache_plan.h"

#include <utility>
#include <vector>

#include "engine/base/status.h"

namespace ringfold {

CachePlan::CachePlan(const CheckedStep& checked, Backend& backend, Transport* transport)
    : step_(checked.step),
      result_(checked.result),
      backend_(&backend),
      transport_(transport),
      needs_(backend.cache_kernels().NeedsOf(step_)) {}

Partials CachePlan::PartialsAt(uint64_t address, int64_t count) const {
  return {address, count, step_.rows(), step_.format.value_dim};
}

// It holds the kernels' scratch memory, this rank's partial results, and then one of each rank.
int64_t CachePlan::workspace_bytes() const {
  const int64_t count = needs_.partials + (step_.paging.world > 1 ? step_.paging.world : 0);
  return needs_.scratch_bytes + count * PartialsAt(0, count).bytes_each();
}

absl::Status CachePlan::Run(std::span<std::byte> workspace, Stream& stream, Portion portion) const {
  const auto start = reinterpret_cast<uint64_t>(workspace.data());
  if (std::ssize(workspace) < workspace_bytes() || start % 16 != 0) {
    return Invalid("the workspace has ", workspace.size(), " bytes at address ", absl::Hex(start),
                   "; expected ", workspace_bytes(), " at a multiple of 16");
  }
  CacheKernels& kernels = backend_->cache_kernels();
  const Partials own = PartialsAt(start + needs_.scratch_bytes, needs_.partials);
  kernels.Attend(step_, start, own, portion, stream);
  if (!portion.last() || step_.rows() == 0) return stream.Check();
  if (step_.paging.world == 1) {
    kernels.Merge(step_, own, result_, stream);
  } else {
    MergeRanks(own, PartialsAt(own.Lse(own.count), step_.paging.world), stream);
  }
  return stream.Check();
}

void CachePlan::MergeRanks(const Partials& own, const Partials& all, Stream& stream) const {
  CacheKernels& kernels = backend_->cache_kernels();
  const int rank = step_.paging.rank;
  const int64_t token_bytes = step_.heads * SizeOf(DType::kFloat32);
  kernels.Merge(step_, own,
                {all.Out(rank),
                 static_cast<uint8_t>(DType::kFloat32),
                 {all.Lse(rank), step_.queries.most * token_bytes, token_bytes, sizeof(float)}},
                stream);

  const auto bytes_of = [&](int index) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return std::span(reinterpret_cast<std::byte*>(all.Lse(index)), all.bytes_each());
  };
  std::vector<Transport::Message> sends, receives;
  for (int peer = 0; peer < all.count; ++peer) {
    if (peer == rank) continue;
    sends.push_back({peer, bytes_of(rank)});
    receives.push_back({peer, bytes_of(peer)});
  }
  Stream& side = stream.side() != nullptr ? *stream.side() : backend_->stream(kCommunicationLane);
  side.Wait(stream.Record());
  transport_->Exchange(side, std::move(sends), std::move(receives));
  stream.Wait(side.Record());
  kernels.Merge(step_, all, result_, stream);
}

}  // namespace ringfold

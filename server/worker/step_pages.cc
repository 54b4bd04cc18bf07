#include "server/worker/step_pages.h"

#include "engine/base/status.h"
#include "proto/cords.h"

namespace ringfold {

absl::StatusOr<PageMemory> StepPages::Locate(const rpc::StepSpec& step, int rank, Slab& slab) {
  if (step.contexts().empty()) return PageMemory();
  const int64_t token_bytes = ShapeOf(step.shape()).token_bytes();
  PageMemory memory;
  for (const rpc::ContextPages& context : step.contexts()) {
    const auto range_of = [&](int64_t id) {
      return Range{0, context.page_tokens() * token_bytes}.Shifted(id / step.world() *
                                                                   Slab::kAlignment);
    };
    for (int index = 0; index < context.pages_size(); ++index) {
      const int64_t id = context.pages(index);
      Slab::Memory& page = memory.emplace_back();
      if (id % step.world() != rank) continue;
      if (index < context.first_new()) {
        ASSIGN_OR_RETURN(page, slab.Find(range_of(id)));
        continue;
      }
      ASSIGN_OR_RETURN(page, slab.New(range_of(id)));
      made_.emplace_back(range_of(id), page);
      if (index == context.first_new() && context.has_copy_of()) {
        ASSIGN_OR_RETURN(Slab::Memory shared, slab.Find(range_of(context.copy_of())));
        copies_.push_back(
            {std::move(shared), page, context.length() % context.page_tokens() * token_bytes});
      }
    }
  }
  return memory;
}

absl::Status StepPages::Begin(Slab& slab) {
  for (const auto& [from, to, bytes] : std::exchange(copies_, {}))
    RETURN_IF_ERROR(slab.Copy(std::span(from.get(), bytes), to.get()));
  return absl::OkStatus();
}

void StepPages::Keep(Slab& slab) {
  for (const auto& [range, memory] : std::exchange(made_, {})) slab.Keep(range);
}

absl::StatusOr<absl::Cord> Obey(const rpc::PageAccess& order, Backend& backend) {
  Slab& slab = backend.slab();
  const Range range = Range{0, order.page_bytes()}.Shifted(order.offset());
  ASSIGN_OR_RETURN(const Slab::Memory page, order.is_new() ? slab.New(range) : slab.Find(range));
  if (order.is_new()) slab.Keep(range);
  std::byte* place = page.get() + order.begin();
  absl::Cord data = order.data();
  const std::string_view flat = data.Flatten();
  if (!flat.empty()) {
    RETURN_IF_ERROR(slab.Write(std::as_bytes(std::span(flat)), place));
    return absl::Cord();
  }
  absl::Status status;
  data = MakeCord(order.read_bytes(), [&](std::span<std::byte> to) {
    const Piece whole{.rows = 1, .row_bytes = order.read_bytes(), .stride = order.read_bytes()};
    status = backend.Download({&whole, 1}, place, to.data());
  });
  RETURN_IF_ERROR(status);
  return data;
}

}  // namespace ringfold

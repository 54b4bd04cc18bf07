#include "engine/reference/feed.h"

#include <array>
#include <utility>

#include "absl/functional/function_ref.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/problem/visibility.h"

namespace ringfold::reference {
namespace {

// Calls visit(pieces, where their wire offsets count from).
absl::Status ForEachChunk(const WireTensor& wire, const Schedule& schedule, const Port& port,
                          absl::FunctionRef<absl::Status(std::span<const Piece>, int64_t)> visit) {
  constexpr int64_t kOddChunk = 20'011;
  for (WireCursor cursor(wire, schedule, port); cursor.remaining() > 0;) {
    const int64_t begin = cursor.position();
    RETURN_IF_ERROR(visit(cursor.TakeWithin({begin, begin + kOddChunk}), begin));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<Execution>> Load(const Case& c,
                                                std::shared_ptr<const Problem> problem,
                                                Schedule schedule, Backend& backend,
                                                Transport* transport, PageMemory pages) {
  ASSIGN_OR_RETURN(std::unique_ptr<Plan> plan,
                   Plan::Create(std::move(problem), std::move(schedule), backend, transport, {},
                                std::move(pages)));
  ASSIGN_OR_RETURN(auto execution, Execution::Create(std::move(plan), backend));
  for (const Port& port : execution->schedule().inputs) {
    const WireTensor& wire = execution->problem().inputs[port.tensor];
    RETURN_IF_ERROR(
        ForEachChunk(wire, execution->schedule(), port, [&](auto pieces, int64_t begin) {
          return execution->Upload(pieces, &c.tensors.at(wire.info.name).data[begin]);
        }));
  }
  return execution;
}

absl::StatusOr<PageMemory> NewPages(const Problem& problem, int rank, Backend& backend) {
  PageMemory pages(problem.pages.size());
  const int64_t token_bytes = problem.kv_format().token_bytes();
  Range page;
  for (size_t i = 0; i < pages.size(); ++i) {
    if (problem.pages[i].rank != rank) continue;
    page.begin = RoundUp(page.end, Slab::kAlignment);
    page.end = page.begin + problem.pages[i].keys.size() * token_bytes;
    ASSIGN_OR_RETURN(pages[i], backend.slab().New(page));
  }
  return pages;
}

Outputs BlankOutputs(const Problem& problem) {
  const auto blank = [](const TensorInfo& info) {
    return Array{info, std::vector(info.bytes(), std::byte{0xff})};
  };
  Outputs outputs{blank(problem.outputs[kOutOutput].info), blank(problem.outputs[kLseOutput].info)};
  if (!problem.is_backward()) return outputs;
  outputs.dk = blank(problem.outputs[kKeyGradientOutput].info);
  outputs.dv = blank(problem.outputs[kValueGradientOutput].info);
  // No rank holds the keys that no query sees. The coordinator gives them zeros.
  const IndexSet unseen = Subtract(problem.inputs[kKeyInput].tokens(),
                                   KeysInBand(problem, IndexSet({0, problem.query_count()})));
  for (Array* array : {&outputs.dk, &outputs.dv}) {
    const int64_t bytes = problem.kv_heads * array->info.shape.back() * SizeOf(problem.dtype);
    for (const Range run : unseen.runs())
      std::fill_n(array->data.begin() + run.begin * bytes, run.size() * bytes, std::byte{0});
  }
  return outputs;
}

absl::Status Download(const Execution& execution, Outputs& outputs) {
  for (const Port& port : execution.schedule().outputs) {
    Array& array = *std::array{&outputs.out, &outputs.lse, &outputs.dk, &outputs.dv}[port.tensor];
    RETURN_IF_ERROR(ForEachChunk(execution.problem().outputs[port.tensor], execution.schedule(),
                                 port, [&](auto pieces, int64_t begin) {
                                   return execution.Download(pieces, &array.data[begin]);
                                 }));
  }
  return absl::OkStatus();
}

}  // namespace ringfold::reference

#include "kernels/cuda/program.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <span>

#include "kernels/cuda/sparse_table.h"
#include "kernels/cuda/step_compiler.h"

namespace ringfold::cuda {
namespace {

constexpr int64_t kMostMainBytes = 8 * kMiB;
static_assert(kFirstArgumentRegion + kArguments <= kRegions);

Bases Symbols() {
  const auto of = [](int region) { return reinterpret_cast<std::byte*>(SymbolOf(region)); };
  Bases bases{.workspace = of(kWorkspaceRegion)};
  for (int i = 0; i < kArguments; ++i) bases.arguments[i] = of(kFirstArgumentRegion + i);
  return bases;
}

// Gives each batch its place in a step of `total` seconds.
void Place(std::span<Batch> batches, double seconds_before, double total) {
  for (Batch& batch : batches)
    batch.work_before = std::exchange(seconds_before, seconds_before + batch.seconds) / total;
}

double EndOf(std::span<const Batch> batches, double seconds) {
  for (const Batch& batch : batches) seconds += batch.seconds;
  return seconds;
}

}  // namespace

Program::Program(const Problem& problem, const Schedule& schedule, PageMemory pages,
                 const KernelSet& kernels, const Resources& resources)
    : addresses_(problem, schedule, std::move(pages)),
      context_{addresses_, problem, kernels, resources} {
  addresses_.Rebase(Symbols());
  Listing main;
  context_.key_mask = main.table.Add(problem.key_mask);
  context_.slopes = main.table.Add(problem.alibi_slopes);
  context_.tree_mask = main.table.Add(problem.tree_mask);
  context_.sinks = main.table.Add(problem.sinks);
  context_.sparse = AddSparsity(problem, main.table);
  problem_bytes_ = std::ssize(main.table.bytes());
  for (const Step& step : schedule.steps) {
    const int64_t first = std::ssize(main.batches);
    if (std::holds_alternative<Attend>(step.operation)) AddAttend(step.operation, main);
    std::ranges::move(CompileRowStep(context_, step.operation, main.table),
                      std::back_inserter(main.batches));
    listed_[&step.operation] = {first, std::ssize(main.batches)};
  }
  main_ = std::make_shared<const Listing>(std::move(main));
}

void Program::AddAttend(const Operation& operation, Listing& main) {
  const auto& attend = std::get<Attend>(operation);
  Deferred all{CutIntoStretches(context_, attend)};
  const size_t count = all.stretches.blocks.size();
  const int64_t listed_bytes = std::ssize(main.table.bytes()) - problem_bytes_;
  const bool is_listed = count <= 1 && listed_bytes < kMostMainBytes;
  std::vector<Range> finished;
  for (size_t i = 0; i < count; ++i) {
    Table own(kStretchRegion);
    AttendPlan plan =
        CompileStretch(context_, attend, all.stretches, i, is_listed ? main.table : own);
    std::ranges::copy(plan.finished, std::back_inserter(finished));
    all.seconds_before.push_back(EndOf(plan.batches, all.seconds_before.back()));
    stretch_table_bytes_ = std::max(stretch_table_bytes_, std::ssize(own.bytes()));
    if (!is_listed) continue;
    Place(plan.batches, 0, all.seconds_before.back());
    std::ranges::move(plan.batches, std::back_inserter(main.batches));
  }
  context_.finished = IndexSet::Of(std::move(finished));
  if (!is_listed) deferred_[&operation] = std::move(all);
}

const std::shared_ptr<const Listing>& Program::Reach(const Operation& operation, size_t stretch) {
  if (std::exchange(reached_, {&operation, stretch}) == std::pair(&operation, stretch))
    return stretch_;
  const Deferred& all = deferred_.at(&operation);
  Listing listing{Table(kStretchRegion)};
  listing.batches =
      CompileStretch(context_, std::get<Attend>(operation), all.stretches, stretch, listing.table)
          .batches;
  Place(listing.batches, all.seconds_before[stretch], all.seconds_before.back());
  return stretch_ = std::make_shared<const Listing>(std::move(listing));
}

void Program::ForEachBatch(const Operation& operation, Portion portion, Visit visit) {
  const auto share = [&](int64_t index) {
    return index == portion.count ? std::numeric_limits<double>::infinity()
                                  : static_cast<double>(index) / static_cast<double>(portion.count);
  };
  const double begin = share(portion.index), end = share(portion.index + 1);
  const auto visit_due = [&](const auto& listing, std::span<const Batch> batches) {
    for (auto batch = std::ranges::lower_bound(batches, begin, {}, &Batch::work_before);
         batch != batches.end() && batch->work_before < end; ++batch)
      visit(listing, *batch);
  };
  const Range listed = listed_.at(&operation);
  visit_due(main_, std::span(main_->batches).subspan(listed.begin, listed.size()));

  const auto deferred = deferred_.find(&operation);
  if (deferred == deferred_.end()) return;
  const std::vector<double>& before = deferred->second.seconds_before;
  const auto share_of = [&](double seconds) { return seconds / before.back(); };
  // From the first stretch that does not end before the portion begins.
  for (auto next = std::ranges::lower_bound(before.begin() + 1, before.end(), begin, {}, share_of);
       next != before.end() && share_of(next[-1]) < end; ++next) {
    const auto& listing = Reach(operation, next - before.begin() - 1);
    visit_due(listing, listing->batches);
  }
}

}  // namespace ringfold::cuda

// Each group of pieces is one batch:
//
//     gather pages -> screen -> cuDNN -> fold or add its results -> our kernel, standing by
//
// device/row_runs.h says how screening hands a piece from cuDNN to our kernel.

#include "kernels/cuda/cudnn_kernel.h"

#include <algorithm>
#include <numbers>
#include <utility>

#include "engine/base/status.h"
#include "kernels/cuda/attend_builder.h"
#include "kernels/cuda/row_launch.h"

namespace ringfold::cuda {
namespace {

// One group's launches.
class GroupPlanner {
 public:
  GroupPlanner(const AttendTask& task, const CudnnGroup& group)
      : task_(task),
        problem_(task.problem),
        group_(group),
        free_(task.resources.scratch + group.workspace_bytes) {
    task_.heads = group.heads;
    shape_ = {.dtype = problem_.dtype,
              .backward = problem_.is_backward(),
              .softcap = problem_.softcap > 0,
              .alibi = !problem_.alibi_slopes.empty(),
              .mask = group.mask,
              .bucket = group.bucket,
              .heads = group.heads.size(),
              .kv_heads = task_.kv_heads().size(),
              .head_dim = problem_.head_dim,
              .value_dim = problem_.value_dim,
              .most_workspace_bytes = group.workspace_bytes};
    // A longer window would hide nothing in any piece.
    if (group.mask == CudnnMask::kWindow)
      shape_.window = std::min(problem_.window.left + problem_.window.right + 1, group.bucket.keys);
    rows_.resize(group.pieces.size());
    LocateInputs();
    LocateResults();
  }

  const CudnnShape& shape() const { return shape_; }

  std::vector<Launch> Launches(CudnnGraphs::Pending graph) && {
    const CudnnArguments arguments = Arguments();
    guards_ = task_.table.Add(std::vector<int32_t>(rows_.size(), 1));
    gathering_.AppendTo(launches_, task_.table);
    Screen();
    launches_.emplace_back(
        [graph = std::move(graph), arguments](const Regions& regions, CUstream_st* stream) {
          return (*graph.get())->Launch(arguments, regions, stream);
        });
    Collect();
    StandBy();
    return std::move(launches_);
  }

 private:
  struct Rows {
    Operands<Address> ours;
    std::array<Address, kCudnnTensors> cudnns = {};
  };

  const Block& block(size_t piece) const { return group_.pieces[piece].block; }
  int64_t TokensOf(size_t piece, CudnnTensor tensor) const {
    return (IsOfKeys(tensor) ? block(piece).keys : block(piece).queries).size();
  }
  int64_t HeadsOf(CudnnTensor tensor) const {
    return IsOfKeys(tensor) ? shape_.kv_heads : shape_.heads;
  }

  void Bind(CudnnTensor tensor, Address Operands<Address>::* operand, Strides strides) {
    shape_.strides[tensor] = strides;
    for (Rows& rows : rows_) rows.cudnns[tensor] = rows.ours.*operand;
  }

  void Allocate(CudnnTensor tensor) {
    const int64_t row = shape_.DimOf(tensor) * ElementBytes(tensor);
    shape_.strides[tensor] = {HeadsOf(tensor) * row, row};
    for (size_t i = 0; i < rows_.size(); ++i)
      rows_[i].cudnns[tensor] =
          std::exchange(free_, free_ + TokensOf(i, tensor) * HeadsOf(tensor) * row);
    free_ = RoundUp(static_cast<int64_t>(free_), 256);
  }

  // Copies whole tokens, whose keys and values lie side by side in a page.
  void Gather(const CudnnPiece& piece, Operands<Address>& at) {
    const int64_t stride = task_.strides.k.token, query = piece.block.queries.begin;
    const Address moved = free_ - task_.at(query, piece.gathered.runs()[0].begin, 0).k;
    at.k += moved;
    at.v += moved;
    for (Range run : piece.gathered.runs()) {
      while (!run.empty()) {
        const Range keys = Intersect(run, problem_.pages[problem_.PageOf(run.begin)].keys);
        gathering_.Add(task_.at(query, keys.begin, 0).k, {stride}, free_, {stride}, keys.size(), 1,
                       stride, stride);
        free_ += keys.size() * stride;
        run.begin = keys.end;
      }
    }
  }

  void LocateInputs() {
    for (size_t i = 0; i < rows_.size(); ++i) {
      const CudnnPiece& piece = group_.pieces[i];
      const Range keys = task_.keys_are_paged ? piece.gathered.runs()[0] : piece.block.keys;
      rows_[i].ours = task_.at(piece.block.queries.begin, keys.begin, group_.heads.begin);
      if (task_.keys_are_paged) Gather(piece, rows_[i].ours);
    }
    Bind(kQ, &Operands<Address>::q, task_.strides.q);
    Bind(kK, &Operands<Address>::k, task_.strides.k);
    Bind(kV, &Operands<Address>::v, task_.strides.v);
    if (!shape_.backward) return;
    Bind(kOut, &Operands<Address>::out, task_.strides.out);
    Bind(kDout, &Operands<Address>::dout, task_.strides.dout);
  }

  void LocateResults() {
    if (group_.finishes) {
      Bind(kOut, &Operands<Address>::result, task_.strides.result);
      Bind(kLse, &Operands<Address>::stats, task_.strides.stats);
      return;
    }
    Allocate(kLse);
    if (!shape_.backward) return Allocate(kOut);
    for (const CudnnTensor tensor : {kDq, kDk, kDv}) Allocate(tensor);
  }

  CudnnArguments Arguments() const {
    CudnnArguments arguments{
        .workspace = task_.resources.scratch, .scale = problem_.scale, .softcap = problem_.softcap};
    const int64_t batch = group_.bucket.batch;
    for (int index = 0; index < shape_.tensors(); ++index) {
      const auto tensor = static_cast<CudnnTensor>(index);
      const auto address_of = [&](const Rows& rows) { return rows.cudnns[tensor]; };
      const Address base = address_of(std::ranges::min(rows_, {}, address_of)) / 16 * 16;
      const auto offset = [&](Address address) {
        return static_cast<int64_t>(address - base) / ElementBytes(tensor);
      };
      std::vector<int64_t> offsets;
      offsets.reserve(batch + 1);
      int64_t end = 0;
      for (size_t i = 0; i < rows_.size(); ++i) {
        const Address first = address_of(rows_[i]);
        offsets.push_back(offset(first));
        end = std::max(end, offset(first + TokensOf(i, tensor) * shape_.strides[tensor].token));
      }
      offsets.resize(batch + 1, end);
      arguments.data[tensor] = base;
      arguments.offsets[tensor] = task_.table.Add(offsets);
    }
    std::vector<int32_t> queries(batch), keys(batch);
    std::vector<float> slopes(shape_.alibi ? batch * shape_.heads : 0),
        shifts(shape_.alibi ? batch : 0);
    for (size_t i = 0; i < rows_.size(); ++i) {
      const Block& b = block(i);
      queries[i] = Small(b.queries.size());
      keys[i] = Small(b.keys.size());
      if (!shape_.alibi) continue;
      std::copy_n(problem_.SlopesOf(*b.sequence) + group_.heads.begin, shape_.heads,
                  &slopes[i * shape_.heads]);
      shifts[i] = static_cast<float>(b.sequence->shift + b.queries.begin - b.keys.begin);
    }
    arguments.query_counts = task_.table.Add(queries);
    arguments.key_counts = task_.table.Add(keys);
    arguments.slopes = task_.table.Add(slopes);
    arguments.shifts = task_.table.Add(shifts);
    return arguments;
  }

  static int64_t GuardOf(size_t piece) { return static_cast<int64_t>(piece * sizeof(int32_t)); }

  // Adds a launch over the rows that `run_of` gives for each piece, which are shaped like
  // `tensor`'s.
  template <typename RunOf>
  void OverRows(int kernel, CudnnTensor tensor, RunParams params, RunOf run_of) {
    params.guards = guards_;
    params.heads = Small(HeadsOf(tensor));
    params.dim = Small(shape_.DimOf(tensor));
    params.dtype = static_cast<Element>(problem_.dtype);
    RunLaunch launch(kernel, params);
    for (size_t i = 0; i < rows_.size(); ++i) {
      RowRun run{.guard = GuardOf(i), .tokens = TokensOf(i, tensor)};
      run_of(rows_[i], block(i), run);
      launch.Add(run);
    }
    launch.AppendTo(launches_, task_.table);
  }

  void Screen() {
    const auto& strides = shape_.strides;
    if (shape_.backward) {
      OverRows(kStageLseKernel, kLse,
               {.from_lse = task_.strides.lse,
                .to_lse = strides[kLse],
                .lse_unit = problem_.lse_base2 ? std::numbers::ln2_v<float> : 1},
               [](const Rows& rows, const Block&, RowRun& run) {
                 run.from_lse = rows.ours.lse;
                 run.to_lse = rows.cudnns[kLse];
               });
    }
    if (group_.mask == CudnnMask::kNone) return;
    // Forward, a hidden score is replaced whatever it is, so only values can get through.
    for (const CudnnTensor tensor : {kV, kK, kQ, kOut, kDout}) {
      if (tensor != kV && !shape_.backward) continue;
      OverRows(kScreenKernel, tensor, {.from = strides[tensor]},
               [&](const Rows& rows, const Block& b, RowRun& run) {
                 // The first keys of a causal piece are hidden from no query.
                 const int64_t skipped = !shape_.backward && group_.mask == CudnnMask::kCausal
                                             ? b.keys.size() - b.queries.size()
                                             : 0;
                 run.from = rows.cudnns[tensor] + skipped * strides[tensor].token;
                 run.tokens -= skipped;
               });
    }
  }

  void Collect() {
    const auto add = [&](CudnnTensor tensor, Address Operands<Address>::* operand, Strides to) {
      OverRows(kAddKernel, tensor, {.from = shape_.strides[tensor], .to = to},
               [&](const Rows& rows, const Block&, RowRun& run) {
                 run.from = rows.cudnns[tensor];
                 run.to = rows.ours.*operand;
               });
    };
    if (shape_.backward) {
      add(kDq, &Operands<Address>::sums, task_.strides.sums);
      add(kDk, &Operands<Address>::dk, task_.strides.dk);
      add(kDv, &Operands<Address>::dv, task_.strides.dv);
    } else if (!group_.finishes) {
      OverRows(
          kFoldKernel, kOut,
          {.from = shape_.strides[kOut],
           .from_lse = shape_.strides[kLse],
           .to = task_.strides.sums,
           .to_lse = task_.strides.stats},
          [](const Rows& rows, const Block&, RowRun& run) {
            run = {0,         rows.cudnns[kOut], rows.cudnns[kLse], rows.ours.sums, rows.ours.stats,
                   run.guard, run.tokens};
          });
    }
  }

  void StandBy() {
    if (!shape_.backward && group_.mask == CudnnMask::kNone) return;
    if (group_.finishes) {
      OverRows(kClearLseKernel, kLse, {.to_lse = task_.strides.stats},
               [](const Rows& rows, const Block&, RowRun& run) { run.to_lse = rows.ours.stats; });
    }
    AttendBuilder builder(task_, KernelTraits());
    for (size_t i = 0; i < rows_.size(); ++i)
      builder.Add(block(i), rows_[i].ours).guard = GuardOf(i);
    for (Launch& launch : builder.Launches()) {
      std::get<AttendParams>(std::get<KernelLaunch>(launch).params).guards = guards_;
      launches_.push_back(std::move(launch));
    }
    if (!group_.finishes) return;
    OverRows(
        kRoundKernel, kOut,
        {.from = task_.strides.sums, .from_lse = task_.strides.stats, .to = task_.strides.result},
        [](const Rows& rows, const Block&, RowRun& run) {
          run = {0, rows.ours.sums, rows.ours.stats, rows.ours.result, 0, run.guard, run.tokens};
        });
  }

  AttendTask task_;  // For the group's heads.
  const Problem& problem_;
  const CudnnGroup& group_;
  CudnnShape shape_;
  std::vector<Rows> rows_;  // By piece.
  Address free_;            // In the scratch memory.
  Address guards_ = 0;
  CopyLaunch gathering_;
  std::vector<Launch> launches_;
};

class Cudnn final : public AttentionKernel {
 public:
  Cudnn(std::shared_ptr<CudnnGraphs> graphs, const CudnnOptions& options)
      : graphs_(std::move(graphs)), options_(options) {}

  std::string_view name() const override { return "cudnn"; }

  // docs/planning.md says where the speeds come from.
  std::vector<KernelTraits> Families() const override {
    using enum Feature;
    constexpr Features kUnfit{kFloat32,         kUnalignedRows, kHeadsBelow64, kHeadsTo576,
                              kLargeSoftcap,    kMaskTensor,    kDropout,      kNonPositiveScale,
                              kGivenFloat32Out, kFloat8Pages,   kSparse};
    constexpr Features kModified{kSoftcap, kAlibi};
    const std::vector<KernelTraits> variants = {
        {.family = "", .refuses = kModified | Features{kWindow}},
        {.family = "_window", .needs = {kWindow}, .refuses = kModified, .speed = 0.9},
        {.family = "_softcap", .needs = {kSoftcap}, .refuses = {kAlibi}, .speed = 0.5},
        {.family = "_alibi", .needs = {kAlibi}, .refuses = {kSoftcap}, .speed = 0.6}};
    std::vector<KernelTraits> families = {
        {.family = "wide", .needs = {kForward, kHeadsTo512}, .refuses = kModified, .speed = 0.3}};
    const auto add = [&](const std::string& name, Feature pass, Features unfit, double speed) {
      for (const KernelTraits& variant : variants) {
        if (variant.needs.HasAny(unfit)) continue;
        families.push_back({.family = name + variant.family,
                            .needs = variant.needs | Features{pass},
                            .refuses = variant.refuses | unfit,
                            .speed = variant.speed * speed});
      }
    };
    // On an H100, its forward graph with our ALiBi gives wrong results. The backward one is right.
    add("forward", kForward, {kHeadsTo512, kAlibi}, 1);
    // It is deterministic only on Hopper and, with plain scores, on the large Blackwell GPUs. In
    // float16 it loses the small weights of a long sequence, which our kernel scales.
    if (options_.major == 9) add("backward", kBackward, {kFloat16, kHeadsTo512}, 0.65);
    if (options_.major == 10)
      add("backward", kBackward, kModified | Features{kFloat16, kHeadsTo256, kHeadsTo512}, 0.65);
    for (KernelTraits& family : families) {
      family.kernel = name();
      family.refuses = family.refuses | kUnfit;
      // Less than this takes some tens of microseconds on our kernel, and is not worth a plan.
      family.least_flops = 1e10;
      family.least_queries = options_.tile;
      family.least_keys = 8 * options_.tile;
      family.busy_rows = 132 * options_.tile;
      family.plans_slowly = true;
    }
    return families;
  }

  absl::StatusOr<AttendPlan> Plan(const AttendTask& task, const KernelTraits& family,
                                  std::span<const Block> blocks) const override {
    ASSIGN_OR_RETURN(const std::vector<CudnnGroup> groups,
                     CutForCudnn(task, family, options_, blocks));
    AttendPlan plan;
    std::vector<CudnnGraphs::Pending> graphs;  // They are built side by side.
    for (const CudnnGroup& group : groups) {
      GroupPlanner planner(task, group);
      graphs.push_back(graphs_->Get(planner.shape()));
      Batch& batch = plan.batches.emplace_back(std::move(planner).Launches(graphs.back()));
      const double share =
          static_cast<double>(group.heads.size()) / static_cast<double>(task.heads.size());
      for (const CudnnPiece& piece : group.pieces) {
        batch.seconds +=
            share * task.PairSeconds(family) * static_cast<double>(piece.block.pairs());
        if (group.finishes) plan.finished.push_back(piece.block.queries);
      }
    }
    for (const CudnnGraphs::Pending& graph : graphs) RETURN_IF_ERROR(graph.get().status());
    return plan;
  }

 private:
  const std::shared_ptr<CudnnGraphs> graphs_;
  const CudnnOptions options_;
};

}  // namespace

std::shared_ptr<const AttentionKernel> CudnnKernel(std::shared_ptr<CudnnGraphs> graphs,
                                                   const CudnnOptions& options) {
  return std::make_shared<Cudnn>(std::move(graphs), options);
}

int64_t CudnnScratchBytes(int64_t memory_limit) {
  return std::clamp(memory_limit / 6, 256 * kMiB, 5120 * kMiB);
}

}  // namespace ringfold::cuda

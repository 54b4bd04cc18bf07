#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>
#include <optional>
#include <utility>

#include "absl/functional/overload.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/runtime/host_stream.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/cache.h"
#include "kernels/cpu/copy.h"
#include "kernels/cpu/float8.h"
#include "kernels/cpu/gradients.h"
#include "kernels/cpu/host_memory.h"
#include "kernels/cpu/merge.h"
#include "kernels/cpu/sparse_sweep.h"
#include "kernels/cpu/survey.h"
#include "kernels/cpu/sweep.h"

namespace ringfold::cpu {
namespace {

using Memory = HostMemory::Block;

// The inputs of a larger workspace do not stay in a core's caches until they are used.
constexpr int64_t kMostCachedBytes = 8 * kMiB;

class CpuLauncher final : public Launcher {
 public:
  CpuLauncher(const Problem& problem, const Schedule& schedule, PageMemory pages, Team& team,
              HostSlab& slab)
      : problem_(problem), at_(problem, schedule, std::move(pages)), team_(team), slab_(slab) {}

  absl::Status Begin(const Bases& bases, Stream& stream) override {
    stream.Launch([this, bases] {
      at_.Rebase(bases);
      return absl::OkStatus();
    });
    return absl::OkStatus();
  }

  void Launch(const Operation& operation, Portion portion, Stream& stream) override {
    stream.Launch([this, &operation, portion] {
      absl::Status status;
      std::visit(
          absl::Overload{[](const Exchange&) {}, [&](const Copy& copy) { status = Run(copy); },
                         [&](const Attend& attend) { Run(attend, portion); },
                         [&](const auto& other) { Run(other); }},
          operation);
      return status;
    });
  }

 private:
  const Buffer& buffer(BufferId id) const { return at_.buffer(id); }

  void Run(const Reset& reset) {
    if (reset.state.biases != kNoBuffer) Survey(reset);
    if (problem_.is_backward()) return BeginGradients(reset);
    const StateRows rows = RowsOf(reset.state, {0, buffer(reset.state.lse).tokens.size()});
    std::fill_n(rows.lse, rows.count, kMinusInfinity);
  }

  absl::Status Run(const Copy& copy) {
    absl::Mutex mutex;
    absl::Status status;
    for (const Copy::Move move : copy.moves) {
      const Buffer &from = buffer(move.from), &to = buffer(move.to);
      const IndexSet tokens = Intersect(from.tokens, to.tokens);
      const int64_t token_bytes = Intersect(from.heads, to.heads).size() * to.row_bytes;
      team_.ForEachChunk(tokens.size(), token_bytes, [&](Range offsets) {
        if (!to.resident)
          return at_.ForEachCopy(move, tokens.Slice(offsets),
                                 [&](const auto& rows) { Move(rows); });
        const absl::Status appended = Append(move, tokens.Slice(offsets));
        const absl::MutexLock lock(mutex);
        status.Update(appended);
      });
    }
    return status;
  }

  // Pages are read-only. So tokens are put together beside them, and the slab then takes them.
  absl::Status Append(Copy::Move move, const IndexSet& tokens) const {
    std::vector<std::byte> staged;
    for (Range run : tokens.runs()) {
      for (Range some; !run.empty(); run.begin = some.end) {
        some = Intersect(run, problem_.pages[problem_.PageOf(run.begin)].keys);
        const Strided page = at_.At(move.to, some.begin, 0);
        staged.resize(some.size() * page.token_stride);
        at_.ForEachCopy(move, IndexSet(some), [&](Addresses::Rows rows) {
          for (std::byte** place : {&rows.to.data, &rows.scales.data}) {
            if (*place != nullptr) *place = &staged[*place - page.data];
          }
          Move(rows);
        });
        RETURN_IF_ERROR(slab_.Write(staged, page.data));
      }
    }
    return absl::OkStatus();
  }

  void Move(const Addresses::Rows& rows) const {
    if (rows.scales.data != nullptr) {
      const auto [plain, codes] =
          rows.encodes ? std::pair(rows.from, rows.to) : std::pair(rows.to, rows.from);
      return (rows.encodes ? EncodeRows
                           : DecodeRows)({problem_.dtype, plain, codes, rows.scales, rows.tokens,
                                          rows.heads, rows.bytes / SizeOf(problem_.dtype)});
    }
    for (int64_t head = 0; head < rows.heads; ++head) {
      CopyRows(rows.to.At(0, head), rows.to.token_stride, rows.from.At(0, head),
               rows.from.token_stride, rows.tokens, rows.bytes);
    }
  }

  void Run(const Attend& attend, Portion portion) {
    if (problem_.sparsity) {
      if (portion.first()) sparse_sweep_.emplace(at_, attend, *problem_.sparsity, team_);
      if (sparse_sweep_) sparse_sweep_->Run(portion);
      if (portion.last()) sparse_sweep_.reset();
      return;
    }
    if (portion.first()) sweep_.emplace(at_, attend);
    if (!sweep_) return;
    sweep_->Run(portion, team_);
    if (portion.last()) sweep_.reset();
  }

  void Run(const Merge& merge) {
    const Buffer& state = buffer(merge.state.out);
    team_.ForEachChunk(state.tokens.size(), state.token_bytes(), [&](Range offsets) {
      MergeRows(RowsOf(merge.state, offsets), PartialsOf(merge, state.tokens.Slice(offsets)));
    });
  }

  void Run(const Finish& finish) {
    if (problem_.is_backward()) return FinishGradients(finish);
    const Buffer& out = buffer(finish.out);
    FinishOptions options{problem_.out_dtype, problem_.lse_base2};
    if (!problem_.sinks.empty())
      options.sinks = std::span(problem_.sinks).subspan(out.heads.begin, out.heads.size());
    team_.ForEachChunk(out.tokens.size(), out.token_bytes(), [&](Range offsets) {
      FinishOptions own = options;
      if (const BufferId id = finish.state.biases; id != kNoBuffer) {
        own.biases = reinterpret_cast<RowBias*>(at_.Start(id, offsets.begin));
        own.rows_per_bias = out.heads.size() / buffer(id).heads.size();
      }
      FinishRows(RowsOf(finish.state, offsets), own, at_.Start(finish.out, offsets.begin));
    });
  }

  void Run(const Sum& sum) {
    const Buffer& to = buffer(sum.to);
    team_.ForEachChunk(to.tokens.size(), to.token_bytes(),
                       [&](Range offsets) { AddUp(sum, offsets); });
  }

  StateRows RowsOf(State state, Range offsets) {
    return {reinterpret_cast<float*>(at_.Start(state.out, offsets.begin)),
            reinterpret_cast<float*>(at_.Start(state.lse, offsets.begin)),
            offsets.size() * buffer(state.out).heads.size(), problem_.result_dim()};
  }

  void Survey(const Reset& reset) {
    const Buffer& biases = buffer(reset.state.biases);
    const bool is_full = problem_.dense_mask && problem_.dense_mask->is_full();
    team_.ForEachChunk(
        biases.tokens.size(), (is_full ? buffer(reset.mask) : biases).token_bytes(),
        [&](Range offsets) { SurveyBiases(at_, reset, biases.tokens.Slice(offsets)); });
  }

  std::vector<PartialRows> PartialsOf(const Merge& merge, const IndexSet& tokens) {
    std::vector<PartialRows> partials;
    for (size_t i = 0; i < merge.partials.size(); ++i) {
      const State partial = merge.partials[i];
      const Buffer& out = buffer(partial.out);
      const IndexSet held = Intersect(tokens, out.tokens);
      for (const Range run : held.runs()) {
        const Range offsets = tokens.OffsetsOf(run);
        partials.push_back(
            {{offsets.begin * out.heads.size(), offsets.end * out.heads.size()},
             FormatOf(problem_, i).dtype,
             at_.Row(partial.out, run.begin, out.heads.begin),
             reinterpret_cast<const float*>(at_.Row(partial.lse, run.begin, out.heads.begin)),
             FormatOf(problem_, i).lse_base2});
      }
    }
    return partials;
  }

  // Calls visit(offset, global position, state's rows) for each token of a backward pass's state.
  template <typename Visitor>
  void ForEachGradientToken(State state, Visitor visit) {
    const Buffer& rows = buffer(state.out);
    team_.ForEachChunk(rows.tokens.size(), rows.token_bytes(), [&](Range offsets) {
      const IndexSet tokens = rows.tokens.Slice(offsets);
      int64_t offset = offsets.begin;
      for (const Range run : tokens.runs()) {
        for (int64_t token = run.begin; token < run.end; ++token, ++offset)
          visit(offset, token, RowsOf(state, {offset, offset + 1}));
      }
    });
  }

  void BeginGradients(const Reset& reset) {
    const QueryRow row = problem_.query_row();
    const int64_t first_head = buffer(reset.queries).heads.begin;
    ForEachGradientToken(reset.state, [&](int64_t, int64_t token, const StateRows& state) {
      const Strided douts = at_.At(reset.queries, token, first_head, row.dout),
                    outs = at_.At(reset.queries, token, first_head, row.out);
      std::fill_n(state.out, state.count * state.dim, 0.0f);
      for (int64_t head = 0; head < state.count; ++head)
        state.lse[head] = DotOfRow(problem_, douts.At(0, head), outs.At(0, head));
    });
  }

  void FinishGradients(const Finish& finish) {
    const int64_t first_head = buffer(finish.out).heads.begin, column = problem_.query_row().lse;
    const double unit = problem_.lse_base2 ? std::numbers::ln2 : 1;
    ForEachGradientToken(finish.state, [&](int64_t offset, int64_t token, const StateRows& state) {
      RoundFloats(state.out, state.count * state.dim, problem_.dtype,
                  at_.Start(finish.out, offset));
      if (problem_.sinks.empty()) return;
      const Strided lses = at_.At(finish.queries, token, first_head, column);
      for (int64_t i = 0; i < state.count; ++i) {
        const double sink = problem_.sinks[first_head + i];
        const double lse = LoadNumber(DType::kFloat32, lses.At(0, i), 0) * unit;
        // A row that saw only its sink has out = 0, whatever its dout holds.
        const bool is_empty = std::isinf(lse) || (lse <= sink && !std::isfinite(state.lse[i]));
        state.lse[i] = is_empty ? 0 : static_cast<float>(-std::exp(sink - lse) * state.lse[i]);
      }
    });
  }

  // A Sum for some of the tokens that it writes.
  void AddUp(const Sum& sum, Range offsets) {
    const Buffer& to = buffer(sum.to);
    const int64_t dim = problem_.head_dim + problem_.value_dim, stride = to.heads.size() * dim;
    std::byte* first = at_.Start(sum.to, offsets.begin);
    const bool rounds = to.content == Content::kKeyOutput;
    std::vector<float> unrounded(rounds ? offsets.size() * stride : 0);
    float* total = rounds ? unrounded.data() : reinterpret_cast<float*>(first);
    if (!sum.keeps && !rounds) std::fill_n(total, offsets.size() * stride, 0.0f);

    const IndexSet tokens = to.tokens.Slice(offsets);
    for (const BufferId id : sum.terms) {
      const Buffer& term = buffer(id);
      const IndexSet common = Intersect(tokens, term.tokens);
      const Range heads = Intersect(to.heads, term.heads);
      for (const Range run : heads.empty() ? std::span<const Range>() : common.runs()) {
        const auto* from = reinterpret_cast<const float*>(at_.Row(id, run.begin, heads.begin));
        float* row =
            total + tokens.OffsetOf(run.begin) * stride + (heads.begin - to.heads.begin) * dim;
        for (int64_t i = 0; i < run.size(); ++i)
          AddFloats(from + i * term.heads.size() * dim, heads.size() * dim, row + i * stride);
      }
    }
    if (rounds) RoundFloats(total, std::ssize(unrounded), problem_.dtype, first);
  }

  const Problem& problem_;
  Addresses at_;
  Team& team_;
  HostSlab& slab_;
  // Of the Attend under way. Only the stream touches them.
  std::optional<Sweep> sweep_;
  std::optional<SparseSweep> sparse_sweep_;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(int threads, HostSlab::Options slab) : slab_(slab), team_(threads) {}

  std::string Describe() const override {
    return absl::StrCat(InstructionSet(), ", ", team_.size(),
                        team_.size() == 1 ? " thread" : " threads");
  }

  Stream& stream(Lane lane) override { return streams_[lane]; }
  int64_t activity() const override { return team_.tasks_done(); }

  absl::StatusOr<std::unique_ptr<Launcher>> Compile(const Problem& problem,
                                                    const Schedule& schedule,
                                                    PageMemory pages) override {
    return std::make_unique<CpuLauncher>(problem, schedule, std::move(pages), team_, slab_);
  }

  CacheKernels& cache_kernels() override { return *cache_kernels_; }

  absl::Status Upload(std::span<const Piece> pieces, const std::byte* host,
                      std::span<std::byte> device) override {
    const Caches caches = std::ssize(device) > kMostCachedBytes ? Caches::kBypass : Caches::kFill;
    for (const Piece& piece : pieces) {
      CopyRows(device.data() + piece.workspace_offset, piece.stride, host + piece.wire_offset,
               piece.row_bytes, piece.rows, piece.row_bytes, caches);
    }
    return absl::OkStatus();
  }

  absl::Status Download(std::span<const Piece> pieces, const std::byte* device,
                        std::byte* host) override {
    for (const Piece& piece : pieces) {
      CopyRows(host + piece.wire_offset, piece.row_bytes, device + piece.workspace_offset,
               piece.stride, piece.rows, piece.row_bytes);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<std::byte>> NewWorkspace(int64_t bytes) override {
    ASSIGN_OR_RETURN(Memory memory, memory_.Allocate(bytes));
    return std::shared_ptr<std::byte>(std::move(memory));
  }

  Slab& slab() override { return slab_; }

 private:
  HostMemory memory_;
  HostSlab slab_;
  Team team_;
  const std::unique_ptr<CacheKernels> cache_kernels_ = MakeCacheKernels(team_);
  std::array<HostStream, kLanes> streams_ = {HostStream("compute"), HostStream("exchange")};
};

}  // namespace

std::unique_ptr<Backend> CreateBackend(int threads, HostSlab::Options slab) {
  return std::make_unique<CpuBackend>(threads, slab);
}

}  // namespace ringfold::cpu

#include "engine/reference/self_test.h"

#include <cmath>
#include <future>
#include <memory>
#include <numeric>
#include <utility>

#include "engine/base/status.h"
#include "engine/reference/feed.h"
#include "engine/schedule/builder.h"
#include "engine/strategy/strategy.h"

namespace ringfold::reference {
namespace {

struct Device {
  Backend& backend;
  Transport* transport = nullptr;
};

absl::StatusOr<Outputs> Run(Device device, const Case& c, Problem built, const Schedule& schedule,
                            PageMemory pages = {}) {
  const auto problem = std::make_shared<const Problem>(std::move(built));
  ASSIGN_OR_RETURN(const auto execution,
                   Load(c, problem, schedule, device.backend, device.transport, std::move(pages)));
  std::promise<absl::Status> promise;
  std::future<absl::Status> done = promise.get_future();
  execution->Launch({.rounds = {0, schedule.rounds}},
                    [promise = std::move(promise)](const absl::StatusOr<Usage>& usage) mutable {
                      promise.set_value(usage.status());
                    });
  RETURN_IF_ERROR(done.get());
  Outputs outputs = BlankOutputs(*problem);
  RETURN_IF_ERROR(Download(*execution, outputs));
  return outputs;
}

// Allgather on one rank still packs, attends and finishes.
absl::StatusOr<Outputs> RunAlone(Device device, const Case& c, const Problem& problem) {
  return Run(device, c, problem, MakePlanner(problem, {Strategy::kAllgather}, 1)(0));
}

absl::Status Verdict(const std::string& fault, const Case& c) {
  return fault.empty() ? absl::OkStatus()
                       : absl::InternalError(
                             absl::StrCat("the self-test failed: ", fault, ", for ", c.ToString()));
}

absl::Status Check(Device device, const Case& c, bool weights_are_rounded, int64_t every = 1) {
  ASSIGN_OR_RETURN(const Outputs outputs, RunAlone(device, c, c.ToProblem()));
  return Verdict(Oracle(c, every).Judge(outputs, weights_are_rounded), c);
}

// A packed case as a step of contexts, with its keys in several pages.
absl::StatusOr<Outputs> RunStep(Device device, const Case& c, int64_t appended) {
  const auto steps = AsSteps(c, appended, /*page_tokens=*/128, /*world=*/1);
  ASSIGN_OR_RETURN(PageMemory pages, NewPages(steps[0].ToProblem(), 0, device.backend));
  Outputs outputs;
  for (const Case& step : steps) {
    const Problem problem = step.ToProblem();
    if (&step != steps.data()) {  // A copy takes the last page's place, as it does after a fork.
      const int64_t bytes = problem.pages.back().keys.size() * step.step->shape.token_bytes();
      Slab& slab = device.backend.slab();
      ASSIGN_OR_RETURN(Slab::Memory copy, slab.New(Range{0, bytes}.Shifted(int64_t{1} << 30)));
      RETURN_IF_ERROR(slab.Copy(std::span(pages.back().get(), bytes), copy.get()));
      pages.back() = std::move(copy);
    }
    ASSIGN_OR_RETURN(outputs, Run(device, step, problem,
                                  MakePlanner(problem, {Strategy::kPassQueries}, 1)(0), pages));
  }
  return outputs;
}

// With enough keys to be split.
absl::Status CheckStep(Device device, DType dtype, int64_t dim, int64_t queries,
                       bool weights_are_rounded, bool is_float8 = false) {
  constexpr int64_t kKeys = 300;
  Case c = MakeCase({.batch = 0,
                     .queries = queries,
                     .keys = kKeys,
                     .heads = 4,
                     .kv_heads = 1,
                     .head_dim = dim,
                     .dtype = dtype},
                    {.causal = true});
  c.is_float8 = is_float8;
  AddBoundaries(c, "cu_seqlens_q", {queries});
  AddBoundaries(c, "cu_seqlens_k", {kKeys});
  ASSIGN_OR_RETURN(const Outputs outputs, RunStep(device, c, /*appended=*/queries));
  return Verdict(Oracle(c, 4).Judge(outputs, weights_are_rounded), c);
}

Case WithAllMasks(Case c) {
  const int64_t queries = c.tensors["q"].info.shape[1], heads = c.tensors["q"].info.shape[2],
                keys = c.tensors["k"].info.shape[1];
  c.options.softcap = 4;
  c.options.dropout = 0.25;
  c.options.window_left = keys - 9;
  c.Add({"key_mask", DType::kBool, {1, keys}}, [](int64_t j) { return j % 7 != 3; });
  c.Add({"attn_mask", DType::kFloat32, {1, 1, queries, keys}},
        [](int64_t i) { return i % 5 == 0 ? -2e9 : static_cast<double>(i % 3); });
  c.Add({"alibi_slopes", DType::kFloat32, {heads}},
        [](int64_t h) { return 0.01 * static_cast<double>(h + 1); });
  c.Add({"sinks", DType::kFloat32, {heads}}, [](int64_t h) { return h; });
  return c;
}

// Blocks that are hidden, visible and patterned, and each query's own keys, both ways.
absl::Status CheckSparse(Device device, DType dtype, bool weights_are_rounded) {
  constexpr int64_t kQueries = 35, kKeys = 200, kPicks = 9;
  Case blocks = MakeCase({.queries = kQueries,
                          .keys = kKeys,
                          .heads = 2,
                          .kv_heads = 1,
                          .head_dim = 64,
                          .dtype = dtype});
  Case picks = blocks;
  blocks.options.block_size = {16, 64};
  blocks.Add({"block_mask", DType::kInt32, {1, 1, 3, 4}}, [](int64_t i) { return i % 3; });
  blocks.Add({"block_patterns", DType::kBool, {1, 16, 64}}, [](int64_t i) { return i % 5 < 2; });
  picks.Add({"key_indices", DType::kInt32, {1, kQueries, kPicks}},
            [](int64_t i) { return i % 11 == 0 ? -1 : i * 37 % kKeys; });
  for (const Case& c : {blocks, picks}) {
    RETURN_IF_ERROR(Check(device, c, weights_are_rounded));
    RETURN_IF_ERROR(Check(device, Oracle::MakeBackward(c), weights_are_rounded));
  }
  return absl::OkStatus();
}

// Two halves of the keys, attended apart and merged, must give the whole.
absl::Status CheckMergeKernel(Device device) {
  const Case whole = MakeCase({.queries = 5, .keys = 20, .heads = 2});
  Case parts;
  std::vector<TensorInfo> infos;
  for (const int half : {0, 1}) {
    Case c = whole;
    c.Add({"key_mask", DType::kBool, {1, 20}}, [&](int64_t j) { return j / 10 == half; });
    ASSIGN_OR_RETURN(Outputs outputs, RunAlone(device, c, c.ToProblem()));
    for (Array* array : {&outputs.out, &outputs.lse}) {
      absl::StrAppend(&array->info.name, ".", half);
      infos.push_back(array->info);
      parts.tensors[array->info.name] = *array;
    }
  }
  ASSIGN_OR_RETURN(const CheckedRequest checked, CheckMerge(infos, {}));
  ASSIGN_OR_RETURN(const Problem problem, checked.build({}));
  ASSIGN_OR_RETURN(const Outputs merged, RunAlone(device, parts, problem));
  return Verdict(Oracle(whole).Judge(merged), parts);
}

absl::Status JudgeLibrary(const Case& c, const Outputs& outputs) {
  return Verdict(Oracle(c).Judge(outputs, /*weights_are_rounded=*/true, PartialRoundings(c)), c);
}

absl::Status CheckLibrary(Device device, const Case& c, bool apart) {
  const Problem problem = c.ToProblem();
  Schedule schedule = MakePlanner(problem, {Strategy::kHeads}, 1)(0);
  if (apart) SetResultApart(schedule);
  ASSIGN_OR_RETURN(const Outputs outputs, Run(device, c, problem, schedule));
  return JudgeLibrary(c, outputs);
}

// A packed case, with NaN in the first head of some of a tensor's tokens.
Case Spoilt(Case c, const std::string& name, Range tokens) {
  Array& array = c.tensors.at(name);
  const int64_t heads = array.info.shape[1], dim = array.info.shape[2];
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    for (int64_t d = 0; d < dim; ++d) array.Set(token * heads * dim + d, NAN);
  }
  return c;
}

// Has what the family needs.
Case PackedFor(const KernelTraits& family, const std::vector<int64_t>& queries,
               const std::vector<int64_t>& keys, Shape shape, int64_t tile) {
  const auto needs = [&](Feature feature) { return family.needs.HasAny({feature}); };
  shape.batch = 0;
  shape.queries = std::reduce(queries.begin(), queries.end());
  shape.keys = std::reduce(keys.begin(), keys.end());
  if (needs(Feature::kHeadsTo512)) shape.head_dim = 320;
  // The last tile + 1 queries of a sequence see its last key.
  Case c = MakeCase(shape, {.window_right = tile});
  AddBoundaries(c, "cu_seqlens_q", queries);
  AddBoundaries(c, "cu_seqlens_k", keys);
  if (needs(Feature::kWindow)) c.options.window_left = tile;
  if (needs(Feature::kSoftcap)) c.options.softcap = 30;
  if (needs(Feature::kAlibi))
    c.Add({"alibi_slopes", DType::kFloat32, {2}}, [](int64_t h) { return h == 0 ? 0.3 : 0.01; });
  return c;
}

}  // namespace

absl::Status CheckKernels(Backend& backend, bool weights_are_rounded) {
  const Device device{backend};
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const int64_t dim : {37, 64, 128, 256}) {
      const Case c = MakeCase(
          {.queries = 19, .keys = 70, .heads = 2, .kv_heads = 1, .head_dim = dim, .dtype = dtype},
          {.causal = true});
      RETURN_IF_ERROR(Check(device, c, weights_are_rounded, 3));
      RETURN_IF_ERROR(Check(device, WithAllMasks(c), weights_are_rounded, 3));
      // Without masks, and tall enough for whole tiles of either side.
      const Case dense = MakeCase({.queries = 35, .keys = 70, .head_dim = dim, .dtype = dtype});
      for (const Case& forward : {dense, WithAllMasks(c)})
        RETURN_IF_ERROR(Check(device, Oracle::MakeBackward(forward), weights_are_rounded));
    }
    for (const int64_t dim : {37, 64, 128, 256, 328}) {
      for (const bool is_float8 : {false, true})
        RETURN_IF_ERROR(
            CheckStep(device, dtype, dim, /*queries=*/1, weights_are_rounded, is_float8));
    }
    RETURN_IF_ERROR(CheckSparse(device, dtype, weights_are_rounded));
    // More rows than a decode kernel has, and too many queries to split the keys.
    for (const int64_t queries : {5, 17})
      RETURN_IF_ERROR(CheckStep(device, dtype, /*dim=*/32, queries, weights_are_rounded));
  }
  return CheckMergeKernel(device);
}

absl::Status CheckFamily(Backend& backend, const KernelTraits& family, int64_t tile,
                         absl::FunctionRef<void()> on_progress) {
  const Device device{backend};
  const bool is_backward = family.needs.HasAny({Feature::kBackward});
  const auto pass = [&](const Case& c) { return is_backward ? Oracle::MakeBackward(c) : c; };
  const auto check = [&](const Case& c, bool apart) {
    on_progress();
    return CheckLibrary(device, c, apart);
  };
  const std::vector<int64_t> queries = {2 * tile + 3, tile + 9},
                             keys = {2 * tile + 3, 2 * tile + 5};
  const Case c =
      PackedFor(family, queries, keys,
                {.heads = 2, .kv_heads = 1, .head_dim = 64, .dtype = DType::kBFloat16}, tile);
  // The NaN is at the border of the two sequences, where each hides some keys from some queries.
  const Range before{keys[0] - 1, keys[0]}, after{keys[0], keys[0] + 1};
  if (is_backward) {
    RETURN_IF_ERROR(check(pass(Spoilt(c, "k", after)), /*apart=*/false));
    // This leaves NaN all over the scratch memory.
    RETURN_IF_ERROR(check(Spoilt(pass(c), "dout", {0, queries[0] + queries[1]}), /*apart=*/false));
  } else {
    RETURN_IF_ERROR(check(Spoilt(c, "v", after), /*apart=*/false));
    RETURN_IF_ERROR(check(Spoilt(c, "v", before), /*apart=*/true));
    RETURN_IF_ERROR(check(Spoilt(c, "k", before), /*apart=*/false));
    ASSIGN_OR_RETURN(const Outputs outputs, RunStep(device, c, /*appended=*/tile));
    RETURN_IF_ERROR(JudgeLibrary(c, outputs));
  }
  RETURN_IF_ERROR(check(pass(c), /*apart=*/true));

  // Each of these has other code in the library: one sequence, no groups, and the commonest size.
  const DType dtype =
      family.refuses.HasAny({Feature::kFloat16}) ? DType::kBFloat16 : DType::kFloat16;
  return check(pass(PackedFor(family, {queries[1]}, {keys[1]},
                              {.heads = 2, .kv_heads = 2, .head_dim = 128, .dtype = dtype}, tile)),
               /*apart=*/true);
}

absl::Status CheckExchange(Backend& backend, Transport& transport, int rank, int world) {
  if (world == 1) return absl::OkStatus();
  // Part p of a rank's queries goes to rank p as it is, and comes out there as a part of the
  // output.
  constexpr int64_t kPartTokens = 16, kDim = 16, kPart = kPartTokens * kDim;
  const auto pattern = [](int64_t from, int64_t to, int64_t i) {
    return static_cast<double>(i % kPart + kPart * (from % 256 + 256 * (to % 256)));
  };
  const Range tokens{0, kPartTokens * world};
  Case c = MakeOutline({.queries = tokens.size(), .head_dim = kDim});
  c.Add(c.tensors["q"].info, [&](int64_t i) { return pattern(rank, i / kPart, i); });
  const Problem problem = c.ToProblem();
  ScheduleBuilder builder(problem);
  const BufferId sent = builder.InputQueries(IndexSet(tokens), {0, 1});
  const BufferId received = builder.AddBuffer(Content::kOutput, IndexSet(tokens), {0, 1});
  Exchange all_to_all;
  for (int peer = 0; peer < world; ++peer) {
    if (peer == rank) continue;
    all_to_all.sends.push_back({peer, sent, tokens.Part(peer, world)});
    all_to_all.receives.push_back({peer, received, tokens.Part(peer, world)});
  }
  builder.Add(std::move(all_to_all));
  builder.Output({received, builder.AddBuffer(Content::kLse, {}, {})});
  ASSIGN_OR_RETURN(const Outputs outputs,
                   Run({backend, &transport}, c, problem, std::move(builder).Build()));

  for (int64_t i = 0; i < kPart * world; ++i) {
    if (const int64_t peer = i / kPart; peer != rank && outputs.out[i] != pattern(peer, rank, i)) {
      return absl::InternalError(
          absl::StrCat("the self-test failed: what came from rank ", peer, " is not what it sent"));
    }
  }
  return absl::OkStatus();
}

}  // namespace ringfold::reference

// The module ringfold_runtime._engine, which ringfold_runtime/_engine.pyi describes. It converts
// arguments and releases the GIL. Only the package `ringfold` of the same version calls it.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

#include "client/python/runtime/rank.h"
#include "engine/base/status.h"
#include "engine/base/util.h"
#include "engine/problem/context_file.h"
#include "engine/problem/visibility.h"
#include "kernels/cpu/cpu_backend.h"

namespace ringfold::python {
namespace {

namespace nb = nanobind;

using Array = nb::ndarray<nb::ro>;
// With the number of its DType, since NumPy exports bfloat16 only as integers.
using Arrays = std::map<std::string, std::pair<Array, int>>;
using Shards = std::vector<std::vector<std::pair<int64_t, int64_t>>>;
using Shape = std::vector<int64_t>;

void Raise(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("ringfold._errors")
          .attr("from_status")(absl::StatusCodeToString(status.code()), status.message());
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

template <typename T>
T Raise(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

// Calls `work` without the GIL. Its Poll runs the signal handlers and then `poll`, and what those
// raise is raised in the end.
template <typename Work>
auto Released(const nb::handle poll, Work work) {
  std::exception_ptr raised;
  auto result = [&] {
    const nb::gil_scoped_release release;
    return work([&](double fraction) {
      const nb::gil_scoped_acquire acquire;
      try {
        if (PyErr_CheckSignals() != 0) throw nb::python_error();
        poll(fraction);
      } catch (const nb::python_error& error) {
        raised = std::current_exception();
        return absl::CancelledError(nb::repr(error.value()).c_str());
      }
      return absl::OkStatus();
    });
  }();
  if (raised) std::rethrow_exception(raised);
  return Raise(std::move(result));
}

TensorView ViewOf(const std::pair<Array, int>& typed, bool is_dense) {
  const auto& [array, dtype] = typed;
  TensorView view{const_cast<void*>(array.data()), static_cast<DType>(dtype),
                  Shape(array.shape_ptr(), array.shape_ptr() + array.ndim())};
  if (!is_dense) view.strides.assign(array.stride_ptr(), array.stride_ptr() + array.ndim());
  return view;
}

// Holds a call's large tensors.
class Tensors {
 public:
  void Add(Arrays arrays, bool are_dense) {
    for (const auto& [name, member] : kArgumentList) {
      const auto found = arrays.find(std::string(name));
      if (found != arrays.end()) bindings_.*member = ViewOf(found->second, are_dense);
    }
    arrays_.merge(arrays);
  }

  const Bindings& bindings() const { return bindings_; }

  // All of them that a plan depends on.
  nb::bytes Key() const {
    std::vector<int64_t> key;
    for (const Argument& argument : kArgumentList) {
      const TensorView& view = bindings_.*argument.member;
      key.insert(key.end(), {std::ssize(view.shape), static_cast<int64_t>(view.dtype),
                             reinterpret_cast<intptr_t>(view.data) % 16});
      key.insert(key.end(), view.shape.begin(), view.shape.end());
      key.insert(key.end(), view.strides.begin(), view.strides.end());
    }
    return nb::bytes(key.data(), key.size() * sizeof(int64_t));
  }

 private:
  Arrays arrays_;
  Bindings bindings_;
};

// `options` has the fields of `Settings`, in ringfold/_settings.py.
template <typename T>
T Field(nb::handle options, const char* name) {
  return nb::cast<T>(options.attr(name));
}

Format ReadFormat(nb::handle options) {
  Format format{.heads_first = Field<std::string>(options, "layout") == "bhsd",
                .lse_base2 = Field<std::string>(options, "lse_base") == "two"};
  const auto lse_layout = Field<std::string>(options, "lse_layout");
  if (lse_layout == "bsh") format.lse_layout = LseLayout::kBsh;
  if (lse_layout == "padded") format.lse_layout = LseLayout::kPadded;
  format.out_dtype = DTypeNamed(Field<std::string>(options, "out_dtype"));
  return format;
}

Attention ReadAttention(nb::handle options, const Arrays& small_tensors = {}) {
  const auto [left, right] = Field<std::pair<int64_t, int64_t>>(options, "window");
  const auto strategy = Field<std::string>(options, "strategy");
  Attention attention{
      .options = {.format = ReadFormat(options),
                  .causal = Field<bool>(options, "causal"),
                  .window_left = left,
                  .window_right = right,
                  .scale = Field<std::optional<double>>(options, "scale"),
                  .softcap = Field<double>(options, "softcap"),
                  .dropout = Field<double>(options, "dropout"),
                  .seed = Field<std::optional<uint64_t>>(options, "seed").value_or(0)},
      .strategy = {static_cast<Strategy::Kind>(std::ranges::find(Strategy::kNames, strategy) -
                                               Strategy::kNames.begin()),
                   Field<int>(options, "ulysses_degree")}};
  if (const auto size = Field<std::optional<std::pair<int64_t, int64_t>>>(options, "block_size"))
    attention.options.block_size = {size->first, size->second};
  if (std::string name; nb::try_cast(options.attr("diagonal"), name)) {
    if (name == "top-left") attention.options.diagonal = Diagonal::kTopLeft;
    if (name == "valid-end") attention.options.diagonal = Diagonal::kValidEnd;
  } else {
    attention.options.diagonal = Diagonal::kGiven;
    attention.options.diagonal_offset = Field<int64_t>(options, "diagonal");
  }
  for (const auto& [name, array] : small_tensors)
    attention.small_tensors[name] = ViewOf(array, /*is_dense=*/true);
  return attention;
}

std::vector<IndexSet> ReadShards(const Shards& shards) {
  std::vector<IndexSet> sets(shards.size());
  for (size_t rank = 0; rank < shards.size(); ++rank) {
    for (const auto& [begin, end] : shards[rank]) sets[rank].Append({begin, end});
  }
  return sets;
}

// Where each of the ports' buffers lies in the workspace, by tensor.
std::map<int, std::pair<int64_t, int64_t>> PlacesOf(const Schedule& schedule,
                                                    const std::vector<Port>& ports) {
  std::map<int, std::pair<int64_t, int64_t>> places;
  for (const Port& port : ports) {
    const Buffer& buffer = schedule.buffers[port.buffer];
    places[port.tensor] = {buffer.offset, buffer.offset + buffer.bytes()};
  }
  return places;
}

void BindPlan(nb::module_& module) {
  using P = const Prepared&;
  nb::class_<Prepared>(module, "Plan")
      .def_prop_ro("workspace_bytes", [](P p) { return p.plan->workspace_bytes(); })
      .def_prop_ro("bytes", [](P p) { return p.plan->bytes(); })
      .def_prop_ro("flops", [](P p) { return CountFlops(p.plan->problem()); })
      .def_prop_ro("seconds", [](P p) { return p.choice.estimate.run_seconds; })
      .def_prop_ro("strategy", [](P p) { return Strategy::kNames[p.choice.strategy.kind]; })
      .def_prop_ro("ulysses_degree", [](P p) { return p.choice.strategy.ulysses_degree; })
      .def_prop_ro("kernel_shares", [](P p) { return p.choice.kernel_shares; })
      .def_prop_ro("inputs",
                   [](P p) { return PlacesOf(p.plan->schedule(), p.plan->schedule().inputs); })
      .def_prop_ro("outputs",
                   [](P p) { return PlacesOf(p.plan->schedule(), p.plan->schedule().outputs); })
      .def_prop_ro("results", [](P p) {
        std::vector<std::tuple<std::string, Shape, std::string_view>> results;
        results.reserve(p.results.size());
        for (const TensorInfo& x : p.results)
          results.emplace_back(x.name, x.shape, NameOf(x.dtype));
        return results;
      });
}

nb::list AllGather(Rank& rank, const nb::bytes& own, nb::handle poll) {
  const std::string bytes(own.c_str(), own.size());
  nb::list parts;
  for (const std::string& part :
       Released(poll, [&](const Poll& p) { return rank.AllGather(bytes, p); }))
    parts.append(nb::bytes(part.data(), part.size()));
  return parts;
}

Prepared MakePlan(Rank& rank, int device, nb::handle options, const Tensors& inputs,
                  const Arrays& small_tensors, const Shards& queries, const Shards& keys) {
  const Attention attention = ReadAttention(options, small_tensors);
  return Released(nb::handle(), [&](const Poll&) {
    return rank.Prepare(device, attention, {ReadShards(queries), ReadShards(keys)},
                        inputs.bindings());
  });
}

Prepared MakeMergePlan(Rank& rank, int device, nb::handle options,
                       const std::vector<std::tuple<std::string, Shape, int>>& tensors,
                       const nb::bytes& boundaries) {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  for (const auto& [name, shape, dtype] : tensors)
    infos.push_back({name, static_cast<DType>(dtype), shape});
  const MergeOptions merge{ReadFormat(options), Field<Shape>(options, "row_offsets"),
                           Field<std::optional<int64_t>>(options, "rows")};
  return Raise(rank.PrepareMerge(device, infos, merge, {boundaries.c_str(), boundaries.size()}));
}

nb::list Run(Rank& rank, const Prepared& plan, const Tensors& tensors, const Array& workspace,
             uintptr_t stream, nb::handle poll, bool has_timeline) {
  std::vector<Span> timeline;
  auto* const memory = static_cast<std::byte*>(const_cast<void*>(workspace.data()));
  Released(poll, [&](const Poll& p) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): that is how Python has a cudaStream_t.
    void* const handle = reinterpret_cast<void*>(stream);
    return rank.Run(plan, tensors.bindings(), {memory, workspace.nbytes()}, handle, p,
                    has_timeline ? &timeline : nullptr);
  });
  nb::list spans;
  for (const Span& x : timeline)
    spans.append(nb::make_tuple(x.lane == kCommunicationLane, x.name, x.round, x.begin, x.end));
  return spans;
}

// The type, KV heads, head sizes, formats and page_tokens of contexts.
using OwnPages = std::tuple<int, int64_t, int64_t, int64_t, bool, bool, int64_t>;

ContextShape ShapeOf(const OwnPages& pages) {
  const auto& [dtype, heads, head_dim, value_dim, is_latent, is_float8, page_tokens] = pages;
  return {static_cast<DType>(dtype), heads, head_dim, value_dim, is_latent, is_float8};
}

PreparedStep MakeStep(Rank& rank, int device, nb::handle settings, const Arrays& arrays,
                      int64_t most_queries, int64_t most_appended,
                      const std::optional<OwnPages>& pages) {
  CacheOptions options{ReadAttention(settings).options, most_queries, most_appended};
  if (pages) {
    options.shape = ShapeOf(*pages);
    options.page_tokens = std::get<6>(*pages);
  }
  CacheBindings tensors;
  for (const auto& [name, member] : kCacheArguments) {
    const auto found = arrays.find(std::string(name));
    if (found != arrays.end()) tensors.*member = ViewOf(found->second, /*is_dense=*/false);
  }
  return Raise(rank.PrepareStep(device, options, std::move(tensors)));
}

void MoveStep(PreparedStep& step, const std::array<uintptr_t, 5>& addresses, const Array& numbers,
              int64_t columns) {
  CacheBindings& tensors = step.tensors;
  const uintptr_t* address = addresses.data();
  for (TensorView* view : {&tensors.q, &tensors.k, &tensors.v, &tensors.out, &tensors.lse})
    view->data = reinterpret_cast<void*>(*address++);  // NOLINT(performance-no-int-to-ptr)
  auto* next = static_cast<int64_t*>(const_cast<void*>(numbers.data()));
  for (TensorView* view : {&tensors.lengths, &tensors.cu_seqlens_q, &tensors.cu_seqlens_new}) {
    if (view->is_given()) view->data = std::exchange(next, next + view->shape[0]);
  }
  tensors.block_table = {next, DType::kInt64, {tensors.lengths.shape[0], columns}};
  step.plan = Raise(step.engine->MakeCachePlan(step.options, tensors));
}

void RunStep(Rank& rank, const PreparedStep& step, const Array& workspace, uintptr_t stream,
             nb::handle poll) {
  auto* const memory = static_cast<std::byte*>(const_cast<void*>(workspace.data()));
  Released(poll, [&](const Poll& p) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return rank.Run(step, {memory, workspace.nbytes()}, reinterpret_cast<void*>(stream), p);
  });
}

void BindSteps(nb::module_& module) {
  nb::class_<PreparedStep>(module, "Step")
      .def("move", MoveStep)
      .def_prop_ro("workspace_bytes",
                   [](const PreparedStep& s) { return s.plan.workspace_bytes(); });
  // As a server would check and complete a context's spec. It gives page_tokens and a token's
  // bytes.
  module.def(
      "complete",
      [](const OwnPages& pages, std::optional<int64_t> keep_tokens) {
        const ContextShape shape = ShapeOf(pages);
        const int64_t page_tokens = Raise(PageTokensOf(shape, std::get<6>(pages), keep_tokens));
        return std::pair(page_tokens, shape.token_bytes());
      },
      nb::arg(), nb::arg().none());
}

// Its pages, keep_tokens, length and evicted tokens.
using SavedContext = std::tuple<OwnPages, std::optional<int64_t>, int64_t, int64_t>;

void BindFiles(nb::module_& module) {
  module.def("file_header", [](const SavedContext& saved) {
    const auto& [pages, keep_tokens, length, evicted] = saved;
    const std::string header =
        ContextFile{ShapeOf(pages), std::get<6>(pages), keep_tokens, length, evicted}.Header();
    return nb::bytes(header.data(), header.size());
  });
  module.def("read_file_header", [](const nb::bytes& start, int64_t file_bytes) {
    const std::string_view text(start.c_str(), start.size());
    const ContextFile file = Raise(ContextFile::Parse(text));
    Raise(file.CheckData(file_bytes - Raise(ContextFile::HeaderBytes(text))));
    const ContextShape& s = file.shape;
    return SavedContext{{static_cast<int>(s.dtype), s.kv_heads, s.head_dim, s.value_dim,
                         s.is_latent, s.is_float8, file.page_tokens},
                        file.keep_tokens,
                        file.length,
                        file.evicted};
  });
}

void BindRank(nb::module_& module) {
  nb::class_<Rank>(module, "Rank")
      .def("__init__",
           [](Rank* self, int threads, int rank, int world, bool on_one_host,
              std::vector<int> sockets) {
             new (self) Rank({threads, rank, world, on_one_host, std::move(sockets)});
           })
      .def("open",
           [](Rank& rank, int device, bool uses_cudnn, nb::handle poll) {
             Released(poll, [&](const Poll& p) { return rank.Open(device, uses_cudnn, p); });
           })
      .def("all_gather", AllGather)
      .def("plan", MakePlan)
      .def("plan_merge", MakeMergePlan)
      .def("run", Run)
      .def("plan_step", MakeStep, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def("run_step", RunStep)
      .def("fail",
           [](Rank& rank, std::string_view reason) {
             rank.FailGroup(absl::UnavailableError(reason)).IgnoreError();
           })
      .def("finish",
           [](Rank& rank) { Released(nb::handle(), [&](const Poll&) { return rank.Finish(); }); });
}

}  // namespace
}  // namespace ringfold::python

// NOLINTNEXTLINE(performance-unnecessary-value-param): nanobind's macro.
NB_MODULE(_engine, module) {
  using ringfold::python::Tensors;
  nanobind::set_leak_warnings(false);  // An engine may live until the process ends.
  module.attr("VERSION") = ringfold::kVersion;
  module.attr("MOST_THREADS") = ringfold::cpu::kMaxThreads;
  nanobind::class_<Tensors>(module, "Tensors")
      .def(nanobind::init<>())
      .def("add", &Tensors::Add)
      .def("key", &Tensors::Key);
  ringfold::python::BindPlan(module);
  ringfold::python::BindSteps(module);
  ringfold::python::BindFiles(module);
  ringfold::python::BindRank(module);
}

#include "tests/support/caches.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <numeric>
#include <random>

#include "absl/log/check.h"
#include "engine/base/status.h"
#include "engine/base/util.h"

namespace ringfold::test {

using reference::Array;
using reference::Case;
using reference::Outputs;

namespace {

Array SortedRows(const Array& indices) {
  std::vector<double> values(indices.info.elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = indices[i];
  const int64_t width = indices.info.shape.back();
  for (auto row = values.begin(); row != values.end(); row += width) std::sort(row, row + width);
  Case c;
  c.Add({"", DType::kInt32, indices.info.shape}, [&](int64_t i) { return values[i]; });
  return c.tensors.at("");
}

}  // namespace

PagedCache::PagedCache(Engine& engine, const Case& c, int64_t page_tokens, int world, uint32_t seed)
    : engine_(engine), case_(c), seed_(seed), options_{c.options} {
  const TensorInfo &k = c.tensors.at("k").info, &v = c.tensors.at("v").info;
  const int64_t sequences = c.tensors.at("cu_seqlens_k").info.shape[0] - 1,
                columns = CeilDiv(k.shape[0], page_tokens * world) + 1, pages = sequences * columns;
  std::vector<int64_t> table(pages);
  std::iota(table.begin(), table.end(), 0);
  std::ranges::shuffle(table, std::mt19937(seed));
  if (c.is_float8 || seed % 4 == 3) {
    options_.shape = {k.dtype, k.shape[1], k.shape[2], v.shape[2], c.is_latent, c.is_float8};
    options_.page_tokens = page_tokens;
    const int64_t bytes = RoundUp(page_tokens * options_.shape->token_bytes(), 16);
    const TensorView pool = Blank(DType::kUint8, {pages, bytes});
    for (int64_t& page : table) page = reinterpret_cast<intptr_t>(pool.data) + page * bytes;
  } else {
    tensors_.k_cache = Blank(k.dtype, {pages, page_tokens, k.shape[1], k.shape[2]});
    tensors_.v_cache = Blank(k.dtype, {pages, page_tokens, k.shape[1], v.shape[2]});
    // Every other time, a page has its heads first.
    for (TensorView* cache : {&tensors_.k_cache, &tensors_.v_cache}) {
      const int64_t dim = cache->shape[3], page = page_tokens * k.shape[1] * dim;
      cache->strides = {page, k.shape[1] * dim, dim, 1};
      if (seed / 4 % 2 == 1) cache->strides = {page, dim, page_tokens * dim, 1};
    }
    if (c.is_latent) {
      tensors_.v_cache.data = tensors_.k_cache.data;
      tensors_.v_cache.strides = tensors_.k_cache.strides;
    }
  }
  tensors_.block_table = Put(table, {sequences, columns});
}

TensorView PagedCache::Blank(DType dtype, std::vector<int64_t> shape) {
  const int64_t bytes = TensorInfo{"", dtype, shape}.bytes();
  std::byte* data =
      memory_.emplace_back(engine_.Allocate(std::max<int64_t>(bytes, 1)).value()).get();
  std::fill_n(data, bytes, std::byte{0xff});
  return {data, dtype, std::move(shape)};
}

TensorView PagedCache::Put(const Array& array) {
  TensorView view = Blank(array.info.dtype, array.info.shape);
  std::ranges::copy(array.data, static_cast<std::byte*>(view.data));
  return view;
}

TensorView PagedCache::Put(const std::vector<int64_t>& values, std::vector<int64_t> shape) {
  if (shape.empty()) shape = {std::ssize(values)};
  Case c;
  c.Add({"", options_.shape || seed_ % 5 == 0 ? DType::kInt64 : DType::kInt32, shape},
        [&](int64_t i) { return values[i]; });
  return Put(c.tensors.at(""));
}

CachePlan PagedCache::Plan(int64_t from_end, int64_t to_end, bool attends) {
  const Array &query_cuts = case_.tensors.at("cu_seqlens_q"),
              &cuts = case_.tensors.at("cu_seqlens_k");
  std::vector<int64_t> lengths, added, added_cuts = {0};
  options_.most_queries = options_.most_appended = 0;
  for (int64_t n = 1; n < cuts.info.shape[0]; ++n) {
    const auto first = static_cast<int64_t>(cuts[n - 1]), end = static_cast<int64_t>(cuts[n]);
    lengths.push_back(std::max<int64_t>(end - first - from_end, 0));
    for (int64_t key = first + lengths.back(); key < end - to_end; ++key) added.push_back(key);
    options_.most_appended =
        std::max(options_.most_appended, std::ssize(added) - added_cuts.back());
    added_cuts.push_back(std::ssize(added));
    options_.most_queries =
        std::max(options_.most_queries, static_cast<int64_t>(query_cuts[n] - query_cuts[n - 1]));
  }
  tensors_.lengths = Put(lengths);
  tensors_.cu_seqlens_new = Put(added_cuts);
  for (const auto& [name, member] : {std::pair{"k", &CacheBindings::k}, {"v", &CacheBindings::v}}) {
    const Array& whole = case_.tensors.at(name);
    const int64_t size = whole.info.shape[1] * whole.info.shape[2];
    Case some;
    some.Add(
        {name, whole.info.dtype, {std::ssize(added), whole.info.shape[1], whole.info.shape[2]}},
        [&](int64_t i) { return whole[added[i / size] * size + i % size]; });
    tensors_.*member = Put(some.tensors.at(name));
  }
  if (case_.is_latent) tensors_.v = {};

  tensors_.q = Put(case_.tensors.at("q"));
  if (!attends) tensors_.q.shape[0] = 0;
  for (const auto& [name, member] : kCacheArguments) {
    if (name != "cu_seqlens_q" && name != "alibi_slopes" && name != "sinks" && name != kTreeMask)
      continue;
    const Array* array = case_.Find(std::string(name));
    tensors_.*member = attends && array != nullptr ? Put(*array) : TensorView();
  }
  const Array* indices = case_.Find("key_indices");
  tensors_.key_indices = attends && indices != nullptr ? Put(SortedRows(*indices)) : TensorView();
  const std::vector<int64_t>& q = tensors_.q.shape;
  tensors_.out = Blank(tensors_.q.dtype, {q[0], q[1], case_.tensors.at("v").info.shape[2]});
  tensors_.lse = Blank(DType::kFloat32, {q[0], q[1]});
  tensors_.lse.strides = {1, q[0]};
  const CachePlan plan = engine_.MakeCachePlan(options_, tensors_).value();
  workspace_ = {static_cast<std::byte*>(Blank(DType::kUint8, {plan.workspace_bytes()}).data),
                static_cast<size_t>(plan.workspace_bytes())};
  return plan;
}

absl::Status PagedCache::Run(const CachePlan& plan, Stream& stream, int64_t portions) {
  for (int64_t i = 0; i < portions; ++i)
    RETURN_IF_ERROR(plan.Run(workspace_, stream, {i, portions}));
  return absl::OkStatus();
}

Outputs PagedCache::Results() const {
  const auto get = [](const TensorView& view, const TensorInfo& info) {
    const auto* data = static_cast<const std::byte*>(view.data);
    return Array{info, {data, data + info.bytes()}};
  };
  const TensorView &out = tensors_.out, &lse = tensors_.lse;
  return {get(out, {"out", out.dtype, out.shape}),
          get(lse, {"lse", lse.dtype, {lse.shape[1], lse.shape[0]}})};
}

Outputs RunOnCaches(const std::vector<std::unique_ptr<Engine>>& engines, const Case& c,
                    int64_t appended, int64_t page_tokens, uint32_t seed,
                    const std::function<Stream&(int rank)>& stream_of, int64_t portions) {
  const auto world = static_cast<int>(engines.size());
  std::vector<std::future<Outputs>> ranks(world);
  for (int rank = 0; rank < world; ++rank) {
    ranks[rank] = std::async(std::launch::async, [&, rank] {
      PagedCache cache(*engines[rank], c, page_tokens, world, seed);
      CHECK_OK(cache.Run(cache.Plan(kMaxTokens, appended, /*attends=*/false), stream_of(rank)));
      CHECK_OK(cache.Run(cache.Plan(appended, 0, /*attends=*/true), stream_of(rank), portions));
      CHECK_OK(stream_of(rank).Finish());
      return cache.Results();
    });
  }
  Outputs first = ranks[0].get();
  for (int rank = 1; rank < world; ++rank) {
    const Outputs other = ranks[rank].get();
    CHECK(other.out.data == first.out.data && other.lse.data == first.lse.data);
  }
  return first;
}

}  // namespace ringfold::test

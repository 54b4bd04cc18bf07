#include "engine/reference/cases.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "engine/base/util.h"

namespace ringfold::reference {
namespace {

class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % (high - low + 1));
  }
  bool Percent(int chance) { return Between(0, 99) < chance; }
  double Normal() { return normal_(engine_); }
  template <typename T>
  T Pick(const std::vector<T>& choices) {
    return choices[Between(0, std::ssize(choices) - 1)];
  }
  // Often tiny, since that is where the edges are.
  int64_t Length(int64_t longest) { return Between(0, Percent(25) ? 4 : longest); }

 private:
  std::mt19937_64 engine_;
  std::normal_distribution<double> normal_;
};

Case WithQkv(const Shape& s, const AttendOptions& options,
             const std::function<double(int64_t)>& element) {
  Case c{.options = options};
  for (TensorInfo info : {TensorInfo{"q", s.dtype, {s.queries, s.heads, s.head_dim}},
                          TensorInfo{"k", s.dtype, {s.keys, s.kv_heads, s.head_dim}},
                          TensorInfo{"v", s.dtype, {s.keys, s.kv_heads, s.value_dim}}}) {
    if (s.batch > 0) info.shape.insert(info.shape.begin(), s.batch);
    c.Add(info, element);
  }
  return c;
}

AttendOptions RandomOptions(Dice& dice, int64_t longest) {
  AttendOptions options{.causal = dice.Percent(50)};
  if (dice.Percent(30)) options.window_left = dice.Length(longest);
  if (dice.Percent(20)) options.window_right = dice.Length(longest);
  if (dice.Percent(40))
    options.diagonal =
        dice.Pick<Diagonal>({Diagonal::kTopLeft, Diagonal::kValidEnd, Diagonal::kGiven});
  if (options.diagonal == Diagonal::kGiven)
    options.diagonal_offset = dice.Between(-longest / 4, longest / 4);
  if (dice.Percent(25)) options.scale = dice.Pick<double>({0, -0.2, 0.3});
  if (dice.Percent(20)) options.softcap = dice.Pick<double>({0.5, 5, 50});
  if (dice.Percent(20)) options.format.out_dtype = DType::kFloat32;
  return options;
}

void AddPadding(Case& c, Dice& dice, const Shape& shape, const std::vector<int64_t>& key_lengths) {
  std::vector<bool> hidden;
  std::vector<int64_t> valid;
  std::vector<bool> kept;
  const bool has_valid = dice.Percent(25), has_mask = dice.Percent(25);
  for (const int64_t length : key_lengths) {
    valid.push_back(has_valid ? dice.Between(0, length) : length);
    const int64_t left = dice.Between(0, length / 2);
    const int holes = dice.Pick<int>({0, 10, 90});
    for (int64_t j = 0; j < length; ++j) {
      kept.push_back(!has_mask || (j >= left && !dice.Percent(holes)));
      hidden.push_back(j >= valid.back() || !kept.back());
    }
  }
  if (has_valid)
    c.Add({"kv_valid_length", DType::kInt64, {std::ssize(valid)}},
          [&](int64_t i) { return valid[i]; });
  if (has_mask) {
    TensorInfo info{
        "key_mask", dice.Pick<DType>({DType::kBool, DType::kInt32}), {shape.batch, shape.keys}};
    if (shape.batch == 0) info.shape = {shape.keys};
    c.Add(info, [&](int64_t j) { return kept[j] ? 1 : 0; });
  }
  for (const char* name : {"k", "v"}) {
    Array& array = c.tensors[name];
    if (array.data.empty()) continue;
    const int64_t row = array.info.elements() / std::ssize(hidden);
    for (int64_t i = 0; i < array.info.elements(); ++i) {
      if (hidden[i / row]) array.Set(i, NAN);
    }
  }
}

void AddDenseMask(Case& c, Dice& dice, const Shape& shape, bool with_data) {
  TensorInfo info{"attn_mask",
                  dice.Pick<DType>({DType::kBool, DType::kBool, DType::kFloat32, DType::kFloat16,
                                    DType::kBFloat16, DType::kFloat64})};
  for (const int64_t extent : {shape.batch, shape.heads, shape.queries, shape.keys})
    info.shape.push_back(dice.Percent(30) ? 1 : extent);
  if (!with_data) return c.Add(info);
  const int hidden = dice.Pick<int>({0, 30, 99});
  c.Add(info, [&](int64_t) -> double {
    if (info.dtype == DType::kBool) return dice.Percent(hidden) ? 0 : 1;
    if (!dice.Percent(hidden)) return dice.Normal();
    if (info.dtype == DType::kFloat16) return dice.Pick<double>({kMinusInfinity, -65504, -65504});
    return dice.Pick<double>({kMinusInfinity, -1e12, -0x1.fep127});
  });
}

// Of each of the request's sequences.
std::vector<int64_t> LengthsOf(const Case& c, const std::string& tensor) {
  const Array* cuts = c.Find("cu_seqlens_" + tensor);
  if (cuts == nullptr) cuts = c.Find("cu_seqlens_q");
  const std::vector<int64_t>& shape = c.tensors.at(tensor).info.shape;
  std::vector<int64_t> lengths(shape.size() == 4 ? shape[0] : 1, shape.end()[-3]);
  if (cuts == nullptr) return lengths;
  lengths.resize(cuts->info.shape[0] - 1);
  for (int64_t n = 0; n < std::ssize(lengths); ++n)
    lengths[n] = static_cast<int64_t>((*cuts)[n + 1] - (*cuts)[n]);
  return lengths;
}

void AddBlockMask(Case& c, Dice& dice) {
  const std::vector<int64_t> queries = LengthsOf(c, "q");
  const bool is_long = std::ranges::max(queries) > 200;
  const std::vector<int64_t> sizes = {is_long ? 23 : 1, is_long ? 200 : 5, 16, 32, 64, 128};
  const BlockSize size = c.options.block_size.emplace(dice.Pick(sizes), dice.Pick(sizes));
  const int64_t patterns = dice.Percent(30) ? dice.Between(1, 3) : 0;
  TensorInfo info{"block_mask",
                  patterns > 0 ? DType::kInt16 : DType::kBool,
                  {std::ssize(queries), c.tensors.at("q").info.shape.end()[-2],
                   CeilDiv(std::ranges::max(queries), size.queries),
                   CeilDiv(std::ranges::max(LengthsOf(c, "k")), size.keys)}};
  for (int axis = 0; axis < (patterns > 0 ? 2 : 4); ++axis) {
    if (dice.Percent(axis < 2 ? 50 : 10)) info.shape[axis] = 1;
  }
  const int visible = dice.Pick<int>({10, 50, 90});
  c.Add(info, [&](int64_t) { return dice.Percent(visible) ? dice.Between(1, 1 + patterns) : 0; });
  if (patterns == 0) return;
  c.Add({"block_patterns", DType::kBool, {patterns, size.queries, size.keys}},
        [&](int64_t) { return dice.Between(0, 1); });
}

}  // namespace

void AddKeyIndices(Case& c, uint64_t seed) {
  Dice dice(seed);
  const std::vector<int64_t> queries = LengthsOf(c, "q"), keys = LengthsOf(c, "k");
  TensorInfo info{"key_indices", dice.Pick<DType>({DType::kInt32, DType::kInt64}),
                  c.tensors.at("q").info.shape};
  info.shape.pop_back();
  const int64_t width = info.shape.back() = dice.Pick<int64_t>({1, 3, 20, 70});
  std::vector<int64_t> indices;
  for (size_t n = 0; n < queries.size(); ++n) {
    std::vector<int64_t> pool(std::max(width, keys[n] + 2), -1);
    std::iota(pool.begin(), pool.begin() + keys[n], 0);
    for (int64_t i = 0; i < queries[n] * width; ++i) {
      std::swap(pool[i % width], pool[dice.Between(i % width, std::ssize(pool) - 1)]);
      indices.push_back(pool[i % width]);
    }
  }
  c.Add(info, [&](int64_t i) { return indices[i]; });
}

void AddSparsity(Case& c, uint64_t seed) {
  Dice dice(~seed);
  const int64_t kind = dice.Between(0, 9);
  if (kind < 7) AddBlockMask(c, dice);
  if (kind > 5) AddKeyIndices(c, seed);
}

const Array* Case::Find(const std::string& name) const {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

void Case::Add(const TensorInfo& info, const std::function<double(int64_t)>& element) {
  Array& array = tensors[info.name] = {info};
  if (!element) return;
  array.data.resize(info.bytes());
  for (int64_t i = 0, count = info.elements(); i < count; ++i) array.Set(i, element(i));
}

Problem Case::ToProblem() const {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  for (const auto& [name, array] : tensors) infos.push_back(array.info);
  const absl::StatusOr<CheckedRequest> checked =
      step ? CheckStep(infos, *step)
           : (Find("dout") != nullptr ? CheckBackward : CheckAttend)(infos, options);
  CHECK_OK(checked.status());
  std::vector<std::string_view> descriptors;
  for (const TensorInfo& info : checked->descriptors) {
    const std::vector<std::byte>& data = tensors.at(info.name).data;
    descriptors.emplace_back(reinterpret_cast<const char*>(data.data()), data.size());
  }
  absl::StatusOr<Problem> problem = checked->build(descriptors);
  CHECK_OK(problem.status());
  return *std::move(problem);
}

std::string Case::ToString() const {
  std::string text = absl::StrCat("causal ", static_cast<int>(options.causal), ", window ",
                                  options.window_left, ",", options.window_right, ", diagonal ",
                                  static_cast<int>(options.diagonal), ":", options.diagonal_offset,
                                  ", softcap ", options.softcap, ", dropout ", options.dropout);
  if (options.block_size)
    absl::StrAppend(&text, ", blocks of ", options.block_size->queries, ",",
                    options.block_size->keys);
  for (const auto& [name, array] : tensors) absl::StrAppend(&text, ", ", Describe(array.info));
  return text;
}

Case MakeCase(const Shape& shape, const AttendOptions& options, uint64_t seed) {
  Dice dice(seed);
  return WithQkv(shape, options, [&](int64_t) { return dice.Normal(); });
}

Case MakeOutline(const Shape& shape, const AttendOptions& options) {
  return WithQkv(shape, options, nullptr);
}

Case BackwardOutline(Case forward) {
  const Problem problem = forward.ToProblem();
  const TensorInfo& out = problem.outputs[kOutOutput].info;
  for (const TensorInfo& info :
       {out, problem.outputs[kLseOutput].info, {"dout", problem.dtype, out.shape}})
    forward.Add(info);
  return forward;
}

void AddBoundaries(Case& c, const std::string& name, const std::vector<int64_t>& lengths) {
  int64_t sum = 0;
  c.Add({name, DType::kInt32, {std::ssize(lengths) + 1}},
        [&](int64_t i) { return i == 0 ? 0 : sum += lengths[i - 1]; });
}

Case RandomCase(uint64_t seed, const Limits& limits) {
  Dice dice(seed);
  const bool packed = dice.Percent(35), square = dice.Percent(50);
  const int64_t count = dice.Between(1, limits.most_sequences);
  std::vector<int64_t> query_lengths, key_lengths;
  for (int64_t n = 0; n < count; ++n) {
    const bool anew = packed || n == 0;
    query_lengths.push_back(anew ? dice.Length(limits.longest) : query_lengths[0]);
    key_lengths.push_back(square ? query_lengths.back()
                                 : (anew ? dice.Length(limits.longest) : key_lengths[0]));
  }
  Shape shape{.batch = packed ? 0 : count,
              .queries = packed ? std::reduce(query_lengths.begin(), query_lengths.end())
                                : query_lengths[0],
              .keys = packed ? std::reduce(key_lengths.begin(), key_lengths.end()) : key_lengths[0],
              .kv_heads = dice.Between(1, 3),
              .head_dim = dice.Pick(limits.dims),
              .dtype = dice.Pick(limits.dtypes)};
  shape.heads = shape.kv_heads * dice.Pick<int64_t>({1, 1, 2, 5});
  if (dice.Percent(30)) shape.value_dim = dice.Pick(limits.dims);

  const AttendOptions options = RandomOptions(dice, limits.longest);
  Case c = limits.with_data ? MakeCase(shape, options, seed) : MakeOutline(shape, options);
  if (packed) {
    AddBoundaries(c, "cu_seqlens_q", query_lengths);
    if (!square) AddBoundaries(c, "cu_seqlens_k", key_lengths);
  } else {
    if (dice.Percent(25)) AddDenseMask(c, dice, shape, limits.with_data);
    if (square && dice.Percent(35)) {
      int64_t id = 0;
      c.Add({"position_ids", DType::kInt64, {dice.Percent(50) ? 1 : count, shape.queries}},
            [&](int64_t) { return dice.Percent(4) ? id = dice.Between(0, 2) : ++id; });
    }
  }
  AddPadding(c, dice, shape, key_lengths);
  if (dice.Percent(20)) {
    TensorInfo slopes{"alibi_slopes", DType::kFloat32, {shape.heads}};
    if (dice.Percent(50)) slopes.shape = {count, shape.heads};
    c.Add(slopes, [&](int64_t) { return std::ldexp(1, -static_cast<int>(dice.Between(3, 8))); });
  }
  if (dice.Percent(20))
    c.Add({"sinks", DType::kFloat32, {shape.heads}}, [&](int64_t) { return 3 * dice.Normal(); });
  if (limits.with_dropout && dice.Percent(30)) {
    c.options.dropout = 0.3;
    c.options.seed = seed * 0x123456789abcd;
  }
  if (dice.Percent(limits.sparse_percent)) AddSparsity(c, seed);
  return c;
}

ContextPart DealtInTurn(ContextPart part, int world, int64_t first_rank) {
  for (int64_t key = 0; key < part.length + part.appended; key += part.page_tokens)
    part.ranks.push_back(static_cast<int>(first_rank++ % world));
  return part;
}

std::array<Case, 2> AsSteps(const Case& c, int64_t appended, int64_t page_tokens, int world) {
  const Array &k = c.tensors.at("k"), &v = c.tensors.at("v");
  const Array &query_cuts = c.tensors.at("cu_seqlens_q"), &key_cuts = c.tensors.at("cu_seqlens_k");
  const StepOptions common{
      c.options,
      {k.info.dtype, k.info.shape[1], k.info.shape[2], v.info.shape[2], c.is_latent, c.is_float8}};
  Case fill{{{"k", k}, {"v", v}}, {}, common}, step{c.tensors, c.options, common};
  for (const char* name : {"cu_seqlens_q", "cu_seqlens_k"}) step.tensors.erase(name);
  std::vector<int64_t> late;
  for (int64_t n = 0; n + 1 < key_cuts.info.shape[0]; ++n) {
    const auto end = static_cast<int64_t>(key_cuts[n + 1]),
               keys = end - static_cast<int64_t>(key_cuts[n]);
    const int64_t count = std::min(keys, appended),
                  queries = static_cast<int64_t>(query_cuts[n + 1] - query_cuts[n]);
    fill.step->parts.push_back(DealtInTurn({0, keys, 0, page_tokens}, world, n));
    step.step->parts.push_back(DealtInTurn({keys - count, count, queries, page_tokens}, world, n));
    for (int64_t key = end - count; key < end; ++key) late.push_back(key);
  }
  for (const Array* whole : {&k, &v}) {
    TensorInfo info = whole->info;
    info.shape[0] = std::ssize(late);
    const int64_t size = info.shape[1] * info.shape[2];
    step.Add(info, [&](int64_t i) {
      fill.tensors[info.name].Set(late[i / size] * size + i % size, NAN);
      return (*whole)[late[i / size] * size + i % size];
    });
  }
  if (c.is_latent) {
    for (Case* each : {&fill, &step}) each->tensors.erase("v");
  }
  return {fill, step};
}

Array RoundedToFloat8(Array array) {
  const int64_t dim = array.info.shape.back();
  const double most = array.info.dtype == DType::kFloat16 ? 0x1.ep15 : 0x1.cp127;
  for (int64_t first = 0; first < array.info.elements(); first += dim) {
    double largest = 0x1p-127;
    bool is_finite = true;
    for (int64_t i = first; i < first + dim; ++i) {
      largest = std::max(largest, std::abs(array[i]));
      is_finite = is_finite && std::isfinite(array[i]);
    }
    for (int64_t i = first; i < first + dim; ++i) {
      // Three bits follow the leading one, and the least normal code is 2^-13 of the largest's.
      const double step =
          is_finite ? std::ldexp(1, std::max(std::ilogb(array[i]), std::ilogb(largest) - 13) - 3)
                    : NAN;
      array.Set(i, std::clamp(std::nearbyint(array[i] / step) * step, -most, most));
    }
  }
  return array;
}

void AddTreeMask(Case& c, int64_t appended, uint64_t seed) {
  const Array& cuts = c.tensors.at("cu_seqlens_k");
  int64_t width = 0;
  for (int64_t n = 1; n < cuts.info.shape[0]; ++n)
    width = std::max(width, std::min(appended, static_cast<int64_t>(cuts[n] - cuts[n - 1])));
  std::mt19937_64 random(seed);
  c.Add({"tree_mask", DType::kBool, {c.tensors.at("q").info.shape[0], width}},
        [&](int64_t) { return random() % 2; });
}

Case RandomStepCase(uint64_t seed, const Limits& limits) {
  std::mt19937_64 random(seed);
  const auto below = [&](size_t count) { return static_cast<int64_t>(random() % count); };
  std::vector<int64_t> queries(1 + below(limits.most_sequences)), keys;
  const int64_t most_queries = below(4) == 0 ? limits.longest : 1 + below(5);
  for (int64_t& count : queries) {
    count = below(most_queries + 1);
    keys.push_back(below(limits.longest + 1));
  }
  const int64_t kv_heads = 1 + below(3), heads = kv_heads * (1 + below(9));
  Case c = MakeCase(
      {0, std::reduce(queries.begin(), queries.end()), std::reduce(keys.begin(), keys.end()), heads,
       kv_heads, limits.dims[below(limits.dims.size())], limits.dims[below(limits.dims.size())],
       limits.dtypes[below(limits.dtypes.size())]},
      {.causal = below(3) > 0,
       .window_left = below(3) == 0 ? below(limits.longest) : -1,
       .softcap = below(3) == 0 ? 3.0 : 0.0},
      seed);
  const Array& k = c.tensors.at("k");
  const TensorInfo v = c.tensors.at("v").info;
  c.is_latent = seed % 2 == 1 && v.shape[2] <= k.info.shape[2];
  c.is_float8 = seed % 3 == 1;
  if (c.is_latent)
    c.Add(v, [&](int64_t i) { return k[i / v.shape[2] * k.info.shape[2] + i % v.shape[2]]; });
  AddBoundaries(c, "cu_seqlens_q", queries);
  AddBoundaries(c, "cu_seqlens_k", keys);
  if (below(3) == 0)
    c.Add({"alibi_slopes", DType::kFloat32, {heads}},
          [](int64_t h) { return 0.003 * static_cast<double>(h); });
  if (below(3) == 0) c.Add({"sinks", DType::kFloat32, {heads}}, [](int64_t h) { return h % 3; });
  if (below(100) < limits.sparse_percent) AddKeyIndices(c, seed);
  return c;
}

}  // namespace ringfold::reference

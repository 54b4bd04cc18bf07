#include "engine/reference/oracle.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <random>

#include "absl/strings/str_format.h"
#include "engine/base/util.h"

namespace ringfold::reference {
namespace {

// Scores of up to 40 have an absolute error of about 2^-18 in float32, which exp makes relative.
constexpr double kFloat32Error = 2e-5;

double HalfUlp(DType dtype) {
  return dtype == DType::kFloat32 ? 0x1p-24 : (dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8);
}

std::vector<double> Numbers(const Array& array) {
  std::vector<double> numbers(array.info.elements());
  for (int64_t i = 0; i < std::ssize(numbers); ++i) numbers[i] = array[i];
  return numbers;
}

std::vector<double> StoredNumbers(const Case& c, const std::string& name) {
  if (!c.is_float8) return Numbers(c.tensors.at(name));
  if (name == "k" || !c.is_latent) return Numbers(RoundedToFloat8(c.tensors.at(name)));
  const std::vector<double> k = StoredNumbers(c, "k");
  const int64_t dim = c.tensors.at("k").info.shape.back(),
                value_dim = c.tensors.at("v").info.shape.back();
  std::vector<double> v(c.tensors.at("v").info.elements());
  for (int64_t i = 0; i < std::ssize(v); ++i) v[i] = k[i / value_dim * dim + i % value_dim];
  return v;
}

// The rules of one of the request's sequences.
class Rules {
 public:
  Rules(const Case& c, int64_t index)
      : c_(c),
        index_(index),
        queries_(Span("q", "cu_seqlens_q")),
        keys_(Span("k", c.Find("cu_seqlens_k") != nullptr ? "cu_seqlens_k" : "cu_seqlens_q")),
        key_mask_(c.Find("key_mask")),
        dense_(c.Find("attn_mask")),
        slopes_(c.Find("alibi_slopes")),
        tree_(c.Find("tree_mask")),
        blocks_(c.Find("block_mask")),
        patterns_(c.Find("block_patterns")) {
    if (const Array* indices = c.Find("key_indices")) {
      const int64_t width = indices->info.shape.back();
      is_picked_.resize(queries_.size() * keys_.size());
      for (int64_t n = 0; n < queries_.size() * width; ++n) {
        const auto key = static_cast<int64_t>((*indices)[queries_.begin * width + n]);
        if (key >= 0) is_picked_[n / width * keys_.size() + key] = true;
      }
    }
    const Array* valid = c.Find("kv_valid_length");
    valid_ = valid != nullptr ? static_cast<int64_t>((*valid)[index]) : keys_.size();
    const std::array offsets = {keys_.size() - queries_.size(), int64_t{0},
                                valid_ - queries_.size(), c.options.diagonal_offset};
    offset_ = offsets[static_cast<int>(c.options.diagonal)];
    if (const Array* ids = c.Find("position_ids")) {
      const int64_t first = index % ids->info.shape[0] * queries_.size();
      for (int64_t i = 0; i < queries_.size(); ++i) {
        documents_.push_back(i == 0 ? 0
                                    : documents_.back() +
                                          ((*ids)[first + i] == (*ids)[first + i - 1] + 1 ? 0 : 1));
      }
    }
  }

  Range queries() const { return queries_; }
  Range keys() const { return keys_; }

  struct Biases {
    double alibi = 0, mask = 0;

    // A huge mask absorbs the score, as it does in float32.
    double AddedTo(double score) const {
      score += alibi;
      return std::abs(mask) < 0x1p24 ? score + mask : Saturated(score + Saturated(mask));
    }
  };

  // What is added to the capped score, or nothing if the key is hidden.
  std::optional<Biases> Bias(int64_t head, int64_t i, int64_t j) const {
    const AttendOptions& o = c_.options;
    const int64_t ahead = j - (i + offset_);
    if (j >= valid_ || (o.causal && ahead > 0) || (o.window_left >= 0 && ahead < -o.window_left) ||
        (o.window_right >= 0 && ahead > o.window_right) ||
        (!documents_.empty() && documents_[i] != documents_[j]) ||
        (key_mask_ != nullptr && (*key_mask_)[keys_.begin + j] == 0)) {
      return std::nullopt;
    }
    if (tree_ != nullptr) {
      const int64_t width = tree_->info.shape[1],
                    column = j - std::max<int64_t>(keys_.size() - width, 0);
      if (column >= 0 && (*tree_)[(queries_.begin + i) * width + column] == 0) return std::nullopt;
    }
    if (!IsInBlocks(head, i, j) || (!is_picked_.empty() && !is_picked_[i * keys_.size() + j]))
      return std::nullopt;
    Biases bias;
    if (slopes_ != nullptr) {
      bias.alibi -=
          (*slopes_)[(slopes_->info.rank() == 2 ? index_ * slopes_->info.shape[1] : 0) + head] *
          std::abs(static_cast<double>(ahead));
    }
    if (dense_ == nullptr) return bias;
    const double value = Broadcast(*dense_, {index_, head, i, j});
    if (dense_->info.dtype == DType::kBool) return value != 0 ? std::optional(bias) : std::nullopt;
    bias.mask = value;
    return value != kMinusInfinity ? std::optional(bias) : std::nullopt;
  }

 private:
  static double Broadcast(const Array& array, std::array<int64_t, 4> indices) {
    int64_t at = 0;
    for (int axis = 0; axis < 4; ++axis)
      at = at * array.info.shape[axis] + indices[axis] % array.info.shape[axis];
    return array[at];
  }

  bool IsInBlocks(int64_t head, int64_t i, int64_t j) const {
    if (!c_.options.block_size) return true;
    const auto [queries, keys] = *c_.options.block_size;
    const auto kind =
        static_cast<int64_t>(Broadcast(*blocks_, {index_, head, i / queries, j / keys}));
    return kind < 2 ? kind == 1
                    : (*patterns_)[((kind - 2) * queries + i % queries) * keys + j % keys] != 0;
  }

  Range Span(const std::string& tensor, const std::string& boundaries) const {
    if (const Array* cuts = c_.Find(boundaries))
      return {static_cast<int64_t>((*cuts)[index_]), static_cast<int64_t>((*cuts)[index_ + 1])};
    const int64_t length = c_.tensors.at(tensor).info.shape.end()[-3];
    return {index_ * length, (index_ + 1) * length};
  }

  const Case& c_;
  int64_t index_;
  Range queries_, keys_;
  const Array *key_mask_, *dense_, *slopes_, *tree_, *blocks_, *patterns_;
  int64_t valid_ = 0, offset_ = 0;
  std::vector<int64_t> documents_;
  std::vector<bool> is_picked_;  // [query, key]
};

}  // namespace

Oracle::Oracle(const Case& c, int64_t every)
    : dtype_(c.tensors.at("q").info.dtype),
      is_sample_(every > 1),
      is_backward_(c.Find("dout") != nullptr) {
  const std::vector<double> q = Numbers(c.tensors.at("q")), k = StoredNumbers(c, "k"),
                            v = StoredNumbers(c, "v");
  const std::vector<int64_t>&q_shape = c.tensors.at("q").info.shape,
        &v_shape = c.tensors.at("v").info.shape;
  const int64_t length = q_shape.end()[-3], heads = q_shape.end()[-2], dim = q_shape.back();
  const int64_t kv_heads = v_shape.end()[-2], value_dim = v_shape.back();
  const Array *boundaries = c.Find("cu_seqlens_q"), *sinks = c.Find("sinks");
  const int64_t sequences = boundaries != nullptr ? boundaries->info.shape[0] - 1
                                                  : (q_shape.size() == 4 ? q_shape[0] : 1);
  const double scale = c.options.scale.value_or(1 / std::sqrt(dim)), cap = c.options.softcap;
  lse_.resize(q.size() / dim, NAN);
  const auto zeros = [](size_t size) {
    return Sums{std::vector<double>(size), std::vector<double>(size)};
  };
  out_ = zeros(lse_.size() * value_dim);
  std::ranges::fill(out_.values, NAN);
  std::vector<double> dout, given_out;
  if (is_backward_) {
    dout = Numbers(c.tensors.at("dout"));
    given_out = Numbers(c.tensors.at("out"));
    dq_ = zeros(q.size());
    dk_ = zeros(k.size());
    dv_ = zeros(v.size());
    sink_terms_ = zeros(sinks != nullptr ? lse_.size() : 0);
  }
  const Dropout dropout{c.options.seed, static_cast<uint32_t>(std::ldexp(c.options.dropout, 32))};

  for (int64_t n = 0; n < sequences; ++n) {
    const Rules rules(c, n);
    for (int64_t row = rules.queries().begin * heads; row < rules.queries().end * heads; ++row) {
      const int64_t token = row / heads, head = row % heads;
      if (token % every != 0 && token + 1 != rules.queries().end) continue;
      std::fill_n(out_.values.begin() + row * value_dim, value_dim, 0);
      struct Pair {
        int64_t key;          // Its row.
        double score, slope;  // The latter by dot(q, k).
        double boost;         // From dropout.
      };
      std::vector<Pair> pairs;
      double top = sinks != nullptr ? (*sinks)[head] : kMinusInfinity;
      for (int64_t j = 0; j < rules.keys().size(); ++j) {
        const auto bias = rules.Bias(head, token - rules.queries().begin, j);
        if (!bias) continue;
        const int64_t key = (rules.keys().begin + j) * kv_heads + head / (heads / kv_heads);
        double score = 0;
        for (int64_t d = 0; d < dim; ++d) score += scale * q[row * dim + d] * k[key * dim + d];
        const double tanh = cap > 0 ? std::tanh(score / cap) : 0;
        const bool is_kept = dropout.Keeps(dropout.RowKey(n, head, token), rules.keys().begin + j);
        pairs.push_back({key, bias->AddedTo(cap > 0 ? cap * tanh : score),
                         scale * (1 - tanh * tanh), is_kept ? 1 / (1 - c.options.dropout) : 0});
        top = std::max(top, pairs.back().score);
      }
      double sum = sinks != nullptr ? std::exp((*sinks)[head] - top) : 0;
      for (const Pair& pair : pairs) sum += std::exp(pair.score - top);
      const double lse = lse_[(token / length * heads + head) * length + token % length] =
          top + std::log(sum);

      // A backward pass is given the lse in float32, which is coarse for a row of large biases.
      const double as_given =
          is_backward_ && std::abs(lse) < 0x1p24 ? std::exp(lse - Saturated(lse)) : 1;
      double dot = 0, dot_mass = 0;  // Of dout and the given out.
      for (int64_t i = row * value_dim; is_backward_ && i < (row + 1) * value_dim; ++i) {
        dot += dout[i] * given_out[i];
        dot_mass += std::abs(dout[i] * given_out[i]);
      }
      if (is_backward_ && sinks != nullptr && std::isfinite(lse))
        sink_terms_.Add(row, -std::exp((*sinks)[head] - lse) * dot,
                        std::exp((*sinks)[head] - lse) * dot_mass);
      for (const auto& [key, score, slope, boost] : pairs) {
        const double weight = as_given * std::exp(score - top) / sum, kept = weight * boost;
        double ds = -weight * dot, ds_mass = weight * dot_mass;
        for (int64_t d = 0; d < value_dim; ++d) {
          const double value = v[key * value_dim + d];
          out_.Add(row * value_dim + d, kept * value, kept * std::abs(value));
          if (!is_backward_) continue;
          const double term = kept * dout[row * value_dim + d];
          dv_.Add(key * value_dim + d, term, std::abs(term));
          ds += term * value;
          ds_mass += std::abs(term * value);
        }
        for (int64_t d = 0; is_backward_ && d < dim; ++d) {
          dq_.Add(row * dim + d, slope * ds * k[key * dim + d],
                  ds_mass * std::abs(scale * k[key * dim + d]));
          dk_.Add(key * dim + d, slope * ds * q[row * dim + d],
                  ds_mass * std::abs(scale * q[row * dim + d]));
        }
      }
    }
  }
}

Case Oracle::MakeBackward(Case c, uint64_t seed) {
  const Oracle forward(c);
  const Problem problem = c.ToProblem();
  TensorInfo out = problem.outputs[kOutOutput].info;
  c.Add(out, [&](int64_t i) { return forward.out_.values[i]; });
  c.Add(problem.outputs[kLseOutput].info, [&](int64_t i) { return forward.lse_[i]; });
  std::mt19937_64 random(seed);
  std::normal_distribution<double> normal;
  c.Add({"dout", problem.dtype, out.shape}, [&](int64_t) { return normal(random); });
  return c;
}

std::string Oracle::Compare(std::string_view name, const Array& got, const Sums& expected,
                            double on_terms) const {
  if (got.info.elements() != std::ssize(expected.values))
    return absl::StrFormat("the shape of %s is wrong", name);
  // Subnormals, and weights cut to 0.
  const double smallest = dtype_ == DType::kFloat16 ? 0x1p-24 : 1e-30;
  for (int64_t i = 0; i < std::ssize(expected.values); ++i) {
    const double value = expected.values[i];
    if (std::isnan(value) ? is_sample_ || std::isnan(got[i]) : got[i] == value) continue;
    const double allowed =
        on_terms * expected.masses[i] + HalfUlp(got.info.dtype) * std::abs(value) + smallest;
    if (std::isinf(value) || !(std::abs(got[i] - value) <= allowed))
      return absl::StrFormat("%s[%d] is %.9g, not %.9g", name, i, got[i], value);
  }
  return "";
}

std::string Oracle::Judge(const Outputs& got, bool weights_are_rounded,
                          int partial_roundings) const {
  const double on_terms =
      kFloat32Error + ((weights_are_rounded ? 1 : 0) + partial_roundings) * HalfUlp(dtype_);
  if (is_backward_) {
    return Compare("dq", got.out, dq_, on_terms) + Compare("dk", got.dk, dk_, on_terms) +
           Compare("dv", got.dv, dv_, on_terms) +
           Compare("dsinks", got.lse, sink_terms_, kFloat32Error);
  }
  if (got.lse.info.elements() != std::ssize(lse_)) return "the shape of lse is wrong";
  for (int64_t i = 0; i < std::ssize(lse_); ++i) {
    if (std::isnan(lse_[i]) && (is_sample_ || std::isnan(got.lse[i]))) continue;
    const double allowed =
        std::isinf(lse_[i]) ? 0 : kFloat32Error + 4 * HalfUlp(DType::kFloat32) * std::abs(lse_[i]);
    if (got.lse[i] != lse_[i] && !(std::abs(got.lse[i] - lse_[i]) <= allowed)) {
      return absl::StrFormat("lse[%d] is %.9g, not %.9g", i, got.lse[i], lse_[i]);
    }
  }
  return Compare("out", got.out, out_, on_terms);
}

}  // namespace ringfold::reference

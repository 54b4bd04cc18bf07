// Requests for the self-test and the tests: built by hand, or drawn at random from a seed.

#ifndef RINGFOLD_ENGINE_REFERENCE_CASES_H_
#define RINGFOLD_ENGINE_REFERENCE_CASES_H_

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "engine/problem/request.h"

namespace ringfold::reference {

struct Array {
  TensorInfo info;
  std::vector<std::byte> data;

  double operator[](int64_t index) const { return LoadNumber(info.dtype, data.data(), index); }
  void Set(int64_t index, double value) { StoreNumber(info.dtype, data.data(), index, value); }
};

// In the default layouts.
struct Case {
  std::map<std::string, Array> tensors;
  AttendOptions options;
  std::optional<StepOptions> step;  // Makes it a step of contexts.
  bool is_latent = false;           // Whether v is the beginning of k, and AsSteps leaves it out.
  bool is_float8 = false;           // Whether AsSteps stores k and v in 8 bits.

  const Array* Find(const std::string& name) const;
  // Without `element`, the tensor has no data, which is enough for planning with q, k and v.
  void Add(const TensorInfo& info, const std::function<double(int64_t)>& element = nullptr);
  // The case must be valid. With "dout", it is a backward one.
  Problem ToProblem() const;
  std::string ToString() const;
};

struct Shape {
  int64_t batch = 1;  // 0 for packed input.
  int64_t queries = 1, keys = queries;
  int64_t heads = 1, kv_heads = heads;
  int64_t head_dim = 16, value_dim = head_dim;
  DType dtype = DType::kFloat32;
};

// q, k and v of normal numbers.
Case MakeCase(const Shape& shape, const AttendOptions& options = {}, uint64_t seed = 1);
// The same without data.
Case MakeOutline(const Shape& shape, const AttendOptions& options = {});
// Makes an outline one of the backward pass.
Case BackwardOutline(Case forward);
void AddBoundaries(Case& c, const std::string& name, const std::vector<int64_t>& lengths);

struct Limits {
  int64_t longest = 150;  // Tokens in a sequence.
  int64_t most_sequences = 4;
  std::vector<int64_t> dims = {1, 3, 8, 17, 32, 40};
  std::vector<DType> dtypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  bool with_data = true;
  bool with_dropout = false;
  int sparse_percent = 25;
};

// A mix of every option and mask. Padding holds NaN.
Case RandomCase(uint64_t seed, const Limits& limits = {});

// Random ones. The second adds a block_mask of any kind, or key_indices, or both.
void AddKeyIndices(Case& c, uint64_t seed);
void AddSparsity(Case& c, uint64_t seed);

// A part whose pages go round the ranks, from `first_rank`.
ContextPart DealtInTurn(ContextPart part, int world, int64_t first_rank = 0);

// A packed case as two steps of one context for each sequence, which have the same pages. The first
// fills those, with NaN in place of each sequence's last `appended` keys. The second appends those
// keys and attends.
std::array<Case, 2> AsSteps(const Case& c, int64_t appended, int64_t page_tokens, int world);

// A random one, for AsSteps with the same `appended`.
void AddTreeMask(Case& c, int64_t appended, uint64_t seed);

// What a context in 8 bits keeps of k or v, worked out in float64 from the format's definition.
Array RoundedToFloat8(Array array);

// A packed case with the options and formats that steps take, and for most seeds only a few
// queries.
Case RandomStepCase(uint64_t seed, const Limits& limits = {});

}  // namespace ringfold::reference

#endif  // RINGFOLD_ENGINE_REFERENCE_CASES_H_

#include "tests/cuda/cudnn_interpreter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <tuple>
#include <utility>

#include "absl/log/check.h"
#include "absl/log/log.h"
#include "engine/base/tensor.h"
#include "tests/cuda/fake_world.h"

namespace ringfold::cuda::fake {
namespace {

int64_t Uid(const Node& tensor) { return tensor.Value(CUDNN_ATTR_TENSOR_UNIQUE_ID); }
int64_t Dim(const Node& tensor, int axis) {
  return tensor.Value(CUDNN_ATTR_TENSOR_DIMENSIONS, axis);
}

DType TypeOf(const Node& tensor) {
  static const std::map<cudnnDataType_t, DType> types = {
      {CUDNN_DATA_FLOAT, DType::kFloat32},     {CUDNN_DATA_HALF, DType::kFloat16},
      {CUDNN_DATA_BFLOAT16, DType::kBFloat16}, {CUDNN_DATA_INT32, DType::kInt32},
      {CUDNN_DATA_INT64, DType::kInt64},       {CUDNN_DATA_BOOLEAN, DType::kBool}};
  return types.at(tensor.Value<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE));
}

// The last two axes of a tensor. One that has a single row or column is broadcast.
struct Matrix {
  int64_t rows = 0, columns = 0;
  std::vector<double> values;

  double operator()(int64_t i, int64_t j) const {
    return values[(rows > 1 ? i : 0) * columns + (columns > 1 ? j : 0)];
  }

  template <typename Element>
  static Matrix Of(int64_t rows, int64_t columns, Element element) {
    Matrix m{rows, columns, std::vector<double>(rows * columns)};
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) m.values[i * columns + j] = element(i, j);
    }
    return m;
  }
};

double Apply(cudnnPointwiseMode_t mode, double x, double b, double t) {
  switch (mode) {
    case CUDNN_POINTWISE_IDENTITY:
      return x;
    case CUDNN_POINTWISE_ADD:
      return x + b;
    case CUDNN_POINTWISE_SUB:
      return x - b;
    case CUDNN_POINTWISE_MUL:
      return x * b;
    case CUDNN_POINTWISE_DIV:
      return x / b;
    case CUDNN_POINTWISE_ABS:
      return std::abs(x);
    case CUDNN_POINTWISE_EXP:
      return std::exp(x);
    case CUDNN_POINTWISE_LOG:
      return std::log(x);
    case CUDNN_POINTWISE_RECIPROCAL:
      return 1 / x;
    case CUDNN_POINTWISE_CMP_LT:
      return x < b ? 1 : 0;
    case CUDNN_POINTWISE_CMP_GT:
      return x > b ? 1 : 0;
    case CUDNN_POINTWISE_CMP_GE:
      return x >= b ? 1 : 0;
    case CUDNN_POINTWISE_LOGICAL_AND:
      return x != 0 && b != 0 ? 1 : 0;
    case CUDNN_POINTWISE_BINARY_SELECT:
      return t != 0 ? x : b;
    default:
      LOG(FATAL) << "the double lacks the pointwise mode " << mode;
  }
}

class Interpreter {
 public:
  Interpreter(std::shared_ptr<const Node> graph, const Node& pack) : graph_(std::move(graph)) {
    for (size_t i = 0; i < pack.values.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS).size() / 8; ++i)
      data_[pack.Value(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, i)] =
          pack.Value<std::byte*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, i);
    for (const auto& op : graph_->children.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
      const Node& result = ResultOf(*op);
      producers_[Uid(result)] = op.get();
      heads_ = std::max(heads_, Dim(result, 1));
      if (result.Child(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC) != nullptr &&
          !result.Value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL))
        outputs_.push_back(&result);
      for (const auto& [name, nodes] : op->children) {
        if (nodes[0]->Value<bool>(CUDNN_ATTR_TENSOR_IS_BY_VALUE))
          scalars_[Uid(*nodes[0])] = LoadNumber(TypeOf(*nodes[0]), data_.at(Uid(*nodes[0])), 0);
      }
    }
  }

  void operator()() {
    for (batch_ = 0; batch_ < Dim(*outputs_[0], 0); ++batch_) {
      std::map<const Node*, Matrix> sums;
      for (head_ = 0; head_ < heads_; ++head_) {
        known_.clear();
        for (const Node* output : outputs_) AddHeadTo(*output, sums[output]);
      }
    }
  }

 private:
  static const Node& ResultOf(const Node& op) {
    for (const auto name :
         {CUDNN_ATTR_OPERATION_MATMUL_CDESC, CUDNN_ATTR_OPERATION_POINTWISE_YDESC,
          CUDNN_ATTR_OPERATION_REDUCTION_YDESC, CUDNN_ATTR_OPERATION_RESHAPE_YDESC}) {
      if (const Node* result = op.Child(name)) return *result;
    }
    LOG(FATAL) << "the double lacks the operation " << op.type;
  }

  // An output with fewer heads is the sum of a group's.
  void AddHeadTo(const Node& output, Matrix& sum) {
    const int64_t group = heads_ / Dim(output, 1),
                  rows = Extent(output, CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC);
    if (rows == 0) return;
    const Node& term =
        group > 1 ? *producers_.at(Uid(output))->Child(CUDNN_ATTR_OPERATION_REDUCTION_XDESC)
                  : output;
    const Matrix& part = Evaluate(term, rows, Dim(output, 3));
    sum = Matrix::Of(rows, Dim(output, 3), [&](int64_t i, int64_t j) {
      return part(i, j) + (head_ % group == 0 ? 0 : sum(i, j));
    });
    const View to = ViewOf(output, rows, sum.columns);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < sum.columns; ++j) StoreNumber(to.type, to.data, to(i, j), sum(i, j));
    }
  }

  // The true rows or columns of a tensor, from the nearest product that it comes from.
  int64_t Extent(const Node& tensor, cudnnBackendAttributeName_t which) {
    const int64_t whole =
        Dim(tensor, which == CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC ? 2 : 3);
    if (!producers_.contains(Uid(tensor))) return whole;
    const Node& op = *producers_.at(Uid(tensor));
    if (op.type == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR) return Length(op.Child(which), whole);
    const Node* x = op.Child(CUDNN_ATTR_OPERATION_POINTWISE_XDESC);
    return Extent(x != nullptr ? *x : *op.Child(CUDNN_ATTR_OPERATION_REDUCTION_XDESC), which);
  }

  int64_t Length(const Node* lengths, int64_t whole) {
    const auto length =
        lengths == nullptr ? whole : static_cast<int64_t>(Evaluate(*lengths, 1, 1)(0, 0));
    CHECK_LE(length, whole) << "a length is beyond its bucket";
    return length;
  }

  // Where some of a tensor's elements are, for the present sequence and head.
  struct View {
    DType type;
    std::byte* data;
    int64_t row_stride, column_stride;

    int64_t operator()(int64_t i, int64_t j) const { return i * row_stride + j * column_stride; }
  };

  View ViewOf(const Node& tensor, int64_t rows, int64_t columns) const {
    const auto stride = [&](int axis) { return tensor.Value(CUDNN_ATTR_TENSOR_STRIDES, axis); };
    int64_t index = (Dim(tensor, 0) > 1 ? batch_ : 0) * stride(0);
    if (const Node* offsets = tensor.Child(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC))
      index = LoadInteger(TypeOf(*offsets), ViewOf(*offsets, 1, 1).data, 0);
    index += head_ / (heads_ / Dim(tensor, 1)) * stride(1);
    std::byte* first = data_.at(Uid(tensor));
    const int64_t size = SizeOf(TypeOf(tensor));
    const View view{TypeOf(tensor), first + index * size, stride(2), stride(3)};
    CHECK_EQ(reinterpret_cast<uint64_t>(first) % tensor.Value(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT),
             0U);
    CHECK(rows * columns == 0 || world.IsAllocated(reinterpret_cast<uint64_t>(view.data),
                                                   (view(rows - 1, columns - 1) + 1) * size))
        << "tensor " << Uid(tensor);
    return view;
  }

  const Matrix& Evaluate(const Node& tensor, int64_t rows, int64_t columns) {
    rows = std::min(rows, Dim(tensor, 2));
    columns = std::min(columns, Dim(tensor, 3));
    const auto key = std::tuple(Uid(tensor), rows, columns);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    if (scalars_.contains(Uid(tensor))) return known_[key] = {1, 1, {scalars_.at(Uid(tensor))}};
    const DType type = TypeOf(tensor);
    if (!producers_.contains(Uid(tensor))) {
      const View from = ViewOf(tensor, rows, columns);
      return known_[key] = Matrix::Of(rows, columns, [&](int64_t i, int64_t j) {
               return LoadNumber(type, from.data, from(i, j));
             });
    }
    Matrix result = Compute(*producers_.at(Uid(tensor)), rows, columns);
    for (double& value : SizeOf(type) == 2 ? std::span(result.values) : std::span<double>()) {
      std::array<std::byte, 2> rounded = {};
      StoreNumber(type, rounded.data(), 0, value);
      value = LoadNumber(type, rounded.data(), 0);
    }
    return known_[key] = std::move(result);
  }

  Matrix Compute(const Node& op, int64_t rows, int64_t columns) {
    if (const Node* left = op.Child(CUDNN_ATTR_OPERATION_MATMUL_ADESC)) {
      const int64_t depth =
          Length(op.Child(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC), Dim(*left, 3));
      const Matrix &a = Evaluate(*left, rows, depth),
                   &b = Evaluate(*op.Child(CUDNN_ATTR_OPERATION_MATMUL_BDESC), depth, columns);
      Matrix c{rows, columns, std::vector<double>(rows * columns)};
      for (int64_t i = 0; i < rows * depth; ++i) {
        const double factor = a.values[i], *from = &b.values[i % depth * columns];
        double* to = &c.values[i / depth * columns];
        for (int64_t j = 0; j < columns; ++j) to[j] += factor * from[j];
      }
      return c;
    }
    if (const Node* transposed = op.Child(CUDNN_ATTR_OPERATION_RESHAPE_XDESC)) {
      // NOLINTNEXTLINE(readability-suspicious-call-argument)
      const Matrix& x = Evaluate(*transposed, columns, rows);
      return Matrix::Of(rows, columns, [&](int64_t i, int64_t j) { return x(j, i); });
    }
    if (const Node* reduced = op.Child(CUDNN_ATTR_OPERATION_REDUCTION_XDESC)) {
      const Matrix& x = Evaluate(
          *reduced, rows, Extent(*reduced, CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC));
      const bool adds = op.Child(CUDNN_ATTR_OPERATION_REDUCTION_DESC)
                            ->Value<cudnnReduceTensorOp_t>(CUDNN_ATTR_REDUCTION_OPERATOR) ==
                        CUDNN_REDUCE_TENSOR_ADD;
      return Matrix::Of(rows, 1, [&](int64_t i, int64_t) {
        double all = adds ? 0 : -HUGE_VAL;
        for (int64_t j = 0; j < x.columns; ++j)
          all = adds ? all + x(i, j) : std::fmax(all, x(i, j));
        return all;
      });
    }
    const Node& how = *op.Child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    const auto mode = how.Value<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE);
    if (mode == CUDNN_POINTWISE_GEN_INDEX) {
      const bool of_rows = how.Value(CUDNN_ATTR_POINTWISE_AXIS) == 2;
      return Matrix::Of(rows, columns,
                        [&](int64_t i, int64_t j) { return static_cast<double>(of_rows ? i : j); });
    }
    const Matrix& x = Evaluate(*op.Child(CUDNN_ATTR_OPERATION_POINTWISE_XDESC), rows, columns);
    const auto operand = [&](cudnnBackendAttributeName_t name) {
      return op.Child(name) == nullptr ? &x : &Evaluate(*op.Child(name), rows, columns);
    };
    const Matrix *b = operand(CUDNN_ATTR_OPERATION_POINTWISE_BDESC),
                 *t = operand(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
    return Matrix::Of(rows, columns, [&](int64_t i, int64_t j) {
      return Apply(mode, x(i, j), (*b)(i, j), (*t)(i, j));
    });
  }

  std::shared_ptr<const Node> graph_;
  // By the tensors' ids.
  std::map<int64_t, std::byte*> data_;
  std::map<int64_t, double> scalars_;
  std::map<int64_t, const Node*> producers_;
  std::vector<const Node*> outputs_;
  int64_t heads_ = 1;

  int64_t batch_ = 0, head_ = 0;
  std::map<std::tuple<int64_t, int64_t, int64_t>, Matrix>
      known_;  // For those two, by id and extent.
};

}  // namespace

std::function<void()> Interpret(std::shared_ptr<const Node> graph, const Node& pack) {
  return Interpreter(std::move(graph), pack);
}

}  // namespace ringfold::cuda::fake

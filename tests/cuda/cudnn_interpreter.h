// Executes, in float64, a graph that was given to cuDNN's backend API. It knows matrix products,
// pointwise operations, reductions and transposes, and nothing of attention. So all that it
// computes comes from the graph: shapes, strides, offsets, lengths and masks. As on a GPU, 0 times
// NaN is NaN.

#ifndef RINGFOLD_TESTS_CUDA_CUDNN_INTERPRETER_H_
#define RINGFOLD_TESTS_CUDA_CUDNN_INTERPRETER_H_

#include <cudnn.h>

#include <cstddef>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <vector>

namespace ringfold::cuda::fake {

// One of cuDNN's descriptors.
struct Node {
  cudnnBackendDescriptorType_t type;
  std::map<cudnnBackendAttributeName_t, std::vector<std::byte>> values;
  std::map<cudnnBackendAttributeName_t, std::vector<std::shared_ptr<Node>>> children;

  template <typename T = int64_t>
  T Value(cudnnBackendAttributeName_t name, size_t index = 0) const {
    T value{};
    if (const auto found = values.find(name); found != values.end())
      std::memcpy(static_cast<void*>(&value), &found->second.at(index * sizeof(T)), sizeof(T));
    return value;
  }
  // Null if there is none.
  const Node* Child(cudnnBackendAttributeName_t name) const {
    const auto found = children.find(name);
    return found == children.end() ? nullptr : found->second.front().get();
  }
};

// Reads the values that `pack` passes by value now, and returns the work for the device.
std::function<void()> Interpret(std::shared_ptr<const Node> graph, const Node& pack);

}  // namespace ringfold::cuda::fake

#endif  // RINGFOLD_TESTS_CUDA_CUDNN_INTERPRETER_H_

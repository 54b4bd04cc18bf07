// The double of cuDNN's backend API, which the real frontend calls. It has one engine, which takes
// every graph and interprets it on the fake GPU.
//
// $FAKE_CUDNN_FAULT, such as "crash:backward", gives a fault to the graphs that are "backward",
// "softcap" or "forward". The faults are refuse, wrong, illegal, crash and hang.

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <string>

#include "tests/cuda/cudnn_interpreter.h"
#include "tests/cuda/fake_world.h"

struct cudnnContext {
  CUstream stream = nullptr;
};

namespace {

namespace fake = ringfold::cuda::fake;
using fake::Node;

std::atomic<bool> holds_plans, has_held_plan;

std::shared_ptr<Node>& From(const void* descriptor) {
  return *static_cast<std::shared_ptr<Node>*>(const_cast<void*>(descriptor));
}

std::shared_ptr<Node> GraphOfPlan(const Node& plan) {
  return plan.Child(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
      ->Child(CUDNN_ATTR_ENGINECFG_ENGINE)
      ->children.at(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)[0];
}

std::string KindOf(const Node& graph) {
  std::string kind = "forward";
  for (const auto& op : graph.children.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
    if (op->type == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR) return "backward";
    const Node* how = op->Child(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR);
    if (how != nullptr &&
        how->Value<cudnnPointwiseMode_t>(CUDNN_ATTR_POINTWISE_MODE) == CUDNN_POINTWISE_RECIPROCAL)
      kind = "softcap";
  }
  return kind;
}

bool HasFault(const Node& graph, const std::string& fault) {
  const char* wanted = std::getenv("FAKE_CUDNN_FAULT");
  return wanted != nullptr && wanted == fault + ":" + KindOf(graph);
}

// Two bytes for each score of the backward pass, as on Hopper.
int64_t WorkspaceBytes(const Node& graph) {
  for (const auto& op : graph.children.at(CUDNN_ATTR_OPERATIONGRAPH_OPS)) {
    const Node* x = op->Child(CUDNN_ATTR_OPERATION_RESHAPE_XDESC);
    if (x == nullptr || !x->Value<bool>(CUDNN_ATTR_TENSOR_IS_VIRTUAL)) continue;
    int64_t bytes = 2;
    for (int axis = 0; axis < 4; ++axis) bytes *= x->Value(CUDNN_ATTR_TENSOR_DIMENSIONS, axis);
    return bytes;
  }
  return 256;
}

size_t SizeOf(cudnnBackendAttributeType_t type) {
  if (type == CUDNN_TYPE_BOOLEAN || type == CUDNN_TYPE_CHAR) return 1;
  const bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE ||
                       type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE;
  return is_wide ? 8 : 4;
}

}  // namespace

void fake::HoldBackwardPlans(bool holds) {
  holds_plans = holds;
  holds_plans.notify_all();
}

void fake::AwaitHeldPlan() { has_held_plan.wait(false); }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
size_t cudnnGetVersion() { return 91900; }
const char* cudnnGetErrorString(cudnnStatus_t) { return "a fake error"; }
void cudnnGetLastErrorString(char* message, size_t) { *message = 0; }
cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return *handle = new cudnnContext, CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return delete handle, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUDNN_STATUS_SUCCESS;
}
cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  return *stream = handle->stream, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new std::shared_ptr(std::make_shared<Node>(type));
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete &From(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* elements) {
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    for (int64_t i = 0; i < count; ++i)
      From(descriptor)->children[name].push_back(From(static_cast<void* const*>(elements)[i]));
  } else {
    const auto* bytes = static_cast<const std::byte*>(elements);
    From(descriptor)->values[name].assign(bytes, bytes + count * SizeOf(type));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  const Node& node = *From(descriptor);
  if (node.type != CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) return CUDNN_STATUS_SUCCESS;
  if (KindOf(*GraphOfPlan(node)) == "backward" && holds_plans) {
    has_held_plan = true;
    has_held_plan.notify_all();
    holds_plans.wait(true);
  }
  return HasFault(*GraphOfPlan(node), "refuse") ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t most, int64_t* count,
                                       void* elements) {
  const Node& node = *From(descriptor);
  int64_t found = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS && most > 0) {
    const auto engine = std::make_shared<Node>(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    engine->children[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] =
        node.children.at(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    From(*static_cast<void**>(elements))->children[CUDNN_ATTR_ENGINECFG_ENGINE] = {engine};
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    *From(*static_cast<void**>(elements)) = *node.Child(name);
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<int64_t*>(elements) = WorkspaceBytes(*GraphOfPlan(node));
  } else if (name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX ||
             name == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE) {
    *static_cast<int64_t*>(elements) = 0;
  } else if (name == CUDNN_ATTR_ENGINECFG_SHARED_MEMORY_USED) {
    *static_cast<int32_t*>(elements) = 0;
  } else if (name != CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    found = 0;  // No notes, and no knobs.
  }
  if (count != nullptr) *count = found;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t pack) {
  const std::shared_ptr<Node> graph = GraphOfPlan(*From(plan));
  if (HasFault(*graph, "crash")) std::raise(SIGSEGV);
  while (HasFault(*graph, "hang")) pause();
  if (HasFault(*graph, "wrong")) return CUDNN_STATUS_SUCCESS;
  fake::LaunchOnStream(
      handle->stream,
      [graph, work = fake::Interpret(graph, *From(pack)),
       workspace = From(pack)->Value<std::byte*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)] {
        ++fake::world.launched["cudnn"];
        const int64_t bytes = WorkspaceBytes(*graph);
        if (HasFault(*graph, "illegal") ||
            !fake::world.IsAllocated(reinterpret_cast<uint64_t>(workspace), bytes)) {
          fake::world.sticky = CUDA_ERROR_ILLEGAL_ADDRESS;
          return;
        }
        std::fill_n(workspace, bytes, std::byte{0xff});
        work();
        std::fill_n(workspace, bytes, std::byte{0xff});
      });
  return CUDNN_STATUS_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

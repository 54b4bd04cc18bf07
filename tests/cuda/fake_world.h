// The state that the doubles of CUDA and NCCL share.

#ifndef RINGFOLD_TESTS_CUDA_FAKE_WORLD_H_
#define RINGFOLD_TESTS_CUDA_FAKE_WORLD_H_

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string_view>
#include <vector>

#include "tests/cuda/fake_gpus.h"

struct CUevent_st {
  std::shared_ptr<double> time;  // Null until it is recorded, and 0 until it is reached.
  // For an event between processes: how many of its records are yet to be reached.
  std::atomic<int>* unreached = nullptr;
};

struct CUstream_st {
  bool high_priority = false;
  std::deque<std::function<bool()>> queue;  // Each returns whether it is over.
  bool owes_transfer = false;               // NCCL has taken one and not yet queued it.
  ringfold::cuda::fake::Graph* capture = nullptr;
};

namespace ringfold::cuda::fake {

struct World {
  std::mutex mutex;  // Held throughout each call.
  Behaviour behaviour;
  std::mt19937 random;
  std::vector<CUstream> streams;
  std::map<uint64_t, size_t> allocations;
  std::map<std::string, int> launched, calls;
  int64_t host_bytes = 0;
  bool is_capturing = false;
  std::set<std::pair<int, int>> connected_pairs;
  size_t largest_allocation = 0;  // A pool keeps that much.
  int live_objects = 0;
  int idle_polls = 0;
  CUresult sticky = CUDA_SUCCESS;

  bool IsAllocated(uint64_t address, size_t bytes) const {
    const auto after = allocations.upper_bound(address);
    if (after == allocations.begin()) return false;
    const uint64_t end = std::prev(after)->first + std::prev(after)->second;
    // Mappings can adjoin.
    return address + bytes <= end ||
           (address < end && allocations.contains(end) && IsAllocated(end, address + bytes - end));
  }
  bool ShouldFail(std::string_view call) {
    return behaviour.failing_call == call && behaviour.good_calls-- == 0;
  }
};

inline World world;
inline thread_local int current_gpu = -1;

// Makes `body` a driver call that needs a current context.
CUresult Call(std::string_view name, const std::function<void()>& body);
// The same for one that ends an object, and so works after an error too.
CUresult Release(const std::function<void()>& body);
// With a null stream, the work is done at once.
void Queue(CUstream stream, std::function<void()> work);
void AddMappings(DriverApi& api);
void AddSharing(DriverApi& api);
// Gives an event a count that other processes can see.
void ShareEvent(CUevent event);
void UnshareEvent(CUevent event);

}  // namespace ringfold::cuda::fake

#endif  // RINGFOLD_TESTS_CUDA_FAKE_WORLD_H_

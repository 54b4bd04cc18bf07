// The state that the doubles of CUDA and NCCL share.

#ifndef RINGFOLD_TESTS_CUDA_FAKE_WORLD_H_
#define RINGFOLD_TESTS_CUDA_FAKE_WORLD_H_

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string_view>
#include <vector>

#include "tests/cuda/fake_gpus.h"

struct CUstream_st {
  bool high_priority = false;
  std::deque<std::function<bool()>> queue;  // Each returns whether it is over.
  bool owes_transfer = false;               // NCCL has taken one and not yet queued it.
};

namespace ringfold::cuda::fake {

struct World {
  std::mutex mutex;  // Held throughout each call.
  Behaviour behaviour;
  std::mt19937 random;
  std::vector<CUstream> streams;
  std::map<uint64_t, size_t> allocations;
  std::map<std::string, int> launched;
  std::set<std::pair<int, int>> connected_pairs;
  size_t largest_allocation = 0;  // A pool keeps that much.
  int live_objects = 0;
  int idle_polls = 0;
  CUresult sticky = CUDA_SUCCESS;

  bool IsAllocated(uint64_t address, size_t bytes) const {
    const auto after = allocations.upper_bound(address);
    return after != allocations.begin() &&
           address + bytes <= std::prev(after)->first + std::prev(after)->second;
  }
  bool ShouldFail(std::string_view call) {
    return behaviour.failing_call == call && behaviour.good_calls-- == 0;
  }
};

inline World world;

}  // namespace ringfold::cuda::fake

#endif  // RINGFOLD_TESTS_CUDA_FAKE_WORLD_H_

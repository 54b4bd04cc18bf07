#ifndef RINGFOLD_ENGINE_PROBLEM_DROPOUT_H_
#define RINGFOLD_ENGINE_PROBLEM_DROPOUT_H_

#include <cstdint>

#include "engine/base/everywhere.h"

namespace ringfold {

// Whether a weight is dropped is a function of the seed, the sequence, the head and the two global
// positions, and of nothing else. So every strategy, world size and backend drops the same ones,
// forward and backward. docs/requests.md states the function: users may depend on it.
struct Dropout {
  uint64_t seed = 0;
  uint32_t threshold = 0;  // The probability of dropping, times 2^32.
  float boost = 1;         // For the weights that are kept: 1 / (1 - probability).

  static constexpr uint32_t kFirstFactor = 0x85ebca6b, kSecondFactor = 0xc2b2ae35;

  RINGFOLD_EVERYWHERE bool is_on() const { return threshold != 0; }

  // What a query's draws share.
  RINGFOLD_EVERYWHERE uint64_t RowKey(int64_t sequence, int64_t head, int64_t query) const {
    return Mix64(Mix64(Mix64(seed) ^ (sequence << 32 | head)) ^ query);
  }

  RINGFOLD_EVERYWHERE bool Keeps(uint64_t row_key, int64_t key) const {
    const auto low = static_cast<uint32_t>(row_key), high = static_cast<uint32_t>(row_key >> 32);
    return Mix32(Mix32(static_cast<uint32_t>(key) ^ low) + high) >= threshold;
  }

 private:
  // A step of SplitMix64, and the finaliser of MurmurHash3.
  RINGFOLD_EVERYWHERE static uint64_t Mix64(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }
  RINGFOLD_EVERYWHERE static uint32_t Mix32(uint32_t x) {
    x = (x ^ x >> 16) * kFirstFactor;
    x = (x ^ x >> 13) * kSecondFactor;
    return x ^ x >> 16;
  }
};

}  // namespace ringfold

#endif  // RINGFOLD_ENGINE_PROBLEM_DROPOUT_H_

// The emulator's version of kernels/cuda/device/instructions.h.

#ifndef RINGFOLD_TESTS_CUDA_INSTRUCTIONS_H_
#define RINGFOLD_TESTS_CUDA_INSTRUCTIONS_H_

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <source_location>

#include "kernels/cuda/device/params.h"

#define RINGFOLD_DEVICE inline
#define RINGFOLD_UNROLL
#define RINGFOLD_UNROLL_BY(count)
// NOLINTBEGIN(bugprone-macro-parentheses): `Params` is a type.
#define RINGFOLD_KERNEL(name, Params)                                                      \
  static void name(const Params& params);                                                  \
  static const bool name##_is_known = emulator::Register(                                  \
      #name, [](const void* p) { name(*static_cast<const Params*>(p)); }, sizeof(Params)); \
  static void name(const Params& params)
// NOLINTEND(bugprone-macro-parentheses)

namespace ringfold::cuda {
namespace emulator {

bool Register(const char* name, void (*run)(const void*), size_t params_bytes);
// These end the thread on a bad address.
void* Global(Address address, size_t bytes, size_t alignment);
void* Shared(int offset, size_t bytes);
void CopyAsync(int offset, Address from, size_t bytes, bool present);
void WaitForCopyGroups(int left, const std::source_location& site);
void LoadMatrices(int offset, bool transposed, uint32_t* m);
void Mma(Element type, float* c, const uint32_t* a, const uint32_t* b);
uint16_t Round(Element type, float value);
float Widen(Element type, uint16_t bits);

}  // namespace emulator

int ThreadIndex();
uint32_t BlockIndex();
uint32_t BlockCount();
bool AnyInBlock(bool vote);
void SyncBlock(std::source_location site = std::source_location::current());
void SyncWarp(std::source_location site = std::source_location::current());
float ShuffleXor(float value, int lanes);
Address FromLane(Address value, int lane);
void EndCopyGroup();
template <int kLeft>
void WaitForCopyGroups(std::source_location site = std::source_location::current()) {
  emulator::WaitForCopyGroups(kLeft, site);
}
inline void WaitForCopies(std::source_location site = std::source_location::current()) {
  EndCopyGroup();
  WaitForCopyGroups<0>(site);
}

template <typename T>
T Load(Address address) {
  T value;
  std::memcpy(&value, emulator::Global(address, sizeof(T), alignof(T)), sizeof(T));
  return value;
}
template <typename T>
void Store(Address address, T value) {
  std::memcpy(emulator::Global(address, sizeof(T), alignof(T)), &value, sizeof(T));
}

template <typename T = float>
T LoadShared(int offset) {
  T value;
  std::memcpy(&value, emulator::Shared(offset, sizeof(T)), sizeof(T));
  return value;
}
template <typename T>
void StoreShared(int offset, T value) {
  std::memcpy(emulator::Shared(offset, sizeof(T)), &value, sizeof(T));
}

template <int kBytes = 16>
void CopyAsync(int offset, Address from, bool present) {
  emulator::CopyAsync(offset, from, kBytes, present);
}

template <bool kTransposed>
void LoadMatrices(int offset, uint32_t (&m)[4]) {
  emulator::LoadMatrices(offset, kTransposed, m);
}

template <Element kType>
void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  const uint32_t b[] = {b0, b1};
  emulator::Mma(kType, c, a, b);
}

template <Element kType>
uint32_t Pack(float low, float high) {
  return emulator::Round(kType, low) | uint32_t{emulator::Round(kType, high)} << 16;
}

template <Element kType>
float Widen(uint16_t bits) {
  return emulator::Widen(kType, bits);
}

template <Element kType>
uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  return Pack<kType>(Widen<kType>(a) * Widen<kType>(b),
                     Widen<kType>(a >> 16) * Widen<kType>(b >> 16));
}

inline uint32_t BitsOf(float value) { return std::bit_cast<uint32_t>(value); }
inline float FloatOf(uint32_t bits) { return std::bit_cast<float>(bits); }

inline float RoundedProduct(float a, float b) { return a * b; }

inline float FastExp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace ringfold::cuda

#endif  // RINGFOLD_TESTS_CUDA_INSTRUCTIONS_H_

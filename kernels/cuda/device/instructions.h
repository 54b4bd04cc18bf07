// The instructions that the kernels are written in. They are the only code that differs between a
// GPU and the tests' emulator, which defines the same names.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_INSTRUCTIONS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_INSTRUCTIONS_H_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/device/params.h"

#define RINGFOLD_DEVICE __device__ __forceinline__
#define RINGFOLD_PRAGMA(text) _Pragma(#text)
#define RINGFOLD_UNROLL RINGFOLD_PRAGMA(unroll)
#define RINGFOLD_UNROLL_BY(count) RINGFOLD_PRAGMA(unroll count)
#define RINGFOLD_KERNEL(name, Params)                       \
  RINGFOLD_DEVICE void name##_body(const Params& params);   \
  extern "C" __global__ void __launch_bounds__(kThreads, 2) \
      name(const __grid_constant__ Params params) {         \
    FollowEarlierKernels();                                 \
    name##_body(params);                                    \
  }                                                         \
  RINGFOLD_DEVICE void name##_body(const Params& params)

namespace ringfold::cuda {

extern __shared__ __align__(128) unsigned char shared_memory[];

RINGFOLD_DEVICE int ThreadIndex() { return static_cast<int>(threadIdx.x); }
RINGFOLD_DEVICE uint32_t BlockIndex() { return blockIdx.x; }
RINGFOLD_DEVICE uint32_t BlockCount() { return gridDim.x; }
RINGFOLD_DEVICE void SyncBlock() { __syncthreads(); }
// A barrier that also tells whether any thread said so.
RINGFOLD_DEVICE bool AnyInBlock(bool vote) { return __syncthreads_or(vote) != 0; }
RINGFOLD_DEVICE void SyncWarp() { __syncwarp(); }
RINGFOLD_DEVICE float ShuffleXor(float value, int lanes) {
  return __shfl_xor_sync(~0u, value, lanes);
}
RINGFOLD_DEVICE Address FromLane(Address value, int lane) { return __shfl_sync(~0u, value, lane); }

// From sm_90 on, a kernel can be launched to start before the one that precedes it has ended. It
// must call this before it touches memory. Then the next may start in its turn.
RINGFOLD_DEVICE void FollowEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <typename T>
RINGFOLD_DEVICE T Load(Address address) {
  return *reinterpret_cast<const T*>(address);
}
template <typename T>
RINGFOLD_DEVICE void Store(Address address, T value) {
  *reinterpret_cast<T*>(address) = value;
}

// Shared memory is addressed by offsets in bytes.
template <typename T = float>
RINGFOLD_DEVICE T LoadShared(int offset) {
  return *reinterpret_cast<const T*>(shared_memory + offset);
}
template <typename T>
RINGFOLD_DEVICE void StoreShared(int offset, T value) {
  *reinterpret_cast<T*>(shared_memory + offset) = value;
}
RINGFOLD_DEVICE uint32_t SharedAddress(int offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory)) + offset;
}

// Starts to copy 16, 8 or 4 bytes to shared memory. Unless `present`, it reads nothing and fills
// them with zeros.
template <int kBytes = 16>
RINGFOLD_DEVICE void CopyAsync(int offset, Address from, bool present) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(offset)),
                 "l"(from), "r"(present ? 16 : 0)
                 : "memory");
  } else {
    static_assert(kBytes == 4 || kBytes == 8);  // Only 16 bytes can bypass the L1 cache.
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(SharedAddress(offset)),
                 "l"(from), "n"(kBytes), "r"(present ? kBytes : 0)
                 : "memory");
  }
}
// Waits for this thread's copies. Other threads see them after a barrier.
RINGFOLD_DEVICE void WaitForCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
// Makes a group of this thread's copies since the last group, even if there are none.
RINGFOLD_DEVICE void EndCopyGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all its groups but the last kLeft.
template <int kLeft>
RINGFOLD_DEVICE void WaitForCopyGroups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lane 8j + r gives the offset of row r of matrix j.
template <bool kTransposed>
RINGFOLD_DEVICE void LoadMatrices(int offset, uint32_t (&m)[4]) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(SharedAddress(offset))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(SharedAddress(offset))
                 : "memory");
  }
}

// c[16x8] += a[16x16] * b[16x8].
template <Element kType>
RINGFOLD_DEVICE void Mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kType == Element::kFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// Rounds to nearest, ties to even.
template <Element kType>
RINGFOLD_DEVICE uint32_t Pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == Element::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Half by half, with subnormal numbers.
template <Element kType>
RINGFOLD_DEVICE uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  uint32_t pair;
  if constexpr (kType == Element::kFloat16) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  } else {  // sm_80 has no mul for these.
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(0x80008000));
  }
  return pair;
}

template <Element kType>
RINGFOLD_DEVICE float Widen(uint16_t bits) {
  return kType == Element::kFloat16 ? __half2float(__ushort_as_half(bits))
                                    : __uint_as_float(uint32_t{bits} << 16);
}

RINGFOLD_DEVICE uint32_t BitsOf(float value) { return __float_as_uint(value); }
RINGFOLD_DEVICE float FloatOf(uint32_t bits) { return __uint_as_float(bits); }

// A product that is rounded, and never fused into a later sum. A score must equal the largest score
// exactly when it is the largest.
RINGFOLD_DEVICE float RoundedProduct(float a, float b) { return __fmul_rn(a, b); }

// Within 2 units in the last place, and exact at 0 and -inf.
RINGFOLD_DEVICE float FastExp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_INSTRUCTIONS_H_

// Tiles of 16-bit rows in shared memory, and a warp's two kinds of product with them.
//
// Rows are kDim elements wide, with zeros past the head size. Their 16-byte chunks are swizzled by
// the row, so that the eight rows of an ldmatrix fall in different banks.
//
// Products never leave the registers, since the layout of an mma's result is that of the next one's
// left operand. With g = lane / 4 and t = lane % 4, element i of a result is in row g + 8 * (i / 2)
// and column 2t + i % 2.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_TILES_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_TILES_H_

#include "kernels/cuda/device/common.h"

namespace ringfold::cuda {

// A thread's share of 16 * kRowTiles rows by 8 * kColumnTiles columns.
template <int kRowTiles, int kColumnTiles>
using Fragments = float[kRowTiles][kColumnTiles][4];

// From the places that ForEachElement gives to those in the warp's product.
RINGFOLD_DEVICE int FragmentRow(int r) { return 8 * r + Lane() / 4; }
RINGFOLD_DEVICE int FragmentColumn(int offset) { return 2 * (Lane() % 4) + offset; }

// Calls visit(element, which of this thread's rows, offset from its first column).
template <int kRowTiles, int kColumnTiles, typename Visitor>
RINGFOLD_DEVICE void ForEachElement(Fragments<kRowTiles, kColumnTiles>& fragments, Visitor visit) {
  RINGFOLD_UNROLL
  for (int m = 0; m < kRowTiles; ++m) {
    RINGFOLD_UNROLL
    for (int n = 0; n < kColumnTiles; ++n) {
      RINGFOLD_UNROLL
      for (int i = 0; i < 4; ++i) visit(fragments[m][n][i], 2 * m + i / 2, 8 * n + i % 2);
    }
  }
}

// Over the four lanes that hold a row.
RINGFOLD_DEVICE float RowMax(float value) {
  value = fmaxf(value, ShuffleXor(value, 1));
  return fmaxf(value, ShuffleXor(value, 2));
}

// Makes the left operand of an mma from the columns 16 * step on of a result.
template <Element kType, int kColumnTiles>
RINGFOLD_DEVICE void RoundWeights(const float (&weights)[kColumnTiles][4], int step,
                                  uint32_t (&rounded)[4]) {
  RINGFOLD_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float (&tile)[4] = weights[2 * step + i / 2];
    rounded[i] = Pack<kType>(tile[i % 2 * 2], tile[i % 2 * 2 + 1]);
  }
}

template <Element kType, int kDim>
class Tiles {
 public:
  static constexpr int kRowBytes = 2 * kDim;
  static constexpr int kSumTiles = kDim / 8;  // Of a warp's weighted sums, 8 elements each.

  // Starts to load evenly spaced rows of `size` elements. Absent rows become zeros.
  template <int kRows, typename IsPresent>
  static RINGFOLD_DEVICE void Fetch(int buffer, Address first_row, int64_t stride, int size,
                                    IsPresent is_present) {
    Address from = first_row + ThreadIndex() / kChunks * stride + 16 * Chunk();
    ForEachChunk<kRows>([&](int row, int offset) {
      const bool present = 8 * Chunk() < size && is_present(row);
      CopyAsync(buffer + offset, present ? from : first_row, present);
      from += kRowsPerPass * stride;
    });
  }

  // The same for rows that lie anywhere. The first must be present.
  template <int kRows, typename AddressOf, typename IsPresent>
  static RINGFOLD_DEVICE void FetchScattered(int buffer, AddressOf address_of, int size,
                                             IsPresent is_present) {
    ForEachChunk<kRows>([&](int row, int offset) {
      const bool present = 8 * Chunk() < size && is_present(row);
      CopyAsync(buffer + offset, present ? address_of(row) + 16 * Chunk() : address_of(0), present);
    });
  }

  // The same for keys or values, which are in 8 bits if `to_scale` is not 0. A chunk's place then
  // gets its codes, and the word that holds its scale, until WidenCodes.
  template <int kRows, typename AddressOf, typename IsPresent>
  static RINGFOLD_DEVICE void FetchStored(int buffer, AddressOf address_of, int size, int to_scale,
                                          IsPresent is_present) {
    ForEachChunk<kRows, kSomeUnrolled>([&](int row, int offset) {
      const bool present = 8 * Chunk() < size && is_present(row);
      const Address from = address_of(present ? row : 0);
      const int chunk = present ? Chunk() : 0;
      if (to_scale == 0) return CopyAsync(buffer + offset, from + 16 * chunk, present);
      CopyAsync<8>(buffer + offset, from + 8 * chunk, present);
      CopyAsync<4>(buffer + offset + 8, from + to_scale / 4 * 4, present);
    });
  }

  // For what this thread fetched. Nothing is rounded.
  template <int kRows>
  static RINGFOLD_DEVICE void WidenCodes(int buffer, int to_scale) {
    ForEachChunk<kRows, kSomeUnrolled>([&](int, int offset) {
      const auto stored = LoadShared<Bundle<uint32_t, 4>>(buffer + offset);
      const auto scale = static_cast<uint8_t>(stored.at[2] >> to_scale % 4 * 8);
      const auto element = [&](int i) {
        return DecodeFloat8(static_cast<uint8_t>(stored.at[i / 4] >> i % 4 * 8), scale);
      };
      Bundle<uint32_t, 4> chunk;
      RINGFOLD_UNROLL
      for (int i = 0; i < 4; ++i) chunk.at[i] = Pack<kType>(element(2 * i), element(2 * i + 1));
      StoreShared(buffer + offset, chunk);
    });
  }

  // Zeroes the infinities and NaNs among what this thread fetched. Returns whether there were any.
  template <int kRows>
  static RINGFOLD_DEVICE bool ClearNonFinite(int buffer) {
    bool found = false;
    ForEachChunk<kRows>([&](int, int offset) {
      auto chunk = LoadShared<Bundle<uint32_t, 4>>(buffer + offset);
      uint32_t any = 0;
      RINGFOLD_UNROLL
      for (const uint32_t pair : chunk.at) any |= AtLeast(pair, kInfinity<kType>);
      if (any == 0) return;
      found = true;
      RINGFOLD_UNROLL
      for (uint32_t& pair : chunk.at) pair = FiniteOf<kType>(pair);
      StoreShared(buffer + offset, chunk);
    });
    return found;
  }

  // Turns what this thread fetched into its MarksOf.
  template <int kRows>
  static RINGFOLD_DEVICE void MarkNonFinite(int buffer, bool negative) {
    ForEachChunk<kRows>([&](int, int offset) {
      auto chunk = LoadShared<Bundle<uint32_t, 4>>(buffer + offset);
      RINGFOLD_UNROLL
      for (uint32_t& pair : chunk.at) pair = MarksOf<kType>(pair, negative);
      StoreShared(buffer + offset, chunk);
    });
  }

  // dots += the tile `left`, from its row `first`, times the transpose of the tile `right`.
  template <int kRowTiles, int kColumnTiles>
  static RINGFOLD_DEVICE void MultiplyRows(int left, int first, int right,
                                           Fragments<kRowTiles, kColumnTiles>& dots) {
    const int lane = Lane();
    RINGFOLD_UNROLL
    for (int d = 0; d < kDim / 16; ++d) {
      uint32_t rows[kRowTiles][4];
      RINGFOLD_UNROLL
      for (int m = 0; m < kRowTiles; ++m)
        LoadMatrices<false>(left + Moved(Swizzled(first + lane % 16, lane / 16), m, d), rows[m]);
      RINGFOLD_UNROLL
      for (int n = 0; n < kColumnTiles / 2; ++n) {
        uint32_t columns[4];
        LoadMatrices<false>(right + Moved(Swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2), n, d),
                            columns);
        RINGFOLD_UNROLL
        for (int m = 0; m < kRowTiles; ++m) {
          Mma<kType>(dots[m][2 * n], rows[m], columns[0], columns[1]);
          Mma<kType>(dots[m][2 * n + 1], rows[m], columns[2], columns[3]);
        }
      }
    }
  }

  // sums += the weights, rounded, times the tile `right`, which may begin 64 elements into its rows
  // or a multiple of that.
  template <int kRowTiles, int kColumnTiles, int kCount>
  static RINGFOLD_DEVICE void AddWeightedRows(const Fragments<kRowTiles, kColumnTiles>& weights,
                                              int right, Fragments<kRowTiles, kCount>& sums) {
    const int lane = Lane();
    RINGFOLD_UNROLL
    for (int j = 0; j < kColumnTiles / 2; ++j) {
      uint32_t rounded[kRowTiles][4];
      RINGFOLD_UNROLL
      for (int m = 0; m < kRowTiles; ++m) RoundWeights<kType>(weights[m], j, rounded[m]);
      RINGFOLD_UNROLL
      for (int n = 0; n < kCount / 2; ++n) {
        uint32_t rows[4];
        LoadMatrices<true>(right + Moved(Swizzled(lane % 16, lane / 16), j, n), rows);
        RINGFOLD_UNROLL
        for (int m = 0; m < kRowTiles; ++m) {
          Mma<kType>(sums[m][2 * n], rounded[m], rows[0], rows[1]);
          Mma<kType>(sums[m][2 * n + 1], rounded[m], rows[2], rows[3]);
        }
      }
    }
  }

 private:
  static constexpr int kChunks = kDim / 8, kRowsPerPass = kThreads / kChunks;
  static constexpr int kSomeUnrolled = 2;  // More chunks at a time would spill registers.
  static_assert(kChunks % 8 == 0 && kThreads % kChunks == 0);

  static RINGFOLD_DEVICE int Chunk() { return ThreadIndex() % kChunks; }
  static RINGFOLD_DEVICE int Swizzled(int row, int chunk) {
    return row * kRowBytes + (chunk ^ (row & 7)) * 16;
  }
  // The place `tile` times 16 rows below a swizzled one, and `step` times 16 elements to its right.
  // Written like this, all of a loop's addresses are constants away from four registers.
  static RINGFOLD_DEVICE int Moved(int swizzled, int tile, int step) {
    return (swizzled ^ (step % 4 * 32)) + step / 4 * 128 + tile * 16 * kRowBytes;
  }

  // Calls visit(row, offset in the tile) for this thread's chunks.
  template <int kRows, int kUnrolled = kRows, typename Visitor>
  static RINGFOLD_DEVICE void ForEachChunk(Visitor visit) {
    static_assert(kRows % kRowsPerPass == 0);
    const int first = ThreadIndex() / kChunks;
    RINGFOLD_UNROLL_BY(kUnrolled)
    for (int below = 0; below < kRows; below += kRowsPerPass) {
      // The swizzle repeats every eight rows.
      visit(first + below, Swizzled(first + below % 8, Chunk()) + below / 8 * 8 * kRowBytes);
    }
  }
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_TENSOR_CORE_TILES_H_

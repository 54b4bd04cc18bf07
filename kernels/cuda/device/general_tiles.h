// The general kernels' two kinds of product, in float32 arithmetic, for any type and head size.
//
// A block keeps 16 rows, and each warp works on four of them. Columns come 32 at a time, and pass
// through shared memory in slices of 64 dimensions. For a dot product a lane holds one column, and
// for a weighted sum every 32nd dimension.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_TILES_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_TILES_H_

#include "kernels/cuda/device/common.h"

namespace ringfold::cuda {

// `address_of` gives the address of a row or a column, or 0 for one of zeros. A `Type` is what
// LoadElement takes.
class GeneralTiles {
  using Shape = GeneralShape;
  static constexpr int kSliceDims = Shape::kSliceDims;

 public:
  static constexpr int kRows = Shape::kRowsPerWarp;
  // Element [r][i] is dimension 32 i + lane of the warp's row r.
  using Sums = float[kRows][Shape::kMaxDim / kWarpSize];

  static RINGFOLD_DEVICE int RowOf(int r) { return Warp() * kRows + r; }

  // There is room for two operands in a backward kernel, and otherwise for one.
  template <typename AddressOf>
  static RINGFOLD_DEVICE void LoadRows(int operand, Element type, int size, AddressOf address_of) {
    for (int r = 0; r < kRows; ++r) {
      const Address row = address_of(RowOf(r));
      for (int d = Lane(); d < size; d += kWarpSize)
        StoreShared<float>(RowAt(operand, r, d), row != 0 ? LoadElement(type, row, d) : 0);
    }
  }

  template <typename Type, typename AddressOf>
  static RINGFOLD_DEVICE void MultiplyRows(int operand, Type type, int size, AddressOf address_of,
                                           float (&dots)[kRows]) {
    for (int d = 0; d < size; d += kSliceDims) {
      LoadSlice(type, d, size, address_of);
      for (int i = 0; i < Min(kSliceDims, size - d); ++i) {
        const float element = LoadShared(SliceAt(Lane(), i));
        RINGFOLD_UNROLL
        for (int r = 0; r < kRows; ++r) dots[r] += LoadShared(RowAt(operand, r, d + i)) * element;
      }
    }
  }

  // `weights` are of this lane's column. A weight of 0 hides its column, whatever that holds.
  template <typename Type, typename AddressOf>
  static RINGFOLD_DEVICE void AddWeightedRows(const float (&weights)[kRows], Type type, int size,
                                              AddressOf address_of, Sums& sums) {
    static_assert(kSliceDims == 2 * kWarpSize);
    RINGFOLD_UNROLL
    for (int r = 0; r < kRows; ++r) StoreShared(WeightAt(r, Lane()), weights[r]);
    RINGFOLD_UNROLL
    for (int slice = 0; slice < Shape::kMaxDim / kSliceDims; ++slice) {
      if (slice * kSliceDims >= size) continue;
      LoadSlice(type, slice * kSliceDims, size, address_of);
      float terms[kRows][2] = {};  // Apart from `sums`, so that rounding errors grow slowly.
      RINGFOLD_UNROLL_BY(4)
      for (int j = 0; j < Shape::kColumns; ++j) {
        const float low = LoadShared(SliceAt(j, Lane())),
                    high = LoadShared(SliceAt(j, Lane() + kWarpSize));
        RINGFOLD_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const float weight = LoadShared(WeightAt(r, j));
          if (weight == 0) continue;
          terms[r][0] += weight * low;
          terms[r][1] += weight * high;
        }
      }
      RINGFOLD_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sums[r][2 * slice] += terms[r][0];
        sums[r][2 * slice + 1] += terms[r][1];
      }
    }
  }

  // Calls visit(offset in a row of floats, sum) for this lane's share of row r.
  template <typename Visitor>
  static RINGFOLD_DEVICE void ForEachSum(const Sums& sums, int r, int size, Visitor visit) {
    RINGFOLD_UNROLL
    for (int i = 0; i < Shape::kMaxDim / kWarpSize; ++i) {
      if (const int d = i * kWarpSize + Lane(); d < size) visit(d * sizeof(float), sums[r][i]);
    }
  }

 private:
  // Offsets in shared memory. A slice's rows have an odd length, so that a column meets every bank.
  static RINGFOLD_DEVICE int SliceAt(int column, int d) {
    return 4 * (column * (kSliceDims + 1) + d);
  }
  static RINGFOLD_DEVICE int WeightAt(int r, int column) {
    return SliceAt(Shape::kColumns, RowOf(r) * Shape::kColumns + column);
  }
  static RINGFOLD_DEVICE int RowAt(int operand, int r, int d) {
    return SliceAt(Shape::kColumns, Shape::kRows * Shape::kColumns +
                                        (operand * Shape::kRows + RowOf(r)) * Shape::kMaxDim + d);
  }

  // Its barriers also order the rows and the weights.
  template <typename Type, typename AddressOf>
  static RINGFOLD_DEVICE void LoadSlice(Type type, int first_dim, int size, AddressOf address_of) {
    SyncBlock();  // Every warp is done with the last slice.
    const int d = ThreadIndex() % kSliceDims;
    RINGFOLD_UNROLL_BY(4)
    for (int j = ThreadIndex() / kSliceDims; j < Shape::kColumns; j += kThreads / kSliceDims) {
      const Address column = first_dim + d < size ? address_of(j) : 0;
      StoreShared<float>(SliceAt(j, d), column != 0 ? LoadElement(type, column, first_dim + d) : 0);
    }
    SyncBlock();  // The slice is here.
  }
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_GENERAL_TILES_H_

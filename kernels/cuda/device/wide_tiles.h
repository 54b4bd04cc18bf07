// Tiles for heads whose sums do not fit in one warp's registers, such as latent attention's.
//
// A tile is *panels* of 64 elements, which the warps take in turn. All have the same 16 rows and
// the same columns. Each gathers the weighted sums of its own panels, and the four partial dot
// products meet in shared memory.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_WIDE_TILES_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_WIDE_TILES_H_

#include "kernels/cuda/device/tensor_core_tiles.h"

namespace ringfold::cuda {

// As Tiles, for a left tile of 16 rows and right tiles of kColumns. `size` is that of the rows.
template <Element kType, int kColumns>
class WideTiles {
  using Panel = Tiles<kType, 64>;
  static constexpr int kPanels = kWideDim / 64, kWarpPanels = (kPanels + kWarps - 1) / kWarps;
  using Dots = Fragments<1, kColumns / 8>;

 public:
  static constexpr int kRowBytes = 2 * kWideDim;
  static constexpr int kSumTiles = 8 * kWarpPanels;
  static RINGFOLD_DEVICE int SumColumn(int tile) {
    return 64 * (tile / 8 * kWarps + Warp()) + tile % 8 * 8;
  }

  template <int kRows, typename IsPresent>
  static RINGFOLD_DEVICE void Fetch(int buffer, Address first_row, int64_t stride, int size,
                                    IsPresent is_present) {
    // A thread has the same rows in every panel.
    constexpr int kRowsPerPass = kThreads / 8;
    uint32_t present = 0;
    RINGFOLD_UNROLL
    for (int pass = 0; pass < kRows / kRowsPerPass; ++pass)
      present |= is_present(pass * kRowsPerPass + ThreadIndex() / 8) ? 1U << pass : 0;
    ForEachPanel<kRows>(buffer, size, [&](int panel, int first) {
      Panel::template Fetch<kRows>(
          panel, first_row + 2 * first, stride, size - first,
          [&](int row) { return (present >> row / kRowsPerPass & 1) != 0; });
    });
  }

  template <int kRows, typename AddressOf, typename IsPresent>
  static RINGFOLD_DEVICE void FetchScattered(int buffer, AddressOf address_of, int size,
                                             IsPresent is_present) {
    ForEachPanel<kRows>(buffer, size, [&](int panel, int first) {
      Panel::template FetchScattered<kRows>(
          panel, [&](int row) { return address_of(row) + 2 * first; }, size - first, is_present);
    });
  }

  template <int kRows, typename AddressOf, typename IsPresent>
  static RINGFOLD_DEVICE void FetchStored(int buffer, AddressOf address_of, int size, int to_scale,
                                          IsPresent is_present) {
    ForEachPanel<kRows>(buffer, size, [&](int panel, int first) {
      const int skipped = to_scale == 0 ? 2 * first : first;
      Panel::template FetchStored<kRows>(
          panel, [&](int row) { return address_of(row) + skipped; }, size - first,
          to_scale == 0 ? 0 : to_scale - skipped, is_present);
    });
  }

  template <int kRows>
  static RINGFOLD_DEVICE void WidenCodes(int buffer, int size, int to_scale) {
    ForEachPanel<kRows>(buffer, size, [&](int panel, int) {
      Panel::template WidenCodes<kRows>(panel, size, to_scale);
    });
  }

  template <int kRows>
  static RINGFOLD_DEVICE bool ClearNonFinite(int buffer, int size) {
    bool found = false;
    ForEachPanel<kRows>(buffer, size, [&](int panel, int) {
      found |= Panel::template ClearNonFinite<kRows>(panel);
    });
    return found;
  }

  template <int kRows>
  static RINGFOLD_DEVICE void MarkNonFinite(int buffer, bool negative) {
    ForEachPanel<kRows>(buffer, kWideDim, [&](int panel, int) {
      Panel::template MarkNonFinite<kRows>(panel, negative);
    });
  }

  // Leaves this warp's part of the dot products in `parts`. After a barrier, GatherDots sums them.
  static RINGFOLD_DEVICE void ScatterDots(int left, int right, int size, int parts) {
    Dots dots = {};
    for (int panel = Warp(); 64 * panel < size; panel += kWarps)
      Panel::MultiplyRows(PanelAt<16>(left, panel), 0, PanelAt<kColumns>(right, panel), dots);
    RINGFOLD_UNROLL
    for (int n = 0; n < kColumns / 8; ++n) {
      const float (&d)[4] = dots[0][n];
      StoreShared(PartAt(parts, Warp(), n), Bundle<float, 4>{{d[0], d[1], d[2], d[3]}});
    }
  }
  static RINGFOLD_DEVICE void GatherDots(int parts, Dots& dots) {
    RINGFOLD_UNROLL
    for (int i = 0; i < kWarps * kColumns / 8; ++i) {
      const auto part = LoadShared<Bundle<float, 4>>(PartAt(parts, i % kWarps, i / kWarps));
      RINGFOLD_UNROLL
      for (int j = 0; j < 4; ++j) dots[0][i / kWarps][j] += part.at[j];
    }
  }

  static RINGFOLD_DEVICE void AddWeightedRows(const Dots& weights, int right, int size,
                                              Fragments<1, kSumTiles>& sums) {
    RINGFOLD_UNROLL
    for (int i = 0; i < kWarpPanels; ++i) {
      if (const int panel = i * kWarps + Warp(); 64 * panel < size)
        Panel::AddWeightedRows(weights, PanelAt<kColumns>(right, panel), sums, 8 * i);
    }
  }

 private:
  template <int kRows>
  static RINGFOLD_DEVICE int PanelAt(int buffer, int panel) {
    return buffer + panel * kRows * Panel::kRowBytes;
  }
  static RINGFOLD_DEVICE int PartAt(int parts, int warp, int tile) {
    return parts + 16 * ((warp * kColumns / 8 + tile) * kWarpSize + Lane());
  }

  // Calls visit(the panel's offset, its first element).
  template <int kRows, typename Visitor>
  static RINGFOLD_DEVICE void ForEachPanel(int buffer, int size, Visitor visit) {
    for (int panel = 0; 64 * panel < size; ++panel)
      visit(PanelAt<kRows>(buffer, panel), 64 * panel);
  }
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_WIDE_TILES_H_

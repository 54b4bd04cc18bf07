// One warp's stream of keys and values, when decoding.
//
// They pass through the warp's own slots of shared memory just as they are stored, so that as many
// bytes as possible are on their way, and no warp waits for another. Codes of 8 bits are widened in
// registers. A latent key is its own value, and so is fetched once.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_KEY_RING_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_KEY_RING_H_

#include "kernels/cuda/device/query_tile.h"

namespace ringfold::cuda {

template <Element kType, typename Shape>
class KeyRing {
  static constexpr bool kIsFloat8 = Shape::kIsFloat8, kIsHalf = kType == Element::kFloat16;
  static constexpr int kKeys = Shape::kKeys, kSlots = Shape::kSlots;
  static constexpr int kRowBytes = Shape::kWarpDim * Shape::kElementBytes;
  static constexpr int kScales = kKeys * Shape::kPitch;  // In a slot: a word for each key.
  // Larger scales leave a power of two over, for which the 16-bit factor has no room.
  static constexpr int kLargestScale = 142;
  // A code's bits, moved to a bfloat16's places, are a number smaller than in a float16 by this.
  static constexpr int kExponentGap = kIsHalf ? 0 : 112;

 public:
  // The right operands of the mmas for 16 columns: for each 8 keys, two *halves* of the columns.
  using Operands = uint32_t[kKeys / 8][2];

  static constexpr int kStep = Shape::kDividesHead ? kKeys : kWarps * kKeys;
  static RINGFOLD_DEVICE int FirstKey() { return Shape::kDividesHead ? 0 : Warp() * kKeys; }
  // This warp's next keys.
  static RINGFOLD_DEVICE int After(const QueryTile<false>& tile, int key) {
    return tile.NextSeen(key - FirstKey() + kStep, kStep) + FirstKey();
  }
  static RINGFOLD_DEVICE int FirstColumn() {
    return Shape::kDividesHead ? Warp() * Shape::kWarpDim : 0;
  }
  // Which of the 16 columns is the i-th of a half. In 8 bits, the halves are the even and the odd.
  static RINGFOLD_DEVICE int ColumnOf(int half, int i) {
    return kIsFloat8 ? 2 * i + half : 8 * half + i;
  }

  // Starts on the tile's present patch. The slots are used in turn, from the one after `slot` on.
  RINGFOLD_DEVICE KeyRing(const AttendParams& params, const QueryTile<false>& tile, int slot)
      : params_(params),
        tile_(tile),
        finder_(tile.Finder()),
        key_(tile.band().begin + FirstKey()),
        slot_(slot) {
    // Addresses that the block table holds are those of allocations, which are aligned.
    const Address all =
        finder_.keys | finder_.values | params.strides.k.token | params.strides.v.token |
        params.head_dim | params.value_dim |
        (params.paging.first_page > 0 ? 0 : params.key_page_stride | params.value_page_stride);
    is_aligned_ = !kIsFloat8 || all % 16 == 0;
    RINGFOLD_UNROLL_BY(1)
    for (int ahead = 1; ahead < kSlots; ++ahead) Fetch((slot + ahead) % kSlots);
  }

  RINGFOLD_DEVICE int slot() const { return slot_; }

  // Moves on to the next keys, or to their values.
  RINGFOLD_DEVICE void Advance(bool to_values) {
    if (to_values && params_.format.is_latent) return;
    WaitForCopyGroups<kSlots - 2>();
    SyncWarp();  // The next slot is here, and every lane is done with this one.
    Fetch(slot_);
    slot_ = slot_ + 1 == kSlots ? 0 : slot_ + 1;
  }

  // For the keys: a lane gets two columns of one key in each register. In 8 bits, the products with
  // these are yet to be multiplied by KeyFactor.
  RINGFOLD_DEVICE void ReadKeys(int step, Operands& keys) const {
    Read</*kTransposed=*/false>(step, keys);
    if constexpr (kIsFloat8 && !kIsHalf) {
      constexpr uint32_t kGap = (127 + kExponentGap) * 0x800080;
      RINGFOLD_UNROLL
      for (int i = 0; i < kKeys / 4; ++i)
        keys[i / 2][i % 2] = MultiplyPairs<kType>(keys[i / 2][i % 2], kGap);
    }
  }
  RINGFOLD_DEVICE float KeyFactor(int key) const { return float8::FactorOf(ScaleOf(key, false)); }

  // The scales of the values that a lane reads. The factors go with the codes, and the rest with
  // the weights. Nothing is rounded, and only a rest can be infinite.
  struct ValueScales {
    uint32_t factors[kKeys / 8];
    float rests[kKeys / 8][2];
  };
  RINGFOLD_DEVICE ValueScales ReadValueScales() const {
    ValueScales scales;
    RINGFOLD_UNROLL
    for (int j = 0; kIsFloat8 && j < kKeys / 8; ++j) {
      float factors[2];
      RINGFOLD_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int scale = ScaleOf(8 * j + 2 * (Lane() % 4) + i, true),
                  part = Min(scale, int{kLargestScale});
        factors[i] = FloatOf((part + kExponentGap) << 23);
        scales.rests[j][i] = FloatOf((scale == 255 ? scale : 127 + scale - part) << 23);
      }
      scales.factors[j] = Pack<kType>(factors[0], factors[1]);
    }
    return scales;
  }
  // For the values: a lane gets one column of two keys in each register.
  RINGFOLD_DEVICE void ReadValues(int step, const ValueScales& scales, Operands& values) const {
    Read</*kTransposed=*/true>(step, values);
    RINGFOLD_UNROLL
    for (int i = 0; kIsFloat8 && i < kKeys / 4; ++i)
      values[i / 2][i % 2] = MultiplyPairs<kType>(values[i / 2][i % 2], scales.factors[i / 2]);
  }

 private:
  static RINGFOLD_DEVICE int SlotAt(int slot) {
    return Shape::kDotBytes + (Warp() * kSlots + slot) * Shape::kSlotBytes;
  }
  RINGFOLD_DEVICE int ToScale(bool is_value) const {
    return is_value ? value_to_scale_ : key_to_scale_;
  }
  RINGFOLD_DEVICE uint8_t ScaleOf(int key, bool is_value) const {
    return LoadShared<uint8_t>(SlotAt(slot_) + kScales + 4 * key + (ToScale(is_value) & 3));
  }

  template <bool kTransposed>
  RINGFOLD_DEVICE void Read(int step, Operands& operands) const {
    const int lane = Lane(), key = kIsFloat8 ? lane : lane % 8 + lane / 16 * 8;
    const int first = SlotAt(slot_) + key * Shape::kPitch + (kIsFloat8 ? 0 : lane / 8 % 2 * 16);
    uint32_t m[4];
    LoadMatrices<kTransposed>(first + step * 16 * Shape::kElementBytes, m);
    RINGFOLD_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (kIsFloat8) {
        operands[i][0] = OddCodes(m[i] << 8);
        operands[i][1] = OddCodes(m[i]);
      } else {
        operands[i / 2][i % 2] = m[i];
      }
    }
  }

  // Moves the bits of the second and the fourth byte to where kType has them.
  static RINGFOLD_DEVICE uint32_t OddCodes(uint32_t codes) {
    return (codes & 0x80008000) | (codes & 0x7f007f00) >> (kIsHalf ? 1 : 4);
  }

  // Each lane finds one key. Past the patch's end, a group has no copies.
  RINGFOLD_DEVICE void Fetch(int slot) {
    if (key_ < tile_.band().end) {
      const bool is_value = owes_values_;
      const int key = key_ + Lane() % kKeys;
      const Address own = tile_.IsPresent(key) ? finder_.Find(key, is_value) : 0;
      const int bytes = (is_value ? params_.value_dim : params_.head_dim) * Shape::kElementBytes;
      if (!kIsFloat8 || is_aligned_) {
        CopyRows<16>(SlotAt(slot), own, bytes);
      } else {
        CopyRows<8>(SlotAt(slot), own, bytes);
      }
      if constexpr (kIsFloat8)
        CopyAsync<4>(SlotAt(slot) + kScales + 4 * Lane(), own + (ToScale(is_value) & ~3), own != 0);
      owes_values_ = !is_value && !params_.format.is_latent;
      if (!owes_values_) key_ = After(tile_, key_);
    }
    EndCopyGroup();
  }

  // Eight lanes take a row. An absent one, and what lies past a row's `bytes`, become zeros.
  template <int kUnit>
  static RINGFOLD_DEVICE void CopyRows(int to, Address own, int bytes) {
    const int first = Lane() % 8 * kUnit, skipped = FirstColumn() * Shape::kElementBytes + first;
    to += Lane() / 8 * Shape::kPitch + first;
    RINGFOLD_UNROLL_BY(2)
    for (int key = 0; key < kKeys; key += 4) {
      const Address row = FromLane(own, key + Lane() / 8);
      const int left = row == 0 ? 0 : bytes - skipped;
      RINGFOLD_UNROLL
      for (int at = 0; at < kRowBytes; at += 8 * kUnit) {
        if (at + 8 * kUnit <= kRowBytes || at + first < kRowBytes)
          CopyAsync<kUnit>(to + key * Shape::kPitch + at, row + skipped + at, at < left);
      }
    }
  }

  const AttendParams& params_;
  const QueryTile<false>& tile_;
  const KeyFinder finder_;
  const int key_to_scale_ = tile_.ToScale(false), value_to_scale_ = tile_.ToScale(true);
  bool is_aligned_;
  int key_;  // The next to fetch.
  bool owes_values_ = false;
  int slot_;  // The one that is being read.
};

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_KEY_RING_H_

// The kernels that stream rows: the merges, the copy that packs and unpacks an all-to-all, and the
// one that loads a program's table.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_ROWS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_ROWS_H_

#include "engine/problem/bias.h"
#include "kernels/cuda/device/common.h"

namespace ringfold::cuda {

// One warp merges one row. It reads and writes each element once, however many sides there are.
class RowMerge {
 public:
  RINGFOLD_DEVICE RowMerge(const MergeParams& params, int64_t row)
      : params_(params),
        row_(row),
        token_(row / params.heads),
        head_(static_cast<int>(row - token_ * params.heads)) {}

  RINGFOLD_DEVICE void Run() {
    const Address lse = params_.lse + row_ * sizeof(float);
    const auto own = Load<float>(lse);
    const float offset =
        params_.biases == 0 || own == kNegativeInfinity
            ? 0
            : Load<RowBias>(params_.biases + row_ / params_.rows_per_bias * sizeof(RowBias))
                  .offset();
    const float logit =
        params_.sinks != 0 ? Load<float>(params_.sinks + head_ * sizeof(float)) : kNegativeInfinity;
    const float sink = fminf(logit - offset, FLT_MAX);
    top_ = fmaxf(own, sink);
    ForEachSide([&](Address, Element, float side) { top_ = fmaxf(top_, side); });
    top_ = SafeTop(top_);
    float total = expf(own - top_) + expf(sink - top_);
    ForEachSide([&](Address, Element, float side) { total += expf(side - top_); });

    const float inverse = total == 0 ? 0 : 1 / total;
    params_.dim % 4 == 0 ? WriteOut<4>(own, inverse) : WriteOut<1>(own, inverse);
    SyncWarp();  // Every lane has read the lse.
    const float whole = top_ == sink ? logit + logf(total) : (top_ + logf(total)) + offset;
    if (Lane() == 0) Store(lse, Rebased(whole, params_.lse_scale));
  }

 private:
  // Calls visit(out, type, natural-log lse) for each partial result in which the row is not empty.
  template <typename Visitor>
  RINGFOLD_DEVICE void ForEachSide(Visitor visit) const {
    for (int i = 0; i < params_.partial_count; ++i) {
      const auto partial = Load<Partial>(params_.partials + i * sizeof(Partial));
      if (token_ < partial.first_token || token_ >= partial.first_token + partial.tokens) continue;
      const int64_t row = row_ - partial.first_token * params_.heads;
      const auto lse = Load<float>(partial.lse + row * sizeof(float));
      if (!IsInfinite(lse))
        visit(partial.out + row * params_.dim * BytesOf(partial.dtype), partial.dtype,
              RoundedProduct(lse, partial.lse_unit));
    }
  }

  template <int kCount>
  RINGFOLD_DEVICE void WriteOut(float own, float inverse) const {
    const Address state = params_.out + row_ * params_.dim * sizeof(float);
    for (int64_t d = Lane() * kCount; d < params_.dim; d += kWarpSize * kCount) {
      Bundle<float, kCount> sum = {};
      const auto add = [&](Address out, Element type, float lse) {
        const float weight = expf(lse - top_) * inverse;
        const Bundle<float, kCount> side = LoadFloats<kCount>(type, out + d * BytesOf(type));
        RINGFOLD_UNROLL
        for (int i = 0; i < kCount; ++i) sum.at[i] += weight * side.at[i];
      };
      if (own != kNegativeInfinity) add(state, Element::kFloat32, own);
      ForEachSide(add);
      if (params_.result == 0) {
        Store(state + d * sizeof(float), sum);
      } else {
        StoreFloats(params_.result_dtype,
                    params_.result + (row_ * params_.dim + d) * BytesOf(params_.result_dtype), sum);
      }
    }
  }

  const MergeParams& params_;
  const int64_t row_, token_;
  const int head_;
  float top_ = 0;
};

RINGFOLD_DEVICE void MergeRows(const MergeParams& params) {
  const int64_t row = RowOfWarp();
  if (row < params.tokens * params.heads) RowMerge(params, row).Run();
}

template <typename Word>
RINGFOLD_DEVICE void CopyWords(const RowCopy& copy) {
  const int64_t first = (BlockIndex() - copy.first_block) * kCopyWordsPerBlock;
  const int64_t first_row = first / copy.row_words;
  const int skipped = static_cast<int>(first - first_row * copy.row_words);
  const int count = static_cast<int>(Min<int64_t>(kCopyWordsPerBlock, copy.words - first));
  const int64_t first_token = first_row / copy.heads;
  const int first_head = static_cast<int>(first_row - first_token * copy.heads);
  const auto place = [&](int i, Address base, Strides strides) {
    const int row = first_head + (skipped + i) / copy.row_words;
    return base + (first_token + row / copy.heads) * strides.token +
           row % copy.heads * strides.head + (skipped + i) % copy.row_words * sizeof(Word);
  };
  // All the loads first, so that they are in flight together.
  Word words[kCopyWordsPerBlock / kThreads] = {};
  RINGFOLD_UNROLL
  for (int n = 0; n < kCopyWordsPerBlock / kThreads; ++n) {
    if (const int i = n * kThreads + ThreadIndex(); i < count)
      words[n] = Load<Word>(place(i, copy.from, copy.from_strides));
  }
  RINGFOLD_UNROLL
  for (int n = 0; n < kCopyWordsPerBlock / kThreads; ++n) {
    if (const int i = n * kThreads + ThreadIndex(); i < count)
      Store(place(i, copy.to, copy.to_strides), words[n]);
  }
}

// All of a step's copies, for every peer and tensor, in one launch.
RINGFOLD_DEVICE void CopyRows(const CopyParams& params) {
  const auto copy =
      Load<RowCopy>(FindRecord<RowCopy>(params.copies, params.copy_count, BlockIndex()));
  if (copy.word_bytes == 16) return CopyWords<Bundle<uint32_t, 4>>(copy);
  if (copy.word_bytes == 4) return CopyWords<uint32_t>(copy);
  CopyWords<uint16_t>(copy);
}

RINGFOLD_DEVICE void LoadTable(const TableParams& params) {
  const int64_t index = int64_t{BlockIndex()} * kThreads + ThreadIndex();
  if (index >= params.words) return;
  const auto word = Load<Address>(params.from + index * sizeof(Address));
  Store(params.to + index * sizeof(Address),
        Load<uint8_t>(params.marks + index) != 0 ? params.regions.Resolve(word) : word);
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_ROWS_H_

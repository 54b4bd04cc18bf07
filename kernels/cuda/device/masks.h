// Reads the mask tensors, and surveys a floating one as engine/problem/bias.h describes.

#ifndef RINGFOLD_KERNELS_CUDA_DEVICE_MASKS_H_
#define RINGFOLD_KERNELS_CUDA_DEVICE_MASKS_H_

#include "engine/problem/bias.h"
#include "kernels/cuda/device/sparse.h"

namespace ringfold::cuda {

// `key_mask` is 0 if there is none.
RINGFOLD_DEVICE bool IsMaskedKey(Address key_mask, int64_t key) {
  return key_mask != 0 && (Load<uint8_t>(key_mask + (key >> 3)) >> (key & 7) & 1) == 0;
}

// An element of a floating mask.
RINGFOLD_DEVICE float LoadBias(Element type, Address address) {
  return type == Element::kFloat64 ? Saturated(Load<double>(address))
                                   : LoadFloats<1>(type, address).at[0];
}

// What BiasGroup::Survey works on. The lanes share a scan, and the first keeps the results.
struct SurveyRows {
  const SurveyParams& params;
  const SurveyRun& run;
  Address mask, biases;
  int query, head;  // The first counts from the run's.

  RINGFOLD_DEVICE RowBias Scan(int64_t begin, int64_t end) const {
    RowBias all;
    const SparseParams& sparse = params.sparse;
    const Picks picks{sparse.indices + 4 * (run.first_query + query) * sparse.width, sparse.width,
                      run.key_in_sequence};
    if (sparse.indices != 0) {
      begin = picks.Find(static_cast<int>(begin));
      end = picks.Find(static_cast<int>(end));
    }
    for (auto i = static_cast<int>(begin + Lane()); i < end; i += kWarpSize) {
      const int key = sparse.indices != 0 ? picks.At(i) : i;
      if (IsMaskedKey(params.key_mask, run.first_key + key) ||
          IsOffBlocks(sparse, run.sequence, head, run.query_in_sequence + query,
                      run.key_in_sequence + key))
        continue;
      const int64_t stride = params.mask_key_stride;
      all.Join({stride == 0 ? 0 : LoadBias(params.mask_dtype, mask + key * stride), 1});
    }
    const float top = WarpMax(all.top);
    return {top, static_cast<int32_t>(WarpSum(all.top == top ? static_cast<float>(all.ties) : 0))};
  }

  RINGFOLD_DEVICE float OwnBias(int64_t i) const {
    return params.mask_key_stride == 0 ? LoadBias(params.mask_dtype, mask + i * params.mask.token)
                                       : 0;
  }

  RINGFOLD_DEVICE RowBias Get(int64_t i) const {
    return Lane() == 0 ? Load<RowBias>(biases + i * params.biases.token) : RowBias();
  }
  RINGFOLD_DEVICE void Set(int64_t i, RowBias bias) const {
    if (Lane() == 0) Store(biases + i * params.biases.token, bias);
  }
};

RINGFOLD_DEVICE void SurveyBiases(const SurveyParams& params) {
  if (RowOfWarp() >= params.rows) return;
  const int64_t index = RowOfWarp() / params.heads, head = RowOfWarp() % params.heads;
  const auto run = Load<SurveyRun>(FindRecord<SurveyRun>(params.runs, params.run_count, index));
  const int64_t query = (index - run.first_group) * run.group_size;
  const auto row = [&](Address first, Strides strides) {
    return first + query * strides.token + head * strides.head;
  };
  const BiasGroup group{Min(run.group_size, run.queries - query), run.keys, run.lowest + query,
                        run.highest + query};
  group.Survey(SurveyRows{params, run, row(run.mask, params.mask), row(run.biases, params.biases),
                          static_cast<int>(query), params.first_head + static_cast<int>(head)});
}

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_DEVICE_MASKS_H_

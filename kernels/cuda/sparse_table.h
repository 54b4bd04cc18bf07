#ifndef RINGFOLD_KERNELS_CUDA_SPARSE_TABLE_H_
#define RINGFOLD_KERNELS_CUDA_SPARSE_TABLE_H_

#include "engine/problem/problem.h"
#include "kernels/cuda/table.h"

namespace ringfold::cuda {

// Adds a problem's Sparsity to a table, if it has one.
SparseParams AddSparsity(const Problem& problem, Table& table);

}  // namespace ringfold::cuda

#endif  // RINGFOLD_KERNELS_CUDA_SPARSE_TABLE_H_

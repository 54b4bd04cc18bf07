#ifndef RINGFOLD_ENGINE_BASE_EVERYWHERE_H_
#define RINGFOLD_ENGINE_BASE_EVERYWHERE_H_

// Marks a function that CUDA kernels call too.
#ifdef __CUDACC__
#define RINGFOLD_EVERYWHERE __host__ __device__
#else
#define RINGFOLD_EVERYWHERE
#endif

#endif  // RINGFOLD_ENGINE_BASE_EVERYWHERE_H_

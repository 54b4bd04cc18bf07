#ifndef RINGFOLD_KERNELS_CPU_AMX_H_
#define RINGFOLD_KERNELS_CPU_AMX_H_

namespace ringfold::cpu {

// Whether the processor has AMX for bfloat16, and Linux lets this process use it. The first call
// asks for that, for good and for every thread. Signal stacks must then hold 8 KiB more, and Linux
// refuses if one already in place does not.
bool HasAmx();

}  // namespace ringfold::cpu

#endif  // RINGFOLD_KERNELS_CPU_AMX_H_

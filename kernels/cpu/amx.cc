#include "kernels/cpu/amx.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace ringfold::cpu {

bool HasAmx() {
#ifdef __x86_64__
  static const bool has_amx = [] {
    constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
    // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which headers before Linux 5.16 lack.
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
           (edx & kBf16AndTiles) == kBf16AndTiles &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return has_amx;
#else
  return false;
#endif
}

}  // namespace ringfold::cpu

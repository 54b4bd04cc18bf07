// What our binaries take from GCC 14's runtime, and GCC 11's lacks. The runtime wheel holds it as a
// library. cxx_runtime.py says why.

#include <cxxabi.h>

#include <exception>
#include <ios>
#include <string>

// Before GCC 13 the runtime leaves it to its users to construct std::cout and the other streams.
static const std::ios_base::Init kStreams;

template void std::string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);

extern "C" {

// An exception has reached the end of a noexcept function.
[[noreturn]] void __cxa_call_terminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);  // So that the message can name it.
  std::terminate();
}

#ifdef __x86_64__
double __extendhfdf2(_Float16 half) {
  const volatile float single = half;  // Otherwise the two conversions become a call to itself.
  return single;
}
#endif
}

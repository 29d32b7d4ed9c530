// What a generated kernel needs to compile as C++ for the host.
#include <math.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static

struct Coordinate { unsigned x; };
extern "C" {
Coordinate blockIdx, threadIdx;
void (*__syncthreads)();
}

inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }

inline double erfinv(double y) {
  if (!(fabs(y) < 1)) return fabs(y) == 1 ? y * INFINITY : NAN;
  double low = 0, high = 6;
  for (int step = 0; step < 80; step++) (erf((low + high) / 2) < fabs(y) ? low : high) = (low + high) / 2;
  return copysign(low, y);
}
inline float erfinvf(float y) { return erfinv(y); }

// Calls a kernel with arguments as cuLaunchKernel takes them.
template <class... Parameters> void call(void (*kernel)(Parameters...), void** arguments) {
  struct Call { Call(decltype(kernel) kernel, Parameters... values) { kernel(values...); } };
  // Braces evaluate in order.
  Call{kernel, *(Parameters*)*arguments++...};
}

template <class... Parameters> int count(void (*)(Parameters...)) { return sizeof...(Parameters); }

#define EXPORT(kernel) \
  extern "C" { \
  void call_##kernel(void** arguments) { call(kernel, arguments); } \
  int count_##kernel = count(kernel); \
  }

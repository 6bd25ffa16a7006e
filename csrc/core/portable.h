// Helpers for code that is compiled for the GPU and for several CPU instruction sets.
#pragma once

#include <cstdint>

// Always inlined, so that the linker cannot hand an AVX copy to code that runs without AVX.
#ifdef __CUDACC__
#define TS_INLINE __host__ __device__ __forceinline__
#else
#define TS_INLINE inline __attribute__((always_inline))
#endif

namespace ts {

constexpr float kInf = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");
constexpr float kLog2e = 1.4426950408889634f;

// To two units in the last place.
TS_INLINE float quick_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

TS_INLINE float quick_log(float x) {
#ifdef __CUDA_ARCH__
  return __logf(x);
#else
  return __builtin_logf(x);
#endif
}

TS_INLINE float quick_exp(float x) {
#ifdef __CUDA_ARCH__
  return __expf(x);
#else
  return __builtin_expf(x);
#endif
}

template <class T>
TS_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
TS_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
TS_INLINE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}
template <class T, class U>
TS_INLINE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}
template <class T, class U>
TS_INLINE constexpr T round_up(T a, U b) {
  return ceil_div(a, b) * b;
}

}  // namespace ts

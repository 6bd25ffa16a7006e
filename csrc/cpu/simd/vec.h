// One vector of floats, as wide as the instruction set this file is compiled for, and its maths.
#pragma once

#ifdef __FMA__
#include <immintrin.h>
#endif

#include <utility>

#include "core/portable.h"

namespace ts::cpu {
// The calling thread's scratch memory, 64-byte aligned and valid until it asks again.
float* scratch(int64_t floats);
}  // namespace ts::cpu

namespace ts::cpu::TS_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));

TS_INLINE Vec splat(float x) { return x - Vec{}; }

TS_INLINE Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

TS_INLINE void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

// Fused wherever it can be. Left to itself, the compiler fuses some loops and not others.
TS_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

template <int... kLane>
TS_INLINE Vec lane_numbers(std::integer_sequence<int, kLane...>) {
  return Vec{float(kLane)...};
}
TS_INLINE Vec lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

// a[kFirst], b[kFirst], a[kFirst + 1], ...
template <int kFirst, int... kLane>
TS_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return Vec{(kLane % 2 ? b[kFirst + kLane / 2] : a[kFirst + kLane / 2])...};
}

TS_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> kAll{};
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec mixed[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kLanes / 2], kAll);
      mixed[2 * i + 1] = interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], kAll);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// Ignores a NaN in `x`. The NaN still reaches the row's sum through exp.
TS_INLINE Vec running_max(Vec most, Vec x) { return x > most ? x : most; }

TS_INLINE float max_of(Vec v) {
  float most = v[0];
  for (int i = 1; i < kLanes; ++i) most = greater(most, v[i]);
  return most;
}

TS_INLINE float sum_of(Vec v) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &v, sizeof v);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] += quads[i];
  return (quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3]);
}

// e^x = power * (1 + fraction), for -87 <= x <= 0.
struct Exponential {
  Vec power, fraction;
};

TS_INLINE Exponential split_exp(Vec x) {
  constexpr float kRounder = 12582912.f + 127;  // leaves the biased exponent in the low bits
  const Vec rounded = x * kLog2e + kRounder, n = rounded - kRounder;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = r * (1.f / 5040) + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
  return {Vec(Bits(rounded) << 23), series * r * r + r};
}

// For x <= 0. Exactly 0 at -inf, and NaN at NaN.
TS_INLINE Vec exp(Vec x) {
  const Exponential e = split_exp(x);
  return x < -87.f ? Vec{} : e.power * e.fraction + e.power;
}

// cap * tanh(x / cap), through e^y - 1 so that small scores keep their precision.
TS_INLINE Vec soft_cap(Vec x, float cap) {
  const Vec y = (x < 0.f ? x : -x) / cap * 2.f;
  const Exponential e = split_exp(y < -40.f ? splat(-40.f) : y);
  const Vec less_one = e.power * e.fraction + (e.power - 1.f);
  const Vec negative = less_one / (less_one + 2.f) * cap;
  return x < 0.f ? negative : -negative;
}

}  // namespace ts::cpu::TS_ISA

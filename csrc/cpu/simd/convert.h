// Moves a strided row of any floating-point type to and from contiguous floats.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "core/dtype.h"

namespace ts::cpu::TS_ISA {

template <class To, class From>
TS_INLINE To bits_as(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

TS_INLINE float from_half(uint16_t h) {
  const uint32_t sign = uint32_t(h & 0x8000) << 16, rest = h & 0x7FFF;
  const float magnitude = rest >= 0x7C00  ? bits_as<float>(0x7F800000 | rest << 13)
                          : rest < 0x0400 ? float(rest) * 0x1p-24f
                                          : bits_as<float>((rest << 13) + (112 << 23));
  return bits_as<float>(sign | bits_as<uint32_t>(magnitude));
}

TS_INLINE uint16_t to_half(float x) {
  const uint32_t bits = bits_as<uint32_t>(x), sign = bits >> 16 & 0x8000, rest = bits & 0x7FFFFFFF;
  if (rest >= 0x47800000) return sign | (rest > 0x7F800000 ? 0x7E00 : 0x7C00);
  // Adding 0.5 rounds to a multiple of 2^-24, the step between subnormal halves.
  if (rest < 0x38800000) return sign | (bits_as<uint32_t>(bits_as<float>(rest) + 0.5f) & 0x7FF);
  return sign | (rest - (112 << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
}

TS_INLINE float from_bfloat(uint16_t h) { return bits_as<float>(uint32_t(h) << 16); }

TS_INLINE uint16_t to_bfloat(float x) {
  const uint32_t bits = bits_as<uint32_t>(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Calls visit(i, element) along a row. The contiguous case is its own loop so that it vectorises.
template <class Element, class Byte, class Visit>
TS_INLINE void for_each(Byte* row, int64_t stride, int64_t begin, int64_t end, Visit visit) {
  if (stride == sizeof(Element)) {
    for (int64_t i = begin; i < end; ++i) visit(i, reinterpret_cast<Element*>(row)[i]);
  } else {
    for (int64_t i = begin; i < end; ++i) visit(i, *reinterpret_cast<Element*>(row + i * stride));
  }
}

inline void read_row(float* __restrict to, const char* row, int dtype, int64_t stride, int64_t n) {
  int64_t done = 0;
  switch (dtype) {
    case TS_FLOAT32:
      return for_each<const float>(row, stride, 0, n, [=](int64_t i, float x) { to[i] = x; });
    case TS_FLOAT64:
      return for_each<const double>(row, stride, 0, n,
                                    [=](int64_t i, double x) { to[i] = float(x); });
    case TS_BFLOAT16:
      return for_each<const uint16_t>(row, stride, 0, n,
                                      [=](int64_t i, uint16_t x) { to[i] = from_bfloat(x); });
    default:
#ifdef __F16C__
      for (; stride == 2 && done + 8 <= n; done += 8) {
        const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(row + 2 * done));
        _mm256_storeu_ps(to + done, _mm256_cvtph_ps(halves));
      }
#endif
      return for_each<const uint16_t>(row, stride, done, n,
                                      [=](int64_t i, uint16_t x) { to[i] = from_half(x); });
  }
}

inline void write_row(char* row, int dtype, int64_t stride, const float* __restrict from,
                      int64_t n) {
  int64_t done = 0;
  switch (dtype) {
    case TS_FLOAT32:
      return for_each<float>(row, stride, 0, n, [=](int64_t i, float& x) { x = from[i]; });
    case TS_BFLOAT16:
      return for_each<uint16_t>(row, stride, 0, n,
                                [=](int64_t i, uint16_t& x) { x = to_bfloat(from[i]); });
    default:
#ifdef __F16C__
      for (; stride == 2 && done + 8 <= n; done += 8) {
        const __m128i halves =
            _mm256_cvtps_ph(_mm256_loadu_ps(from + done), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128(reinterpret_cast<__m128i*>(row + 2 * done), halves);
      }
#endif
      return for_each<uint16_t>(row, stride, done, n,
                                [=](int64_t i, uint16_t& x) { x = to_half(from[i]); });
  }
}

}  // namespace ts::cpu::TS_ISA

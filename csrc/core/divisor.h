// Division of a non-negative number by a fixed one, as a multiply and a shift.
#pragma once

#include "core/portable.h"

namespace ts {

struct Divisor {
  int64_t value = 1;
  uint64_t multiplier = 1;
  uint32_t short_multiplier = 1;
  int shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor) {
    while ((uint64_t{1} << shift) < uint64_t(divisor)) ++shift;
    const unsigned __int128 excess = (uint64_t{1} << shift) - uint64_t(divisor);
    multiplier = uint64_t((excess << 64) / uint64_t(divisor)) + 1;
    short_multiplier = uint32_t((multiplier - 1) >> 32) + 1;
  }

  TS_INLINE int64_t quotient(int64_t n) const {
#ifdef __CUDA_ARCH__
    return (__umul64hi(n, multiplier) + n) >> shift;
#else
    return (uint64_t(static_cast<unsigned __int128>(n) * multiplier >> 64) + n) >> shift;
#endif
  }

  TS_INLINE int quotient(int n) const {
    return (uint32_t(uint64_t{uint32_t(n)} * short_multiplier >> 32) + uint32_t(n)) >> shift;
  }
};

}  // namespace ts

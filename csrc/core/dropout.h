// Dropout decisions as a pure function of a seed and an element's flat index, so that the backward
// pass draws them again and no mask is stored. One Philox4x32-10 block (Salmon et al., 2011)
// decides eight neighbouring elements, 16 bits each.
#pragma once

#include "core/portable.h"

namespace ts {

struct Dropout {
  static constexpr int kGroup = 8;
  const uint64_t* seed = nullptr;  // null for no dropout
  uint32_t threshold = 0;          // a 16-bit draw below this drops the element
  float gain = 1.f;

  // factors[i] becomes 0 or `gain` for element group * kGroup + i.
  TS_INLINE void draw(uint64_t key, uint64_t group, float (&factors)[kGroup]) const {
    uint32_t c[4] = {uint32_t(group), uint32_t(group >> 32), 0, 0};
    uint32_t k0 = uint32_t(key), k1 = uint32_t(key >> 32);
    for (int round = 0; round < 10; ++round) {
      const uint64_t a = uint64_t{0xD2511F53} * c[0], b = uint64_t{0xCD9E8D57} * c[2];
      c[0] = uint32_t(b >> 32) ^ c[1] ^ k0;
      c[1] = uint32_t(b);
      c[2] = uint32_t(a >> 32) ^ c[3] ^ k1;
      c[3] = uint32_t(a);
      k0 += 0x9E3779B9;
      k1 += 0xBB67AE85;
    }
    for (int i = 0; i < kGroup; ++i) {
      factors[i] = (c[i / 2] >> (i % 2 * 16) & 0xFFFF) < threshold ? 0.f : gain;
    }
  }
};

}  // namespace ts

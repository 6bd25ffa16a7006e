// Dropout decisions as a pure function of a seed and an element's place, so that the backward pass
// draws them again and no mask is stored. One Philox4x32-7 block (Salmon et al., 2011) decides
// eight elements, 16 bits each. The seed is half of its counter, so that its keys are constants.
#pragma once

#include "core/portable.h"

namespace ts {

struct Dropout {
  static constexpr int kGroup = 8;
  const uint64_t* seed = nullptr;  // null for no dropout
  uint32_t threshold = 0;          // a 16-bit draw below this drops the element
  float gain = 1.f;

  struct Draws {
    uint32_t words[kGroup / 2];
  };

  static TS_INLINE Draws draws(uint64_t stream, uint32_t low, uint32_t high) {
    uint32_t c[4] = {low, high, uint32_t(stream), uint32_t(stream >> 32)};
    for (uint32_t round = 0; round < 7; ++round) {
      const uint64_t a = uint64_t{0xD2511F53} * c[0], b = uint64_t{0xCD9E8D57} * c[2];
      c[0] = uint32_t(b >> 32) ^ c[1] ^ round * 0x9E3779B9;
      c[1] = uint32_t(b);
      c[2] = uint32_t(a >> 32) ^ c[3] ^ round * 0xBB67AE85;
      c[3] = uint32_t(a);
    }
    return {{c[0], c[1], c[2], c[3]}};
  }

  TS_INLINE bool keeps(uint32_t word, bool high_half) const {
    return (high_half ? word >> 16 : word & 0xFFFF) >= threshold;
  }

  // Softmax: factors[i] becomes 0 or `gain` for the element at flat index group * kGroup + i.
  TS_INLINE void draw(uint64_t group, float (&factors)[kGroup]) const {
    const Draws drawn = draws(*seed, uint32_t(group), uint32_t(group >> 32));
    for (int i = 0; i < kGroup; ++i) factors[i] = keeps(drawn.words[i / 2], i % 2) ? gain : 0.f;
  }

  // Attention: each head of each sequence is a stream of its own. A draw covers what one lane of
  // the tensor cores holds of a 16x16 block of weights: two queries 8 apart, and two pairs of keys
  // 8 apart. This is the draw that covers the given weight.
  template <class Index>
  static TS_INLINE Draws draws_for(uint64_t stream, Index query, Index key) {
    return draws(stream, uint32_t((key >> 4) * 4 + (key & 7) / 2),
                 uint32_t((query >> 4) * 8 + (query & 7)));
  }

  TS_INLINE bool keeps(const Draws& drawn, int query, int key) const {
    const uint32_t* const w = drawn.words;
    return keeps(key & 8 ? (query & 8 ? w[3] : w[2]) : (query & 8 ? w[1] : w[0]), key & 1);
  }

  TS_INLINE bool keeps(uint64_t stream, int64_t query, int64_t key) const {
    return keeps(draws_for(stream, query, key), int(query), int(key));
  }
};

}  // namespace ts

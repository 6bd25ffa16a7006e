// A padding mask with one bit per key, from which a kernel sees at once which tiles to skip.
#pragma once

#include "cuda/launch.h"
#include "cuda/ptx.cuh"

namespace ts::cuda {

// One sequence's keys.
struct KeyBits {
  const uint64_t* words;  // null keeps every key

  TS_DEVICE KeyBits(const KeyMask& mask, int b)
      : words(mask.words ? mask.words + b * mask.stride : nullptr) {}

  // The bits of kCount keys, which start on a multiple of kCount and before the last key.
  template <int kCount>
  TS_DEVICE uint64_t from(unsigned key) const {
    if (!words) return kAll<kCount>;
    const uint64_t word = __ldg(words + key / 64);
    return kCount == 64 ? word : word >> key % 64 & kAll<kCount>;
  }

  // The first tile from `key` on that keeps any key, or one at or past `end`.
  template <int kTile>
  TS_DEVICE int next_tile(int key, int end) const {
    // The vote tells the compiler that all lanes agree, which keeps `key` out of their registers.
    while (words && key < end && !__any_sync(kFullWarp, from<kTile>(key) != 0)) key += kTile;
    return key;
  }

  template <int kCount>
  static constexpr uint64_t kAll = ~uint64_t{0} >> (64 - kCount);
};

}  // namespace ts::cuda

// A padding mask with one bit per key, from which a kernel sees at once which tiles to skip.
#pragma once

#include "cuda/attention/common/scores.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

// Bit j % 64 of words[b * stride + j / 64] keeps key j. Null unless the mask is a padding mask.
struct KeyMask {
  const uint64_t* words;
  int64_t stride;
};
KeyMask pack_key_mask(const AttentionProblem& p, const Launcher& launch);

// One sequence's keys.
struct KeyBits {
  const uint64_t* words;  // null keeps every key

  TS_DEVICE KeyBits(const KeyMask& mask, int b)
      : words(mask.words ? mask.words + b * mask.stride : nullptr) {}

  // The bits of up to 64 keys, which start on a multiple of kCount within a tile that exists.
  template <int kCount>
  TS_DEVICE uint64_t from(unsigned key) const {
    if (!words) return kAll<kCount>;
    const uint64_t word = __ldg(words + key / 64);
    return kCount == 64 ? word : word >> key % 64 & kAll<kCount>;
  }

  // The vote tells the compiler that all lanes agree, which keeps `key` out of their registers.
  template <int kTile>
  TS_DEVICE bool keeps_any(int key) const {
    const uint64_t bits =
        kTile > 64 ? from<64>(key) | from<64>(key + 64) : from<lesser(kTile, 64)>(key);
    return __any_sync(kFullWarp, bits != 0);
  }

  // The first tile from `key` on that keeps any key, or one at or past `end`.
  template <int kTile>
  TS_DEVICE int next_tile(int key, int end) const {
    while (words && key < end && !keeps_any<kTile>(key)) key += kTile;
    return key;
  }

  // Applies the mask to scores whose columns are the keys from `key` on.
  template <class T, int kBlocks, int kWidth>
  TS_DEVICE void hide(Scores<T, kBlocks, kWidth>& scores, int key) const {
    if (!words) return;
    constexpr int kRun = lesser(kWidth, 64);
#pragma unroll
    for (int first = 0; first < kWidth; first += kRun) {
      const uint64_t bits = from<kRun>(key + first);
      if (__any_sync(kFullWarp, bits != kAll<kRun>)) scores.keep_columns(bits, first);
    }
  }

  template <int kCount>
  static constexpr uint64_t kAll = ~uint64_t{0} >> (64 - kCount);
};

}  // namespace ts::cuda

// A dense mask in blocks of 64 x 64, from which a kernel sees which tiles to skip and masks the
// others with one load for each 32 scores.
#pragma once

#include "cuda/attention/common/scores.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

constexpr int kMaskBlock = 64;

// Rows are queries, or keys for a kernel that owns those. Strides count blocks, and are 0 where
// the mask repeats. A row of blocks is padded to a multiple of four.
struct MaskBlocks {
  // For each block, a word for each thread of a warpgroup: bit 16 * r + i keeps its score (r, i).
  uint32_t* words;
  uint8_t* keeps_any;  // for each block; null unless the mask is dense
  int64_t batch, head;
  int down, across;

  // The first block of the row of blocks that holds `row`.
  TS_DEVICE int64_t start(int b, int h, int row) const {
    return b * batch + h * head + int64_t{row / kMaskBlock} * down;
  }

  // Whether a tile keeps any score, for any of `heads` heads from that of `start` on.
  template <int kTile>
  TS_DEVICE bool is_visible(int64_t start, int heads, int column) const {
    const uint8_t* flag = keeps_any + start + column / kMaskBlock * across;
    int any = 0;
#pragma unroll 1
    do {
      any |= kTile > kMaskBlock ? __ldg(flag) | __ldg(flag + across) : __ldg(flag);
      flag += head;
    } while (head != 0 && --heads > 0);
    return any;
  }

  // The same for four blocks, a byte each, from a multiple of four on.
  TS_DEVICE uint32_t four_flags(int64_t start, int heads, int column) const {
    const uint8_t* const flags = keeps_any + start + column / kMaskBlock * across;
    const auto read = [&](int h) {
      const uint8_t* const at = flags + h * head;
      return across ? __ldg(reinterpret_cast<const uint32_t*>(at)) : __ldg(at) * 0x01010101u;
    };
    uint32_t any = read(0);
#pragma unroll 1
    for (int h = 1; head != 0 && h < heads; ++h) any |= read(h);
    return any;
  }

  // One head's first visible tile from `column` on, or one at or past `end`. A warp tries 32 at a
  // time.
  template <int kTile>
  TS_DEVICE int next_tile(int64_t start, int column, int end) const {
#pragma unroll 1
    for (; column < end; column += 32 * kTile) {
      const int mine = column + lane_id() * kTile;
      const unsigned visible =
          __ballot_sync(kFullWarp, mine < end && is_visible<kTile>(start, 1, mine));
      if (visible) return column + (__ffs(visible) - 1) * kTile;
    }
    return column;
  }
};

struct MaskSummary {
  MaskBlocks by_queries, by_keys;
};

// One launch, or none if the mask is not dense.
MaskSummary summarise_mask(const AttentionProblem& p, bool by_keys_too, const Launcher& launch);

// A thread's bits for 16 rows of a warp's scores.
template <int kWidth>
class MaskWords {
 public:
  MaskWords() = default;

  // Starts loading them, if they are `wanted`.
  TS_DEVICE MaskWords(const MaskBlocks& mask, const Patch& at, bool wanted) {
    if (!wanted) return;
    const int64_t block = mask.start(at.b, at.head, at.row) + at.column / kMaskBlock * mask.across;
    const uint32_t* const first = mask.words + block * 128 + at.row % kMaskBlock * 2 + lane_id();
#pragma unroll
    for (int n = 0; n < kWords; ++n) words_[n] = load_now(first + n * mask.across * 128);
    if (kWidth < kMaskBlock) words_[0] >>= at.column % kMaskBlock / 4;
  }

  template <class Scores>
  TS_DEVICE void hide(Scores& scores) const {
    static_assert(Scores::kRows == 2);
    if (__all_sync(kFullWarp, (words_[0] & words_[kWords - 1]) == ~0u)) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < Scores::kColumns; ++i)
        scores(r, i) = words_[i / 16] & 1u << (16 * r + i % 16) ? scores(r, i) : -kInf;
    }
  }

 private:
  static constexpr int kWords = ceil_div(kWidth, kMaskBlock);
  uint32_t words_[kWords] = {};
};

}  // namespace ts::cuda

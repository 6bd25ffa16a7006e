// Panels (panels.cuh) of 8-bit and 4-bit weights, which are read as the standard file stores them.
//
// The tensor cores multiply the whole numbers, which every type holds exactly, and a block's sums
// are then scaled in float32. A byte pair or quadruple of columns counts as one element for
// ldmatrix, so a lane gets two depths of neighbouring columns in one word, and masks part them.
#pragma once

#include "cuda/layers/panels.cuh"
#include "cuda/primitives/small_integers.cuh"

namespace ts::cuda {

template <class T, int kBits, bool kHead>
struct QuantisedPanel {
  static constexpr bool kIsHead = kHead;
  static constexpr int kSlices = 2, kMostRows = 32;
  static constexpr int kDepth = kSlices * kSliceBytes / sizeof(T),
                       kBlocks = kDepth / TS_WEIGHT_BLOCK;
  static constexpr int kScalesAt = kDepth * kPanelColumns * kBits / 8,
                       kZerosAt = kScalesAt + kBlocks * kPanelColumns * sizeof(T),
                       kBytes = kZerosAt + (kBits == 4 ? 128 : 0);
  static TS_INLINE constexpr int stages_for(int rows) {
    return rows <= 8 ? (kBits == 4 ? 6 : 4) : (rows <= 16 ? 3 : 2) + (kBits == 4);
  }

#if __CUDA_ARCH__ >= 800
  TS_DEVICE QuantisedPanel(const Weight& weight, int depth, int width, int column)
      : weight_(weight),
        values_(weight.values, depth, width, column, weight.columns),
        scales_(weight.scales, depth / TS_WEIGHT_BLOCK, ceil_div(width, TS_WEIGHT_BLOCK), column,
                weight.columns),
        zeros_(weight.zeros, depth / TS_WEIGHT_BLOCK, ceil_div(width, TS_WEIGHT_BLOCK), column,
               weight.columns) {}

  TS_DEVICE void fetch(uint32_t panel, int panels, uint64_t policy) {
    values_.template fetch<kHead>(panel, panels, weight_.values, policy);
    scales_.template fetch<kHead>(panel + kScalesAt, panels, weight_.scales, policy);
    if (kBits == 4) zeros_.template fetch<false>(panel + kZerosAt, panels, weight_.zeros, policy);
  }

  static TS_DEVICE void prefetch_row(const Weight& weight, int row) {
    prefetch(weight.values.row(row), weight.columns / 8 * kBits);
    if (row % TS_WEIGHT_BLOCK) return;
    prefetch(weight.scales.row(row / TS_WEIGHT_BLOCK), weight.columns * sizeof(T));
    if (kBits == 4) prefetch(weight.zeros.row(row / TS_WEIGHT_BLOCK), weight.columns / 2);
  }

  static TS_DEVICE int column(bool is_second) {
    const int warp = warp_in_panel(), group = lane_id() / 4;
    if (kHead) return 16 * warp + group + 8 * is_second;
    return is_second +
           (kBits == 8 ? 16 * warp + 2 * group : warp / 2 * 32 + 4 * group + warp % 2 * 2);
  }

  template <int kEights, class PlaceOf>
  static TS_DEVICE void multiply(float (&sums)[kEights][4], uint32_t panel, PlaceOf place_of) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t pairs[2][4];  // two left operands, 16 deep
      load(pairs, panel, block);
      const float2 scales = scales_of(panel, block);
      constexpr int kBlockBytes = TS_WEIGHT_BLOCK * sizeof(T);
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
        float run[4] = {};
        if constexpr (kIsFloat32<T>) {
          add_float32(run, pairs, [&](int byte) {
            return place_of(8 * n + lane_id() / 4, block * kBlockBytes + byte);
          });
        } else {
          uint32_t right[4];
          load_matrices(right,
                        place_of(8 * n + lane_id() % 8, block * kBlockBytes + lane_id() / 8 * 16));
          multiply_add<T>(run, pairs[0], right[0], right[1]);
          multiply_add<T>(run, pairs[1], right[2], right[3]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[n][i] = fmaf(run[i], i < 2 ? scales.x : scales.y, sums[n][i]);
      }
    }
  }

 private:
  using Values = PanelBoxes<kDepth, kBits, kHead>;
  using Scales = PanelBoxes<kBlocks, 8 * sizeof(T), kHead, kHead ? 4 : 16>;
  using Zeros = PanelBoxes<kBlocks, 4, false>;
  using Half = std::conditional_t<kIsFloat32<T>, __half, T>;

  // This warp's 16 columns of a block.
  static TS_DEVICE void load(uint32_t (&pairs)[2][4], uint32_t panel, int block) {
    const int warp = warp_in_panel(), depth = block * TS_WEIGHT_BLOCK;
    uint32_t words[4], zeros[2] = {};  // each word is from the next eight depths
    if constexpr (kHead) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto two_depths = [&](bool is_second) {
          return load_bits<16>(
              panel + Values::offset(column(is_second), depth + 8 * i + lane_id() % 4 * 2));
        };
        words[i] = __byte_perm(two_depths(false), two_depths(true), 0x5140);
      }
    } else {
      load_matrices_transposed(words,
                               panel + Values::offset(depth + lane_id(), warp * kBits / 8 * 16));
    }
    if (kBits == 4) {
      const uint32_t both =
          load_bits<8>(panel + kZerosAt + Zeros::offset(block, column(false) / 2)) * 0x10001;
      for (int i = 0; i < 2; ++i) zeros[i] = raised_nibbles<Half>(both >> 4 * i);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int shift = (kBits == 4 ? warp % 2 * 8 : 0) + i % 2 * kBits;
      const uint32_t word = words[i / 2] >> shift;
      pairs[i / 4][i % 4] = kBits == 8
                                ? even_bytes<Half>(word)
                                : subtract_pairs<Half>(raised_nibbles<Half>(word), zeros[i % 2]);
    }
  }

  static TS_DEVICE float2 scales_of(uint32_t panel, int block) {
    const auto word_of = [&](bool is_second) {
      const int byte = (kHead ? block : column(is_second)) * sizeof(T);
      return load_word(panel + kScalesAt +
                       Scales::offset(kHead ? column(is_second) : block, byte / 4 * 4));
    };
    if constexpr (kIsFloat32<T>) {
      return {__uint_as_float(word_of(false)), __uint_as_float(word_of(true))};
    } else if constexpr (kHead) {
      return {unpack<T>(word_of(false), block % 2), unpack<T>(word_of(true), block % 2)};
    } else {
      const uint32_t both = word_of(false);
      return {unpack<T>(both, false), unpack<T>(both, true)};
    }
  }

  // Only the rows need a high part and a low one (fragment_float32.cuh). A sum may take its terms
  // in any order, so a lane multiplies the two depths that it holds.
  template <class PlaceOf>
  static TS_DEVICE void add_float32(float (&run)[4], const uint32_t (&pairs)[2][4],
                                    PlaceOf place_of) {
    float small[4] = {};
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
      uint32_t left[4];
      Tf32Parts right;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        left[i] = __float_as_uint(unpack<Half>(pairs[eighth / 2][eighth % 2 * 2 + i % 2], i / 2));
      const uint32_t at = place_of(32 * eighth + lane_id() % 4 * 8);
#pragma unroll
      for (int i = 0; i < 2; ++i) right.set(i, __uint_as_float(load_word(at + 4 * i)));
      multiply_add<Tf32>(small, left, right.low[0], right.low[1]);
      multiply_add<Tf32>(run, left, right.high[0], right.high[1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) run[i] += small[i];
  }

  const Weight& weight_;
  Values values_;
  Scales scales_;
  Zeros zeros_;
#endif
};

}  // namespace ts::cuda

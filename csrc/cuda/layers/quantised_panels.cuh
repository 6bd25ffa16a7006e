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
  TS_DEVICE QuantisedPanel(const Weight& weight, int depth, int width, int column, int stride)
      : values_(Values::aim(weight.values, depth, width, column, weight.columns, stride)) {
    const int block = depth / TS_WEIGHT_BLOCK, blocks = ceil_div(width, TS_WEIGHT_BLOCK);
    // Each is a copy for few threads, so the last warp takes the zeros.
    if (kBits == 4 && warp_in_panel() == 3) {
      scales_ = Zeros::aim(weight.zeros, block, blocks, column, weight.columns, stride, kZerosAt,
                           lane_id());
    } else {
      scales_ =
          Scales::aim(weight.scales, block, blocks, column, weight.columns, stride, kScalesAt);
    }
  }

  TS_DEVICE void fetch(uint32_t panel, int stride, uint64_t policy) {
    Values::fetch(values_, panel, stride, policy);
    Scales::fetch(scales_, panel, stride, policy);
  }

  static TS_DEVICE int column(bool is_second) {
    const int warp = warp_in_panel(), group = lane_id() / 4;
    if (kHead) return 16 * warp + group + 8 * is_second;
    return is_second +
           (kBits == 8 ? 16 * warp + 2 * group : warp / 2 * 32 + 4 * group + warp % 2 * 2);
  }

  template <int kEights, class PlaceOf>
  static TS_DEVICE void multiply(float (&sums)[kEights][4], uint32_t panel, PlaceOf place_of) {
    constexpr int kBlockBytes = TS_WEIGHT_BLOCK * sizeof(T);
    // Loads stay in their order, so each block's are asked for while the last one is multiplied.
    const auto load_rows = [&](uint32_t (&to)[4], int block, int n) {
      if (kIsFloat32<T>) return;
      load_matrices(to, place_of(8 * n + lane_id() % 8, block * kBlockBytes + lane_id() / 8 * 16));
    };
    Block loaded[2] = {load(panel, 0)};
    uint32_t right[2][4];
    load_rows(right[0], 0, 0);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block + 1 < kBlocks) loaded[~block & 1] = load(panel, block + 1);
      uint32_t pairs[2][4];  // two left operands, 16 deep
      widen(pairs, loaded[block % 2]);
      const float2 scales = scales_of(loaded[block % 2], block);
#pragma unroll
      for (int n = 0; n < kEights; ++n) {
        const int turn = block * kEights + n, next = turn + 1;
        if (next < kBlocks * kEights) load_rows(right[next % 2], next / kEights, next % kEights);
        float run[4] = {};
        if constexpr (kIsFloat32<T>) {
          add_float32(run, pairs, [&](int byte) {
            return place_of(8 * n + lane_id() / 4, block * kBlockBytes + byte);
          });
        } else {
          multiply_add<T>(run, pairs[0], right[turn % 2][0], right[turn % 2][1]);
          multiply_add<T>(run, pairs[1], right[turn % 2][2], right[turn % 2][3]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[n][i] = fmaf(run[i], i < 2 ? scales.x : scales.y, sums[n][i]);
      }
    }
  }

  template <class Sums>
  static TS_DEVICE void settle(Sums&) {}

 protected:
  using Values = Boxes<kDepth, kBits, kHead>;
  using Scales = Boxes<kBlocks, 8 * sizeof(T), kHead, kHead ? 4 : 16>;
  using Zeros = Boxes<kBlocks, 4, false>;
  using Half = std::conditional_t<kIsFloat32<T>, __half, T>;

  // This warp's 16 columns of a block, as they are stored.
  struct Block {
    uint32_t words[4];  // each is from the next eight depths
    uint32_t scales[2], zeros;
  };

  static TS_DEVICE void load_values(uint32_t (&words)[4], uint32_t panel, int block) {
    const int depth = block * TS_WEIGHT_BLOCK;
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
      const uint32_t lane = Values::offset(lane_id(), warp_in_panel() * kBits / 8 * 16);
      load_matrices_transposed(words, panel + lane + depth * kPanelColumns * kBits / 8);
    }
  }

  static TS_DEVICE uint32_t load_zeros(uint32_t panel, int block) {
    return load_bits<8>(panel + kZerosAt + Zeros::offset(block, column(false) / 2));
  }

  // The word that holds a column's scale.
  static TS_DEVICE uint32_t load_scales(uint32_t panel, int block, bool is_second) {
    const int byte = (kHead ? block : column(is_second)) * sizeof(T);
    return load_word(panel + kScalesAt +
                     Scales::offset(kHead ? column(is_second) : block, byte / 4 * 4));
  }

  static TS_DEVICE Block load(uint32_t panel, int block) {
    Block b{};
    load_values(b.words, panel, block);
    if (kBits == 4) b.zeros = load_zeros(panel, block);
    b.scales[0] = load_scales(panel, block, false);
    if (kHead || kIsFloat32<T>) b.scales[1] = load_scales(panel, block, true);
    return b;
  }

  static TS_DEVICE void widen(uint32_t (&pairs)[2][4], const Block& b) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kBits == 8) {
        pairs[i / 4][i % 4] = even_bytes<Half>(b.words[i / 2] >> i % 2 * 8);
      } else {
        const uint32_t word = b.words[i / 2] >> warp_in_panel() % 2 * 8;
        pairs[i / 4][i % 4] = subtract_pairs<Half>(raised_nibbles<Half>(word, i % 2),
                                                   raised_nibbles<Half>(b.zeros * 0x10001, i % 2));
      }
    }
  }

  static TS_DEVICE float2 scales_of(const Block& b, int block) {
    if constexpr (kIsFloat32<T>) {
      return {__uint_as_float(b.scales[0]), __uint_as_float(b.scales[1])};
    } else if constexpr (kHead) {
      return {unpack<T>(b.scales[0], block % 2), unpack<T>(b.scales[1], block % 2)};
    } else {
      return {unpack<T>(b.scales[0], false), unpack<T>(b.scales[0], true)};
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

  Copier values_, scales_;
#endif
};

}  // namespace ts::cuda

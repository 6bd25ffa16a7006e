// Panels (panels.cuh) for a single row, where preparing the weights for the tensor cores would take
// longer than reading them. They are fetched as the others are.
#pragma once

#include "cuda/layers/quantised_panels.cuh"

namespace ts::cuda {

// Plain FMAs. A lane has four columns at every eighth depth.
struct OneRowOfFloat32 : WholePanel<float, false> {
#if __CUDA_ARCH__ >= 800
  using WholePanel::WholePanel;

  static TS_DEVICE int column(bool is_second) {
    return 16 * warp_in_panel() + lane_id() / 4 * 2 + is_second;
  }

  template <class PlaceOf>
  static TS_DEVICE void multiply(float (&sums)[1][4], uint32_t panel, PlaceOf place_of) {
    const uint32_t lane = Values::offset(lane_id() % 8, 64 * warp_in_panel() + lane_id() / 8 * 16);
    uint32_t weights[4][4], x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      load_words(weights[i], panel + lane + 8 * i * kPanelColumns * sizeof(float));
      x[i] = load_word(place_of(0, 32 * i + lane_id() % 8 * 4));
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      float& sum = sums[0][i % 4];
      sum = fmaf(__uint_as_float(weights[i / 4][i % 4]), __uint_as_float(x[i / 4]), sum);
    }
  }

  static TS_DEVICE void settle(float (&sums)[1][4]) {
    float (&own)[4] = sums[0];
#pragma unroll
    for (float& sum : own) sum = sum_over_lanes<8>(sum);
    const bool is_later = lane_id() & 4;
    const float first = is_later ? own[2] : own[0], second = is_later ? own[3] : own[1];
    own[0] = first, own[2] = second;
  }
#endif
};

// The right operand holds the row's four blocks side by side, so that each lane of a quad ends up
// with one block's sums, and scales those. The weights keep the offset that made halves of them. It
// comes off with their zero, times the block's sum, which a product with ones gives.
template <int kBits>
struct OneRowOfIntegers : QuantisedPanel<__half, kBits, false> {
#if __CUDA_ARCH__ >= 800
  using Base = QuantisedPanel<__half, kBits, false>;
  using Base::Base;

  template <class PlaceOf>
  static TS_DEVICE void multiply(float (&sums)[1][4], uint32_t panel, PlaceOf place_of) {
    static_assert(Base::kBlocks == 4);
    const int own = lane_id() % 4;
    uint32_t words[4][4], x[4];
    load_matrices(x, place_of(0, lane_id() % 8 / 2 * 64 + lane_id() / 8 * 16));
#pragma unroll
    for (int block = 0; block < 4; ++block) Base::load_values(words[block], panel, block);
    const uint32_t scales = Base::load_scales(panel, own, false),
                   zeros = kBits == 4 ? Base::load_zeros(panel, own) * 0x10001 : 0;

    const auto product = [&](float (&run)[4], auto pair_of) {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint32_t left[] = {pair_of(2 * step, 0), pair_of(2 * step, 1),
                                 pair_of(2 * step + 1, 0), pair_of(2 * step + 1, 1)};
        multiply_add<__half>(run, left, x[2 * step], x[2 * step + 1]);
      }
    };
    float total[4] = {}, runs[4][4] = {};
    product(total, [](int, int) { return pack<__half>(1.f, 1.f); });
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      product(runs[block], [&](int eighth, bool is_second) {
        const int shift = kBits == 4 ? warp_in_panel() % 2 * 8 : is_second * 8;
        return raised(words[block][eighth] >> shift, is_second);
      });
    }
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const float run =
          own & 2 ? (own & 1 ? runs[3][i] : runs[2][i]) : (own & 1 ? runs[1][i] : runs[0][i]);
      const float zero = unpack<__half>(raised(zeros, i), false);
      sums[0][i] = fmaf(fmaf(-zero, total[0], run), unpack<__half>(scales, i), sums[0][i]);
    }
  }

  static TS_DEVICE void settle(float (&sums)[1][4]) {
    for (int i = 0; i < 4; i += 2) sums[0][i] = sum_over_lanes<4>(sums[0][i]);
  }

 private:
  static TS_DEVICE uint32_t raised(uint32_t word, bool is_second) {
    return kBits == 4 ? raised_nibbles<__half>(word, is_second) : raised_bytes(word);
  }
#endif
};

// One of those, or else the usual panel. kBits is 0 for weights in the type of the row.
template <class T, int kBits>
using OneRowOf =
    std::conditional_t<kBits == 0,
                       std::conditional_t<kIsFloat32<T>, OneRowOfFloat32, WholePanel<T, false>>,
                       std::conditional_t<std::is_same_v<T, __half>, OneRowOfIntegers<kBits>,
                                          QuantisedPanel<T, kBits, false>>>;

}  // namespace ts::cuda

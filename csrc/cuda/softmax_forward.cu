// The softmax forward pass for every mask kind and both layouts: scale, bias, mask, softmax,
// dropout.
//
// softmax_row.cuh maps rows to threads. A thread exponentiates against its own maximum, so a row
// needs one reduction and at most one barrier. Chunks that the band hides are written but never
// read. Bound by memory.
#include "cuda/softmax_dense.cuh"
#include "cuda/softmax_packed.cuh"

namespace ts::cuda {
namespace {

// Statistics are a maximum, x, and the sum of e^(score - maximum), y.
template <class T>
struct Forward {
  using Element = T;
  static constexpr int kChunks = kChunksPerThread<T>;
  float weights[kChunks][kChunk];

  static TS_DEVICE float2 neutral() { return {-kInf, 0.f}; }
  static TS_DEVICE float sum_against(float2 stats, float most) {
    return stats.y * fast_exp(stats.x - pivot(most));
  }

  static TS_DEVICE float2 join(float2 a, float2 b) {
    const float most = fmaxf(a.x, b.x);
    return {most, sum_against(a, most) + sum_against(b, most)};
  }

  static TS_DEVICE float2 across_lanes(float2 stats, int lanes) {
    const float most = max_over_lanes(stats.x, lanes);
    return {most, sum_over_lanes(sum_against(stats, most), lanes)};
  }

  template <class E>
  TS_DEVICE void apply_bias(const SoftmaxProblem& p, const Row& row, const Stretch<T>& stretch) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      Chunk<E> bias[1];
      stretch.load(bias, row.addend, p.addend.column, c);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) weights[c][i] = add_bias(weights[c][i], bias[0][i]);
    }
  }

  TS_DEVICE float2 load(const SoftmaxProblem& p, const Row& row, const Stretch<T>& stretch) {
    Chunk<T> scores[kChunks];
    stretch.load(scores, row.input, p.input.column);
    uint32_t visible = stretch.visible_bits();
    if (row.mask) {
      Chunk<uint8_t> mask[kChunks];
      stretch.load(mask, row.mask, p.mask.column);
      uint32_t set = 0;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) set |= mask[c].nonzero_bits() << kChunk * c;
      visible &= p.mask_hides ? ~set : set;
    }
    for_each([&](float& x, int c, int i) { x = __fmul_rn(scores[c][i], p.scale); });
    if (p.addend.data) {
      const bool own_type = sizeof(T) == 4 || p.addend.dtype != TS_FLOAT32;
      own_type ? apply_bias<T>(p, row, stretch) : apply_bias<float>(p, row, stretch);
    }
    if (visible != Stretch<T>::kAllBits) {
      for_each([&](float& x, int c, int i) { x = visible >> (kChunk * c + i) & 1 ? x : -kInf; });
    }

    float most = -kInf, sum = 0.f;
    for_each([&](float& x, int, int) { most = fmaxf(most, x); });
    for_each([&](float& x, int, int) { sum += x = fast_exp(x - pivot(most)); });
    return {most, sum};
  }

  TS_DEVICE void store(const SoftmaxProblem& p, const Stretch<T>& stretch, float2 own,
                       float2 total) {
    const float factor = fast_exp(own.x - pivot(total.x)) * normaliser(total.y);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (!stretch.in_row(c).any()) continue;
      float (&y)[kChunk] = weights[c];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) y[i] *= factor;
      if (p.extra) stretch.template store<T>(p.extra, c, y);
      if (p.dropout.seed && stretch.visible(c).any()) {
        float factors[kChunk];
        stretch.draw(p.dropout, c, factors);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) y[i] *= factors[i];
      }
      stretch.template store<T>(p.out, c, y);
    }
  }

  template <class Visit>
  TS_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < kChunks * kChunk; ++n)
      visit(weights[n / kChunk][n % kChunk], n / kChunk, n % kChunk);
  }
};

}  // namespace

void softmax_forward(const SoftmaxProblem& p, const Launcher& launch) {
  with_element_type(p.input.dtype, [&](auto element) {
    using Pass = Forward<decltype(element)>;
    p.packed ? launch_packed<Pass>(p, Lengths(p, launch), launch) : launch_dense<Pass>(p, launch);
  });
}

}  // namespace ts::cuda

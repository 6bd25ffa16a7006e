// The softmax forward pass for every mask kind and both layouts: scale, bias, mask, softmax,
// dropout.
//
// row.cuh maps rows to threads. A thread exponentiates against its own maximum, so a row
// needs one reduction and at most one barrier. Chunks that the band hides are written but never
// read. Bound by memory.
#include "cuda/softmax/dense.cuh"
#include "cuda/softmax/packed.cuh"

namespace ts::cuda {
namespace {

// Statistics are a maximum, x, and the sum of e^(score - maximum), y.
template <class T, bool kPlain>
struct Forward {
  using Element = T;
  static constexpr bool kIsPlain = kPlain;
  using General = Forward<T, false>;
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

  static TS_DEVICE float2 of_sink(float logit) { return {logit, 1.f}; }

  static TS_DEVICE Sink load_sink(const SoftmaxProblem& p, int64_t row) {
    if (kPlain || !p.sinks.data) return {};
    const char* const at = p.rows < kShortLength ? p.sinks.at(int(row)) : p.sinks.at(row);
    if (p.sinks.dtype == TS_FLOAT64) return {true, float(*reinterpret_cast<const double*>(at))};
    return {true, load_float(at, p.sinks.dtype)};
  }

  static TS_DEVICE void store_sink(const SoftmaxProblem& p, int64_t row, float logit,
                                   float2 total) {
    if (p.sink_weights)
      p.sink_weights[row] = sum_against(of_sink(logit), total.x) * normaliser(total.y);
  }

  template <class E>
  TS_DEVICE void apply_bias(const SoftmaxProblem& p, const Row& row, const Stretch<T>& stretch,
                            int c) {
    Chunk<E> bias[1];
    stretch.load(bias, p.addend, row.addend, c);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) weights[c][i] = add_bias(weights[c][i], bias[0][i]);
  }

  TS_DEVICE float2 load(const SoftmaxProblem& p, const Row& row, const Stretch<T>& stretch) {
    Chunk<T> scores[kChunks];
    stretch.template load_input<kPlain>(scores, p.input, row.input);
    Elements visible = stretch.visible;
    if (row.mask) {
      Chunk<uint8_t> mask[kChunks];
      stretch.load(mask, p.mask, row.mask);
      Elements set = 0;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) set |= Elements{mask[c].nonzero()} << kChunk * c;
      visible &= p.mask_hides ? ~set : set;
    }

    float most = -kInf, sum = 0.f;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const uint32_t part = stretch.part(visible, c);
      if (is_empty(part)) {
        for_each(c, [](float& x, int) { x = 0.f; });
        continue;
      }
      for_each(c, [&](float& x, int i) { x = __fmul_rn(scores[c][i], p.scale); });
      if (!kPlain && p.addend.data) {
        const bool own_type = sizeof(T) == 4 || p.addend.dtype != TS_FLOAT32;
        own_type ? apply_bias<T>(p, row, stretch, c) : apply_bias<float>(p, row, stretch, c);
      }
      for_each(c, [&](float& x, int i) { most = fmaxf(most, x = part >> i & 1 ? x : -kInf); });
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (is_empty(stretch.part(visible, c))) continue;
      for_each(c, [&](float& x, int) { sum += x = fast_exp(x - pivot(most)); });
    }
    return {most, sum};
  }

  TS_DEVICE void store(const SoftmaxProblem& p, const Stretch<T>& stretch, float2 own,
                       float2 total) {
    const float factor = fast_exp(own.x - pivot(total.x)) * normaliser(total.y);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (is_empty(stretch.part(stretch.in_row, c))) continue;
      for_each(c, [&](float& y, int) { y *= factor; });
      if constexpr (!kPlain) {
        if (p.extra) stretch.template store<T>(p.extra, c, weights[c]);
        if (p.dropout.seed && !is_empty(stretch.part(stretch.visible, c))) {
          float factors[kChunk];
          stretch.draw(p.dropout, c, factors);
          for_each(c, [&](float& y, int i) { y *= factors[i]; });
        }
      }
      stretch.template store<T>(p.out, c, weights[c]);
    }
  }

  template <class Visit>
  TS_DEVICE void for_each(int c, Visit visit) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) visit(weights[c][i], i);
  }
};

}  // namespace

void softmax_forward(const SoftmaxProblem& p, const Launcher& launch) {
  const auto run = [&](auto pass) {
    using Pass = decltype(pass);
    p.packed ? launch_packed<Pass>(p, Lengths(p, launch), launch) : launch_dense<Pass>(p, launch);
  };
  const bool plain =
      !p.addend.data && !p.sinks.data && !p.dropout.seed && !p.extra && is_on_grid(p.input, p);
  with_element_type(p.input.dtype, [&](auto element) {
    using T = decltype(element);
    plain ? run(Forward<T, true>{}) : run(Forward<T, false>{});
  });
}

}  // namespace ts::cuda

// The softmax forward pass for every mask kind and both layouts: scale, bias, mask, softmax,
// dropout.
//
// row.cuh maps rows to threads. A thread exponentiates against its own maximum, so a row
// needs one reduction and at most one barrier. Chunks that the band hides are written but never
// read. Bound by memory.
#include "cuda/softmax/dense.cuh"
#include "cuda/softmax/packed.cuh"
#include "cuda/softmax/shifted_bias.cuh"

namespace ts::cuda {
namespace {

// The key-biased forms are packed, and read their bias from ShiftedBias.
enum class Form { kPlain, kKeyBiased, kKeyBiasedAndDropped, kGeneral };

// Statistics are a maximum, x, and the sum of e^(score - maximum), y.
template <class T, Form kForm>
struct Forward {
  using Element = T;
  static constexpr bool kIsPlain = kForm == Form::kPlain, kIsOnGrid = kForm != Form::kGeneral;
  static constexpr bool kIsKeyBiased = kIsOnGrid && !kIsPlain,
                        kMayDrop = kForm == Form::kKeyBiasedAndDropped || !kIsOnGrid;
  using General = Forward<T, Form::kGeneral>;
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
    if (kIsOnGrid || !p.sinks.data) return {};
    const char* const at = p.rows < kShortLength ? p.sinks.at(int(row)) : p.sinks.at(row);
    if (p.sinks.dtype == TS_FLOAT64) return {true, float(*reinterpret_cast<const double*>(at))};
    return {true, load_float(at, p.sinks.dtype)};
  }

  static TS_DEVICE void store_sink(const SoftmaxProblem& p, int64_t row, float logit,
                                   float2 total) {
    if (p.sink_weights)
      p.sink_weights[row] = sum_against(of_sink(logit), total.x) * normaliser(total.y);
  }

  // Returns the largest score so far.
  template <class E>
  TS_DEVICE float set_biased(int c, uint32_t part, const Chunk<T>& scores, float scale,
                             const Chunk<E>& bias, float most) {
    for_each(c, [&](float& x, int i) {
      const bool is_seen = (part >> i & 1) & (bias[i] != -kInf);
      x = is_seen ? fmaf(scores[i], scale, bias[i]) : -kInf;
      most = fmaxf(most, x);
    });
    return most;
  }

  TS_DEVICE float2 load(const SoftmaxProblem& p, const Row& row, const Stretch<T>& stretch) {
    Chunk<T> scores[kChunks];
    stretch.template load_input<kIsOnGrid>(scores, p.input, row.input);
    [[maybe_unused]] Chunk<T> bias[kChunks];
    if constexpr (kIsKeyBiased)
      stretch.load_aligned(bias, ShiftedBias<T>::find(p, row, stretch.column));
    Elements visible = stretch.visible;
    if (!kIsKeyBiased && row.mask) {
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
      const auto fetch_bias = [&](auto type) {
        Chunk<decltype(type)> fetched[1];
        stretch.load(fetched, p.addend, row.addend, c);
        most = set_biased(c, part, scores[c], p.scale, fetched[0], most);
      };
      if constexpr (kIsKeyBiased) {
        most = set_biased(c, part, scores[c], p.scale, bias[c], most);
      } else if (!kIsPlain && p.addend.data) {
        sizeof(T) == 4 || p.addend.dtype != TS_FLOAT32 ? fetch_bias(T{}) : fetch_bias(float{});
      } else {
        for_each(c, [&](float& x, int i) {
          x = part >> i & 1 ? __fmul_rn(scores[c][i], p.scale) : -kInf;
          most = fmaxf(most, x);
        });
      }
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
      if constexpr (kMayDrop) {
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
  const bool on_grid = !p.sinks.data && is_on_grid(p.input, p);
  with_element_type(p.input.dtype, [&](auto element) {
    using T = decltype(element);
    const bool drops = p.dropout.seed || p.extra;
    if (on_grid && !p.addend.data && !drops) return run(Forward<T, Form::kPlain>{});
    if (on_grid && p.packed && p.addend.dtype == p.input.dtype && p.key_count < kShortLength / 64) {
      const SoftmaxProblem shifted = ShiftedBias<T>::replace_in(p, launch);
      const Lengths lengths(p, launch);
      return drops ? launch_packed<Forward<T, Form::kKeyBiasedAndDropped>>(shifted, lengths, launch)
                   : launch_packed<Forward<T, Form::kKeyBiased>>(shifted, lengths, launch);
    }
    run(Forward<T, Form::kGeneral>{});
  });
}

}  // namespace ts::cuda

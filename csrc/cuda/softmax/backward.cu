// The softmax backward pass: with probabilities y and incoming gradient g after dropout, the
// scores' gradient is scale * y * (g - sum(y * g)). A key of weight 0 neither takes nor gives
// gradient.
//
// row.cuh maps rows to threads. Both inputs stay in registers as they were loaded, so each
// is read once, and not at all where the band hides it. Bound by memory.
#include "cuda/softmax/dense.cuh"
#include "cuda/softmax/packed.cuh"

namespace ts::cuda {
namespace {

// Statistics are the sum of y * g, x, and the sum of y, y. With the sink's weight the second is 1
// but for rounding; dividing by it keeps each row's gradient summing to 0.
template <class T, bool kPlain>
struct Backward {
  using Element = T;
  static constexpr bool kIsPlain = kPlain, kIsOnGrid = kPlain;
  using General = Backward<T, false>;
  static constexpr int kChunks = kChunksPerThread<T>;
  Chunk<T> y[kChunks], g[kChunks];

  static TS_DEVICE float2 neutral() { return {}; }
  static TS_DEVICE float2 join(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
  static TS_DEVICE float2 across_lanes(float2 stats, int lanes) {
    return {sum_over_lanes(stats.x, lanes), sum_over_lanes(stats.y, lanes)};
  }

  static TS_DEVICE float2 of_sink(float weight) { return {0.f, weight}; }

  static TS_DEVICE Sink load_sink(const SoftmaxProblem& p, int64_t row) {
    return !kPlain && p.sink_weights ? Sink{true, p.sink_weights[row]} : Sink{};
  }

  static TS_DEVICE void store_sink(const SoftmaxProblem& p, int64_t row, float weight,
                                   float2 total) {
    if (p.grad_sinks)
      p.grad_sinks[row] = p.sink_gradient(weight, total.x / total.y * p.dropout.gain);
  }

  TS_DEVICE float2 load(const SoftmaxProblem& p, const Row& row, const Stretch<T>& stretch) {
    stretch.template load_input<kPlain>(y, p.input, row.input);
    stretch.template load_input<kPlain>(g, p.addend, row.addend, 1);
    float2 sums{};
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const uint32_t part = stretch.part(stretch.visible, c);
      if (is_empty(part)) continue;
      if (!is_whole(part)) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) y[c].zero_unless(i, part >> i & 1);
      }
      if (!kPlain && p.dropout.seed) {
        float factors[kChunk];
        stretch.draw(p.dropout, c, factors);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) g[c].zero_unless(i, factors[i] != 0.f);
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (y[c][i] != 0.f) sums.x = fmaf(y[c][i], g[c][i], sums.x);
        sums.y += y[c][i];
      }
    }
    return sums;
  }

  TS_DEVICE void store(const SoftmaxProblem& p, const Stretch<T>& stretch, float2, float2 total) {
    const float mean = total.x / total.y;  // unused if every y is 0
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (is_empty(stretch.part(stretch.in_row, c))) continue;
      y[c].forget_conversions();
      g[c].forget_conversions();
      float grad[kChunk] = {};
      if (!is_empty(stretch.part(stretch.visible, c))) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i)
          grad[i] =
              y[c][i] == 0.f ? 0.f : y[c][i] * (g[c][i] - mean) * (kPlain ? 1.f : p.dropout.gain);
      }
      if (!kPlain && p.extra) stretch.template store<float>(p.extra, c, grad);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) grad[i] *= p.scale;
      stretch.template store<T>(p.out, c, grad);
    }
  }
};

// Sums grad_logits over the rows of each key of a packed batch, in a fixed order. A block takes 32
// keys: lanes run along the keys and warps along the rows.
__global__ __launch_bounds__(kPackedThreads) void sum_per_key(
    const __grid_constant__ SoftmaxProblem p, const __grid_constant__ Lengths lengths) {
  constexpr int kWarps = kPackedThreads / 32;
  __shared__ float sums[kWarps][32];
  const int64_t first = int64_t{blockIdx.x} * 32, key = first + lane_id();
  __shared__ Cursor near;
  approach(near, p, lengths, [&](const Sequence& s) { return s.first_key > first; });
  __syncthreads();
  Cursor cursor = near;
  for (; cursor.index < lengths.count(); cursor = cursor.next(p)) {
    cursor.sequence.length = lengths[cursor.index];
    if (cursor.end_key() > key) break;
  }

  float sum = kNaN;
  if (cursor.is_valid(p, lengths)) {
    const Sequence& s = cursor.sequence;
    const float* const column =
        reinterpret_cast<const float*>(p.extra) + s.start + key - s.first_key;
    sum = 0.f;
#pragma unroll 8
    for (int64_t r = threadIdx.x / 32; r < p.heads * s.length; r += kWarps)
      sum += column[r * s.length];
  }
  sums[threadIdx.x / 32][lane_id()] = sum;
  __syncthreads();
  if (threadIdx.x >= 32 || key >= p.key_count) return;
  for (int w = 1; w < kWarps; ++w) sum += sums[w][lane_id()];
  p.grad_key_bias[key] = sum;
}

}  // namespace

void softmax_backward(const SoftmaxProblem& p, const Launcher& launch) {
  const auto run = [&](auto pass) {
    using Pass = decltype(pass);
    if (!p.packed) return launch_dense<Pass>(p, launch);
    const Lengths lengths(p, launch);
    launch_packed<Pass>(p, lengths, launch);
    if (p.grad_key_bias)
      launch(sum_per_key, ceil_div(p.key_count, 32), kPackedThreads, 0, p, lengths);
  };
  const bool plain = !p.sink_weights && !p.dropout.seed && !p.extra && is_on_grid(p.input, p) &&
                     is_on_grid(p.addend, p);
  with_element_type(p.input.dtype, [&](auto element) {
    using T = decltype(element);
    plain ? run(Backward<T, true>{}) : run(Backward<T, false>{});
  });
}

}  // namespace ts::cuda

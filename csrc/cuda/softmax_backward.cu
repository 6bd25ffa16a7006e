// The softmax backward pass: with probabilities y and incoming gradient g after dropout, the
// scores' gradient is scale * y * (g - sum(y * g)). A key of weight 0 neither takes nor gives
// gradient.
//
// softmax_row.cuh maps rows to threads. Both inputs stay in registers as they were loaded, so each
// is read once, and not at all where the band hides it. Bound by memory.
#include "cuda/softmax_dense.cuh"
#include "cuda/softmax_packed.cuh"

namespace ts::cuda {
namespace {

// The one statistic, x, is the sum of y * g.
template <class T>
struct Backward {
  using Element = T;
  static constexpr int kChunks = kChunksPerThread<T>;
  Chunk<T> y[kChunks], g[kChunks];

  static TS_DEVICE float2 neutral() { return {}; }
  static TS_DEVICE float2 join(float2 a, float2 b) { return {a.x + b.x, 0.f}; }
  static TS_DEVICE float2 across_lanes(float2 stats, int lanes) {
    return {sum_over_lanes(stats.x, lanes), 0.f};
  }

  TS_DEVICE float2 load(const SoftmaxProblem& p, const Row& row, const Stretch<T>& stretch) {
    stretch.load(y, row.input, p.input.column);
    stretch.load(g, row.addend, p.addend.column);
    float sum = 0.f;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      const Part visible = stretch.visible(c);
      if (!visible.all()) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) y[c].zero_unless(i, visible.has(i));
      }
      if (p.dropout.seed && visible.any()) {
        float factors[kChunk];
        stretch.draw(p.dropout, c, factors);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) g[c].zero_unless(i, factors[i] != 0.f);
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sum = y[c][i] == 0.f ? sum : fmaf(y[c][i], g[c][i], sum);
    }
    return {sum, 0.f};
  }

  TS_DEVICE void store(const SoftmaxProblem& p, const Stretch<T>& stretch, float2, float2 total) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if (!stretch.in_row(c).any()) continue;
      y[c].forget_conversions();
      g[c].forget_conversions();
      float grad[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        grad[i] = y[c][i] == 0.f ? 0.f : y[c][i] * (g[c][i] - total.x) * p.dropout.gain;
      if (p.extra) stretch.template store<float>(p.extra, c, grad);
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
  Cursor cursor = find_sequence(p, lengths, [&](const Cursor& c) { return c.end_key() > first; });
  while (cursor.index < lengths.count() && cursor.end_key() <= key) cursor.advance(p, lengths);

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
  with_element_type(p.input.dtype, [&](auto element) {
    using Pass = Backward<decltype(element)>;
    if (!p.packed) return launch_dense<Pass>(p, launch);
    const Lengths lengths(p, launch);
    launch_packed<Pass>(p, lengths, launch);
    if (p.grad_key_bias)
      launch(sum_per_key, ceil_div(p.key_count, 32), kPackedThreads, 0, p, lengths);
  });
}

}  // namespace ts::cuda

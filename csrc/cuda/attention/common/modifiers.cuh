// What the tensor-core kernels may do to a score between its dot product and the softmax.
//
// A modifier says whether a problem wants it, and changes a warp's scores, which lie at a site
// (sites.cuh). variants.cuh combines modifiers into kernels.
#pragma once

#include "cuda/attention/common/sites.cuh"

namespace ts::cuda {

struct Scale {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) {
    return !(p.softcap > 0) && !p.scale_is_folded;
  }

  template <class Scores, class Site>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, const Site&) {
    scores.for_each([&](float& s, int, int) { s = __fmul_rn(s, p.scale); });
  }
};

// The scale and the soft cap together.
struct Softcap {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) { return p.softcap > 0; }

  template <class Scores, class Site, class T = typename Scores::Operand>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, const Site&) {
    scores.for_each([&](float& s, int, int) {
      const float x = s * p.scale_over_cap;
      s = __fmul_rn(p.softcap, kIsFloat32<T> ? tanhf(x) : fast_tanh(x));
    });
  }
};

struct Alibi {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) { return p.alibi_slopes; }

  template <class Scores, class Site>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, const Site& site) {
    float slopes[Scores::kRows];
#pragma unroll
    for (int r = 0; r < Scores::kRows; ++r) slopes[r] = p.slope(site.head(r));
    scores.for_each([&](float& s, int r, int i) {
      s = fmaf(-slopes[r], fabsf(site.distance(p.band, r, i)), s);
    });
  }
};

struct Bias {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) { return p.bias.data; }

  template <class Scores, class Site>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, const Site& site) {
    site.apply_bias(p.bias, scores);
  }
};

// Any mask but a padding mask, which every kernel takes as bits (key_mask.cuh).
struct DenseMask {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) { return p.mask_is_dense(); }

  template <class Scores, class Site>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, const Site& site) {
    site.apply_mask(p.mask, scores);
  }
};

// Dropout comes after the softmax, so each kernel applies it to its own form of the weights.
struct Dropping {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) { return p.dropout.seed; }

  template <class Scores, class Site>
  static TS_DEVICE void apply(const AttentionProblem&, Scores&, const Site&) {}
};

}  // namespace ts::cuda

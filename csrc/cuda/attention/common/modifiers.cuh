// What the tensor-core kernels may do to a score between its dot product and the softmax.
//
// A modifier says whether a problem wants it, and changes a warp's scores. element(view, r, i) is
// the address of score (r, i)'s element in a tensor shaped like the scores. variants.cuh combines
// modifiers into kernels.
#pragma once

#include "cuda/attention/common/scores.cuh"

namespace ts::cuda {

struct Scale {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) {
    return !(p.softcap > 0) && !p.scale_is_folded;
  }

  template <class Scores, class Element>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, Element) {
    scores.for_each([&](float& s, int, int) { s = __fmul_rn(s, p.scale); });
  }
};

// The scale and the soft cap together.
struct Softcap {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) { return p.softcap > 0; }

  template <class Scores, class Element, class T = typename Scores::Operand>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, Element) {
    const float cap = p.softcap, inner = (kIsFloat32<T> ? p.scale : 2 * kLog2e * p.scale) / cap;
    scores.for_each([&](float& s, int, int) {
      // The quick form errs by a rounding of the cap, which float32 would show in a small score.
      s = kIsFloat32<T> ? __fmul_rn(cap, tanhf(s * inner))
                        : fmaf(-2 * cap, __fdividef(1, fast_exp2(s * inner) + 1), cap);
    });
  }
};

struct Bias {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) { return p.bias.data; }

  template <class Scores, class Element, class T = typename Scores::Operand>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, Element element) {
    const auto add = [&](auto type) {
      scores.for_each([&](float& s, int r, int i) {
        s = add_bias(s, __ldg(reinterpret_cast<const decltype(type)*>(element(p.bias, r, i))));
      });
    };
    kIsFloat32<T> || p.bias.dtype == TS_FLOAT32 ? add(float{}) : add(T{});
  }
};

// Any mask but a padding mask, which every kernel takes as bits (key_mask.cuh). That, like an
// absent one, has no stride along the heads or the rows.
struct DenseMask {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) {
    return (p.mask.head | p.mask.row) != 0;
  }

  template <class Scores, class Element>
  static TS_DEVICE void apply(const AttentionProblem& p, Scores& scores, Element element) {
    scores.for_each([&](float& s, int r, int i) { s = __ldg(element(p.mask, r, i)) ? s : -kInf; });
  }
};

// Dropout comes after the softmax, so each kernel applies it to its own form of the weights.
struct Dropping {
  static TS_INLINE bool is_wanted(const AttentionProblem& p) { return p.dropout.seed; }

  template <class Scores, class Element>
  static TS_DEVICE void apply(const AttentionProblem&, Scores&, Element) {}
};

}  // namespace ts::cuda

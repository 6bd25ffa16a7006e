// From a warp's dot products to the weights P and the scores' gradients dS, for every tensor-core
// backward kernel. Rows are queries, or keys if kOwnsKeys.
#pragma once

#include "cuda/attention/common/mean_correction.cuh"
#include "cuda/attention/common/query_terms.cuh"
#include "cuda/attention/common/variants.cuh"

namespace ts::cuda {

template <class T, int kBlocks, int kWidth, class V, bool kOwnsKeys>
struct ScoreGradients {
  using Weights = Scores<T, kBlocks, kWidth>;

  Weights weights;                     // q . k, then P
  Fragment<T, kBlocks, kWidth> grads;  // grad_out . v, then dS

  template <class Site>
  TS_DEVICE void modify(const AttentionProblem& p, const Site& site) {
    V::modify(p, weights, site, [&](auto modifier) {
      if constexpr (V::kIsFlexible && std::is_same_v<decltype(modifier), Softcap>)
        capped_ = weights;
    });
  }

  // terms_of(r, i) gives the divisor and the mean of an element's query. The rows in `bias_rows`
  // add to the bias's gradient.
  template <class TermsOf, class Correction = NoCorrection>
  TS_DEVICE void differentiate(const GradientProblem& g, const Patch& at, uint64_t dropout_stream,
                               uint32_t bias_rows, TermsOf terms_of, Correction&& correction = {}) {
    const AttentionProblem& p = g.forward;
    const float to_log2 = p.to_log2;
    // The cap's derivative, which is 0 for a hidden score.
    const auto flattening = [inverse = quick_quotient(1, p.softcap)](float capped) {
      const float tanh = capped * inverse;
      return __saturatef(fmaf(-tanh, tanh, 1));
    };
    const auto element = [&](int r, int i, bool keep) {
      const float2 terms = terms_of(r, i);
      const float weight = weight_of<T>(weights(r, i), to_log2, terms.x);
      grads(r, i) = correction.gradient(r, weight, (keep ? grads(r, i) : 0.f) - terms.y);
      if (V::template kHas<Softcap> && !V::kIsFlexible) grads(r, i) *= flattening(weights(r, i));
      weights(r, i) = keep ? weight : 0.f;
    };
    if (V::template uses<Dropping>(p)) {
      Weights::template for_each_draw<kOwnsKeys>(p.dropout, dropout_stream, at.row, at.column,
                                                 element);
    } else {
      grads.for_each([&](float&, int r, int i) { element(r, i, true); });
    }
    if (V::template kHas<Bias> && kOwnsKeys && g.grad_bias.data && bias_rows)
      add_to_bias(g, at, bias_rows);
    if (V::kIsFlexible && Softcap::is_wanted(p))
      grads.for_each([&](float& grad, int r, int i) { grad *= flattening(capped_(r, i)); });
  }

  // For a kernel that needs P alone.
  template <class TermsOf>
  TS_DEVICE void weigh(const AttentionProblem& p, const Patch& at, uint64_t dropout_stream,
                       TermsOf terms_of) {
    const float to_log2 = p.to_log2;
    weights.for_each(
        [&](float& s, int r, int i) { s = weight_of<T>(s, to_log2, terms_of(r, i).x); });
    if (V::template uses<Dropping>(p))
      weights.template drop<kOwnsKeys>(p.dropout, dropout_stream, at);
  }

 private:
  TS_DEVICE void add_to_bias(const GradientProblem& g, const Patch& at, uint32_t keys) {
    const int64_t stride = g.grad_bias.row;
    const int queries = at.columns - at.column;
#pragma unroll
    for (int r = 0; r < grads.kRows; ++r) {
      const bool kept = keys >> grads.row(r) & 1;
      char* const key =
          g.grad_bias.at(at.b, at.head, at.column) + (at.row + grads.row(r)) * sizeof(float);
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < grads.kColumns; ++i) {
        const float grad =
            kept && grads.column(i) < queries ? grads(r, i) * g.forward.dropout.gain : 0.f;
        sum += grad;
        if (stride != 0 && grad != 0.f)
          atomicAdd(reinterpret_cast<float*>(key + grads.column(i) * stride), grad);
      }
      sum = sum_over_lanes<4>(sum);
      if (stride == 0 && kept && lane_id() % 4 == 0) atomicAdd(reinterpret_cast<float*>(key), sum);
    }
  }

  Weights capped_;  // the scores before the bias
};

}  // namespace ts::cuda

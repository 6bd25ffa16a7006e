// The gradients of fp16 and bf16 attention with heads wider than 128, on sm_90a.
//
// A consumer's registers hold one such gradient, not two. So there are three runs where backward.cu
// has two, and eight products:
//
//   owns           streams        adds
//   q, grad_out    v, k           grad_q += dS k
//   k, v           grad_out, q    grad_k += dS q
//   k              q, grad_out    grad_v += P grad_out
//
// The first tile of a pair is the one that is done with first, which lets three slots keep the
// tensor cores busy. Bound by wgmma and by shared memory's bandwidth.
#include "cuda/attention/sm90/gradient_task.cuh"
#include "cuda/attention/sm90/kernel.cuh"

namespace ts::cuda::sm90 {
namespace {

template <int kDim, Pass kPass>
constexpr int kStagesOf = kPass == Pass::kValueGradient && kDim != 256 ? 2 : 1;

template <class T, int kDim, class V, Pass kPass>
struct BackwardWide
    : PipelineShape<kPass, V, kDim, /*kConsumers=*/2, /*kTile=*/64, kStagesOf<kDim, kPass>> {
  static constexpr bool kSumsValues = kPass == Pass::kValueGradient;
  static constexpr bool kTakesTurns = true, kStreamsRightFirst = !kSumsValues;
  // Narrow values leave registers for one own tile.
  static constexpr bool kHoldsLeft = V::kHasNarrowValues && kSumsValues,
                        kHoldsRight = V::kHasNarrowValues && !kSumsValues;

  template <class S>
  static TS_DEVICE void run(const GradientProblem& g, const Work& work, Consumer<S>& consumer) {
    GradientTask<T, S> task(g, work, consumer);
    const auto own_left = left_operand<kHoldsLeft>(consumer.own_left());
    const auto own_right = left_operand<kHoldsRight>(consumer.own_right());
    task.start(own_right);

    Fragment<T, 1, kSumsValues ? S::kValueDim : kDim> sums;
    int second = consumer.kNoSlot;
    consumer.begin_turn();
    if (task.has_tiles()) {
      do {
        const int summed = second, first = consumer.take_tile();
        wait_for_products<0>(sums);
        typename decltype(task)::Gradients tile;
        begin_products();
        if constexpr (kSumsValues) {
          start_dots(tile.weights, own_left, consumer.left(first));
          commit_products();
          consumer.end_turn();
        } else {
          start_dots(tile.grads, own_right, consumer.right(first));
          commit_products();
        }
        if (summed != consumer.kNoSlot) consumer.release(summed);
        second = consumer.take_tile();
        if constexpr (!kSumsValues) {
          begin_products();
          start_dots(tile.weights, own_left, consumer.left(second));
          commit_products();
          consumer.end_turn();
          wait_for_products<1>();
          consumer.release(first);
        }

        const auto place = task.advance(second);
        Packed<S::kTile> factors;
        if constexpr (kSumsValues) {
          wait_for_products<0>(tile.weights);
          consumer.release(first);
          task.to_scores(tile, place);
          task.to_weights(tile, place);
          factors.round(tile.weights);
        } else {
          wait_for_products<0>(tile.weights, tile.grads);
          task.to_scores(tile, place);
          task.to_gradients(tile, place);
          factors.round(tile.grads);
        }

        consumer.begin_turn();
        begin_products();
        if constexpr (kSumsValues) {
          start_weighted(sums, factors, consumer.right(second));
        } else {
          start_weighted(sums, factors, consumer.left(second));
        }
        commit_products();
      } while (task.has_tiles());
      consumer.end_turn();
      wait_for_products<0>(sums);
      consumer.release(second);
      keep_to_here(own_left, work);
      keep_to_here(own_right, work);
    } else {
      consumer.end_turn();
    }
    task.finish(sums, sums);
  }
};

}  // namespace

void attention_backward_wide(const GradientProblem& g, const Launcher& launch) {
  const auto run = [&](auto element, auto dim, auto variant) {
    using T = decltype(element);
    using V = decltype(variant);
    launch_backward<BackwardWide<T, dim(), V, Pass::kQueryGradient>,
                    BackwardWide<T, dim(), V, Pass::kKeyGradient>,
                    BackwardWide<T, dim(), V, Pass::kValueGradient>>(g, launch);
  };
  with_half_variant<Compiled<NarrowValues<Plain>, 192>, Compiled<Plain, 192, 256>,
                    Compiled<Capped, 256>, Compiled<Flexible, 256>>(g.forward, run);
}

}  // namespace ts::cuda::sm90

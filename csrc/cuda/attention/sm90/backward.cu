// The gradients of fp16 and bf16 attention, padded or packed, on sm_90a.
//
// The same two runs as in sm80/backward.cu, so nothing is added atomically and results repeat.
// A consumer warpgroup (pipeline.cuh) owns 64 queries in the first and 64 keys in the second. While
// it turns dot products into P and dS, the tensor cores work for the others. Bound by wgmma.
#include "cuda/attention/sm90/gradient_task.cuh"
#include "cuda/attention/sm90/kernel.cuh"
#include "cuda/kernels.h"

namespace ts::cuda::sm90 {
namespace {

template <class T, int kDim, class V, bool kOwnsKeys>
struct Backward
    : PipelineShape<kOwnsKeys ? Pass::kKeyAndValueGradients : Pass::kQueryGradient, V, kDim,
                    /*kConsumers=*/kDim == 64 && kIsLight<V> ? 3 : 2,
                    /*kTile=*/64, /*kStages=*/V::kIsFlexible && kDim == 128 ? 1 : 2,
                    kBiasBytesOf<V>> {
  static constexpr bool kHoldsOwnTiles = kIsLight<V> && !kOwnsKeys;
  // Whether a tile's sums must be done before the next tile's dot products have registers.
  static constexpr bool kDrains = kIsLight<V> || (kOwnsKeys && kDim == 128);
  // Whether the scores are modified while the second dot products run.
  static constexpr bool kModifiesEarly = !V::kIsPlain && !std::is_same_v<V, Dropped>;
  static constexpr bool kTakesTurns = kOwnsKeys || kDim == 128;

  template <class S>
  static TS_DEVICE void run(const GradientProblem& g, const Work& work, Consumer<S>& consumer) {
    GradientTask<T, S> task(g, work, consumer);
    const auto own_left = left_operand<S::kHoldsOwnTiles>(consumer.own_left());
    const auto own_right = left_operand<S::kHoldsOwnTiles>(consumer.own_right());
    task.start(own_right);

    Fragment<T, 1, S::kDim> grad_own;
    [[maybe_unused]] Fragment<T, 1, S::kDim> grad_v;
    const auto finish_sums = [&] {
      if constexpr (kOwnsKeys) {
        wait_for_products<0>(grad_own, grad_v);
      } else {
        wait_for_products<0>(grad_own);
      }
    };
    int left = consumer.kNoSlot;
    const auto release_summed = [&](int slot) {
      consumer.release(slot);
      if (kOwnsKeys) consumer.release(slot + 1);
    };

    consumer.begin_turn();
    if (task.has_tiles()) {
      do {
        const int summed = left;
        left = consumer.take_tile();
        const int right = consumer.take_tile();
        if (S::kDrains) finish_sums();
        typename decltype(task)::Gradients tile;
        begin_products();
        start_dots(tile.weights, own_left, consumer.left(left));
        if (kModifiesEarly) commit_products();
        start_dots(tile.grads, own_right, consumer.right(right));
        commit_products();
        consumer.end_turn();

        if (!S::kDrains) wait_for_products<1 + kModifiesEarly>();
        if (summed != consumer.kNoSlot) release_summed(summed);
        const auto place = task.advance(left);
        if (kModifiesEarly) {
          wait_for_products<1>(tile.weights);
          task.to_scores(tile, place);
        }
        wait_for_products<0>(tile.weights, tile.grads);
        if (!kOwnsKeys) consumer.release(right);
        if (!kModifiesEarly) task.to_scores(tile, place);
        task.to_gradients(tile, place);

        Packed<S::kTile> grads;
        [[maybe_unused]] Packed<S::kTile> weights;
        grads.round(tile.grads);
        if constexpr (kOwnsKeys) weights.round(tile.weights);
        consumer.begin_turn();
        begin_products();
        start_weighted(grad_own, grads, consumer.left(left));
        if constexpr (kOwnsKeys) start_weighted(grad_v, weights, consumer.right(right));
        commit_products();
      } while (task.has_tiles());
      consumer.end_turn();
      finish_sums();
      release_summed(left);
      keep_to_here(own_left, work);
      keep_to_here(own_right, work);
    } else {
      consumer.end_turn();
    }
    task.finish(grad_own, grad_v);
  }
};

}  // namespace

void attention_backward(const GradientProblem& g, const Launcher& launch) {
  if (greater(g.forward.dim, g.forward.v_dim) > 128) return attention_backward_wide(g, launch);
  const auto run = [&](auto element, auto dim, auto variant) {
    using T = decltype(element);
    using V = decltype(variant);
    launch_backward<Backward<T, dim(), V, false>, Backward<T, dim(), V, true>>(g, launch);
  };
  with_half_variant<Compiled<Plain, 64, 128>, Compiled<Dropped, 64, 128>, Compiled<Capped, 64, 128>,
                    Compiled<Sloped, 64, 128>, Compiled<Masked, 64, 128>, Compiled<Biased, 64, 128>,
                    Compiled<Flexible, 64, 128>>(g.forward, run);
}

}  // namespace ts::cuda::sm90

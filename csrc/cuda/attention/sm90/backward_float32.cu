// The gradients of float32 attention, padded or packed, on sm_90a.
//
// The two runs of backward.cu, on bf16 parts (parts.cuh). At head size 128 one consumer's own tiles
// and one streamed pair fill the shared memory. So the first tile of a pair is always the one that
// is done with first, and each is fetched again while the tensor cores work on the other. Bound by
// wgmma and by shared memory's bandwidth.
#include "cuda/attention/sm90/gradient_task.cuh"
#include "cuda/attention/sm90/kernel.cuh"

namespace ts::cuda::sm90 {
namespace {

template <int kHead, class V, bool kOwnsKeys>
struct BackwardFloat32
    : PipelineShape<kOwnsKeys ? Pass::kKeyAndValueGradients : Pass::kQueryGradient, V,
                    kParts * kHead,
                    /*kConsumers=*/kHead == 64 ? 2 : 1, /*kTile=*/kBox, /*kStages=*/1> {
  static constexpr bool kHoldsHigh = V::kIsPlain && kHead == 64;
  static constexpr bool kTakesTurns = false, kStreamsRightFirst = !kOwnsKeys;

  template <class S>
  static TS_DEVICE void run(const GradientProblem& g, const Work& work, Consumer<S>& consumer) {
    GradientTask<float, S> task(g, work, consumer);
    const LeftParts<kHead, S::kHoldsHigh> own_left(consumer.own_left()),
        own_right(consumer.own_right());
    task.start(own_right);

    Fragment<float, 1, kHead> grad_own;
    [[maybe_unused]] Fragment<float, 1, kHead> grad_v;
    while (task.has_tiles()) {
      // q then grad_out for an owner of keys, and v then k for an owner of queries.
      typename decltype(task)::Gradients tile;
      const int first = consumer.take_tile();
      begin_products();
      start_dots<kOwnsKeys>(kOwnsKeys ? tile.weights : tile.grads, kOwnsKeys ? own_left : own_right,
                            consumer.left(first));
      commit_products();
      const int second = consumer.take_tile();
      begin_products();
      start_dots<kOwnsKeys>(kOwnsKeys ? tile.grads : tile.weights, kOwnsKeys ? own_right : own_left,
                            consumer.left(second));
      commit_products();
      if constexpr (!kOwnsKeys) {
        wait_for_products<1>();
        consumer.release(first);
      }
      const auto place = task.advance(first);
      wait_for_products<0>(tile.weights, tile.grads);
      task.to_scores(tile, place);
      task.to_gradients(tile, place);

      if constexpr (kOwnsKeys) {
        add_weighted(grad_own, tile.grads, consumer.left(first));
        consumer.release(first);
        add_weighted(grad_v, tile.weights, consumer.left(second));
      } else {
        add_weighted(grad_own, tile.grads, consumer.left(second));
      }
      consumer.release(second);
    }
    keep_to_here(own_left, work);
    keep_to_here(own_right, work);
    task.finish(grad_own, grad_v);
  }
};

}  // namespace

void attention_backward_float32(const GradientProblem& g, const Launcher& launch) {
  const auto run = [&](float, auto head, auto variant) {
    using V = decltype(variant);
    launch_backward<BackwardFloat32<head(), V, false>, BackwardFloat32<head(), V, true>>(g, launch);
  };
  with_float32_variant<Compiled<Plain, 64, 128>, Compiled<Flexible, 64, 128>>(g.forward, run);
}

}  // namespace ts::cuda::sm90

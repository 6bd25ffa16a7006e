// float32 attention for many queries, padded, packed or cached, on sm_90a.
//
// One launch splits q, k and v into bf16 parts (parts.cuh), and the pipeline takes those as rows
// three times as wide. A consumer warpgroup owns 64 queries of one head, and makes its weights
// while the tensor cores work for the other. Bound by wgmma, at a sixth of its rate for halves.
#include "cuda/attention/common/warp_attention.cuh"
#include "cuda/attention/sm90/kernel.cuh"

namespace ts::cuda::sm90 {
namespace {

template <int kHead, class V>
struct PrefillFloat32
    : PipelineShape<Pass::kForward, V, kParts * kHead, /*kConsumers=*/2, /*kTile=*/kBox,
                    /*kStages=*/kHead == 64 ? 2 : 1> {
  static constexpr bool kTakesTurns = kHead > 64;

  template <class S>
  static TS_DEVICE void run(const AttentionProblem& p, const Work& work, Consumer<S>& consumer) {
    using Warp = WarpAttention<float, kHead, 1, S::kTile>;
    using Weights = typename Warp::Weights;
    const Task& task = consumer.task();
    const int any_end = uniform(task.any_end), all_begin = uniform(task.all_begin),
              all_end = uniform(task.all_end);
    Walk<S> walk = consumer.walk(p, work);
    consumer.pass(walk, uniform(task.any_begin) - S::kTile + 1);

    Warp warp;
    const LeftParts<kHead, true> queries(consumer.own_left());
    while (walk.step < any_end) {
      const int key = walk.column(), k = consumer.take_tile();
      Weights scores;
      consumer.begin_turn();
      begin_products();
      start_dots(scores, queries, consumer.left(k));
      commit_products();
      consumer.end_turn();
      consumer.prepare_site(p, work, task.head, key);
      walk.advance();
      wait_for_products<0>(scores);
      consumer.release(k);

      const Patch patch = consumer.patch(task.head, key);
      V::modify(p, scores, consumer.template site<Weights>(task.head, key));
      walk.kept.hide(scores, key);
      if (key < all_begin || key + S::kTile > all_end) scores.keep_band(p.band, patch);
      warp.to_weights(scores, p.to_log2);
      if (V::template uses<Dropping>(p))
        scores.drop(p.dropout, p.dropout_stream(task.sequence, task.head), patch);

      const int v = consumer.take_tile();
      add_weighted(warp.values, scores, consumer.right(v));
      consumer.release(v);
    }
    keep_to_here(queries, work);

    consumer.store_result(p, warp);
    consumer.pass(walk);
  }
};

}  // namespace

void attention_prefill_float32(const AttentionProblem& p, const Launcher& launch) {
  const auto run = [&](float, auto head, auto variant) {
    launch_forward<PrefillFloat32<head(), decltype(variant)>>(p, launch);
  };
  with_float32_variant<Compiled<Plain, 64, 128>, Compiled<Flexible, 64, 128>>(p, run);
}

}  // namespace ts::cuda::sm90

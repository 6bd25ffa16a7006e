// float32 attention for many queries, padded, packed or cached, on sm_90a.
//
// One launch splits q, k and v into bf16 parts (parts.cuh), and the pipeline takes those as rows
// three times as wide. A consumer warpgroup owns 64 queries of one head, and makes its weights
// while the tensor cores work for the other. Bound by wgmma, at a sixth of its rate for halves.
#include "cuda/attention/common/warp_attention.cuh"
#include "cuda/attention/sm90/consumer.cuh"

namespace ts::cuda::sm90 {
namespace {

template <int kHead>
struct Shape : PipelineShape<Pass::kForward, kParts * kHead, /*kConsumers=*/2, /*kTile=*/kBox,
                             /*kStages=*/kHead == 64 ? 2 : 1> {
  static constexpr bool kTakesTurns = kHead > 64;
};

template <class V, int kHead, class S>
TS_DEVICE void attend(const AttentionProblem& p, const Work& work, Consumer<S>& consumer) {
  using Warp = WarpAttention<float, kHead, 1, S::kTile>;
  using Weights = typename Warp::Weights;
  const Task& task = consumer.task();
  const int any_end = uniform(task.any_end), all_begin = uniform(task.all_begin),
            all_end = uniform(task.all_end);
  Walk<S> walk(p, work, uniform(task.b), uniform(task.begin), uniform(task.end));
  consumer.pass(walk, uniform(task.any_begin) - S::kTile + 1);

  Warp warp;
  const LeftParts<kHead, true> queries(consumer.own(0));
  while (walk.column < any_end) {
    const int key = walk.column, k = consumer.take_tile();
    Weights scores;
    consumer.begin_turn();
    begin_products();
    start_dots(scores, queries, consumer.tile(k));
    commit_products();
    consumer.end_turn();
    walk.advance();
    wait_for_products<0>(scores);
    consumer.release(k);

    const Patch patch = consumer.patch(task.head, key);
    V::modify(p, scores, patch.elements<Weights>());
    walk.kept.hide(scores, key);
    if (key < all_begin || key + S::kTile > all_end) scores.keep_band(p.band, patch);
    warp.to_weights(scores, score_to_log2(p));
    if (V::template uses<Dropping>(p))
      scores.drop(p.dropout, p.dropout_stream(task.sequence, task.head), patch);

    const int v = consumer.take_tile();
    add_weighted(warp.values, scores, consumer.tile(v));
    consumer.release(v);
  }
  keep_to_here(queries, work);

  consumer.store_result(p, warp);
  consumer.pass(walk, walk.end);
}

template <int kHead, class V>
__global__ __launch_bounds__(Shape<kHead>::kThreads,
                             1) void prefill_float32(const __grid_constant__ AttentionProblem p,
                                                     const __grid_constant__ Work work) {
  run_pipeline<Shape<kHead>>(p, work, [&](auto& consumer) { attend<V, kHead>(p, work, consumer); });
}

}  // namespace

void attention_prefill_float32(const AttentionProblem& p, const Launcher& launch) {
  with_float32_variant<Compiled<Plain, 64, 128>, Compiled<Flexible, 64, 128>>(
      p, /*few=*/false, [&](float, auto head, auto variant) {
        Work work{};
        split_into_parts(p, head(),
                         {{work.own[0], p.q, Rowwise::kQueries, p.dim},
                          {work.streamed[0], p.k, Rowwise::kKeys, p.dim},
                          {work.streamed[1], p.v, Rowwise::kKeys, p.v_dim}},
                         launch);
        work.key_mask = pack_key_mask(p, launch);
        launch_pipeline<Shape<head()>>(prefill_float32<head(), decltype(variant)>, p, p,
                                       {0, 1, p.batch * p.q_heads()}, work, launch);
      });
}

}  // namespace ts::cuda::sm90

// The gradients of long fp16 and bf16 attention at head size 128, on sm_90a, with five products
// where backward.cu makes seven.
//
// Two consumers (pipeline.cuh) own 64 keys each, and stream the queries from the last to the first.
// They sum grad_k and grad_v in registers, and leave each tile's dS in shared memory. From both
// those, each works out half the columns of what the 128 keys add to grad_q, and posts that to be
// added in a fixed order (query_sums.cuh). Their turns at the tensor cores are all the order that
// dS needs: the first consumer is half a turn ahead, so it adds to grad_q one tile late.
// Bound by wgmma and by shared memory's bandwidth.
#include "cuda/attention/sm90/gradient_task.cuh"
#include "cuda/attention/sm90/kernel.cuh"

namespace ts::cuda::sm90 {
namespace {

template <class T, class V>
struct BackwardOnePass : PipelineShape<Pass::kAllGradients, V, QuerySums::kDim, /*kConsumers=*/2,
                                       /*kTile=*/kBox, /*kStages=*/1> {
  static constexpr bool kTakesTurns = true, kWalksBack = true;

  template <class S>
  static TS_DEVICE void run(const GradientProblem& g, const Work& work, Consumer<S>& consumer) {
    const AttentionProblem& p = g.forward;
    GradientTask<T, S> task(g, work, consumer);
    task.start(consumer.own_right());
    Fragment<T, 1, S::kDim> grad_k, grad_v;
    if (!task.has_tiles()) return task.finish(grad_k, grad_v);

    const bool is_late = consumer.index == 0;
    const uint32_t kept = task.kept_rows();
    const int key_block = uniform(consumer.task().row) / (2 * kBox), b = uniform(consumer.task().b);
    const auto label_of = [&](int head, int query) -> Outbox::Label {
      const int tile = (b * int(p.q_heads()) + head) * work.sums.tiles + query / kBox;
      const int first_key = p.band.keys_of<int>(query, p.queries, p.capacity).begin;
      return {tile * QuerySums::kPerTile + consumer.index, key_block,
              first_key >= key_block * 2 * kBox};
    };
    const auto start_addend = [&](Fragment<T, 1, kBox>& addend, int lap) {
      start_transposed<false>(addend, consumer.score_gradients(lap, 0), consumer.own_columns(0));
      start_transposed<true>(addend, consumer.score_gradients(lap, 1), consumer.own_columns(1));
      commit_products();
    };

    int left = consumer.kNoSlot, lap = 0, last_head = -1, last_query = 0;
    consumer.begin_turn();
    do {
      const int summed = left;
      left = consumer.take_tile();
      const int right = consumer.take_tile();
      typename decltype(task)::Gradients tile;
      wait_for_products<0>(grad_k, grad_v);
      begin_products();
      start_dots(tile.weights, consumer.own_left(), consumer.left(left));
      commit_products();
      start_dots(tile.grads, consumer.own_right(), consumer.right(right));
      commit_products();
      consumer.end_turn();
      if (summed != consumer.kNoSlot) consumer.release(summed), consumer.release(summed + 1);

      const auto place = task.advance(left);
      wait_for_products<1>(tile.weights);
      task.to_scores(tile, place);
      wait_for_products<0>(tile.weights, tile.grads);
      task.to_gradients(tile, place);
      if (kept != 0xFFFF)
        tile.grads.for_each(
            [&](float& x, int r, int) { x = kept >> tile.grads.row(r) & 1 ? x : 0.f; });
      Packed<kBox> grads, weights;
      grads.round(tile.grads);
      weights.round(tile.weights);
      grads.store(consumer.score_gradients(lap, consumer.index));
      publish_to_async_units();

      Fragment<T, 1, kBox> addend;
      consumer.begin_turn();
      begin_products();
      start_addend(addend, lap ^ is_late);
      start_weighted(grad_k, grads, consumer.left(left));
      start_weighted(grad_v, weights, consumer.right(right));
      commit_products();
      const int head = is_late ? last_head : place.head;
      const auto label =
          label_of(head, is_late ? last_query : place.column);
      wait_for_products<1>(addend);
      if (head >= 0) consumer.post(addend, label);
      last_head = place.head, last_query = place.column, lap ^= 1;
    } while (task.has_tiles());
    consumer.end_turn();
    wait_for_products<0>(grad_k, grad_v);
    consumer.release(left), consumer.release(left + 1);

    // After this turn nobody reads the keys, whose place the gradients take on their way out.
    consumer.begin_turn();
    if (is_late) {
      Fragment<T, 1, kBox> addend;
      begin_products();
      start_addend(addend, lap ^ 1);
      wait_for_products<0>(addend);
      consumer.post(addend, label_of(last_head, last_query));
    }
    consumer.end_turn();
    task.finish(grad_k, grad_v);
  }
};

}  // namespace

void attention_backward_one_pass(const GradientProblem& g, const Launcher& launch) {
  const AttentionProblem& p = g.forward;
  Work work{};
  describe_operands(p, QuerySums::kDim,
                    {{work.own[0], p.k, Rowwise::kKeys, p.dim},
                     {work.own[1], p.v, Rowwise::kKeys, p.v_dim},
                     {work.streamed[0], p.q, Rowwise::kQueries, p.dim},
                     {work.streamed[1], g.grad_out, Rowwise::kQueries, p.v_dim}},
                    launch);
  work.terms = launch.allocate_array<QueryTerms>(p.batch * p.q_heads() * p.queries);
  work.sums = start_query_sums(g, work.terms, launch);
  with_half_variant<Compiled<Plain, 128>, Compiled<Capped, 128>>(
      p, [&](auto element, auto, auto variant) {
        launch_pipeline<BackwardOnePass<decltype(element), decltype(variant)>>(
            g, g.heads_of_turn(0), work, launch);
      });
  finish_query_sums(g, work.sums, launch);
}

}  // namespace ts::cuda::sm90

// fp16 and bf16 attention for many queries, in every layout, on sm_90a.
//
// A consumer warpgroup (pipeline.cuh) owns 64 queries of one head. It starts the weighted values of
// one tile and the scores of the next together, and makes the weights while the tensor cores work
// for the other consumers. Bound by wgmma, and at head size 64 by exponentials just as much.
#include "cuda/attention/sm90/kernel.cuh"
#include "cuda/attention/sm90/online_softmax.cuh"

namespace ts::cuda::sm90 {
namespace {

template <int kDim, class V>
constexpr int kTileOf = V::kIsFlexible || (kDim > 128 && !V::kHasNarrowValues) ? 64 : 128;

// A third stage lets short items start their fetches while two are still in hand.
template <int kDim, class V>
constexpr int kStagesOf = kDim == 64                           ? 3
                          : kDim == 256 || V::kHasNarrowValues ? 1
                                                               : 2;

template <class T, int kDim, class V>
struct Prefill : PipelineShape<Pass::kForward, V, kDim,
                               /*kConsumers=*/kDim == 64 && kIsLight<V> ? 3 : 2, kTileOf<kDim, V>,
                               kStagesOf<kDim, V>, kBiasBytesOf<V>> {
  static constexpr bool kHoldsQueries =
      kIsLight<V> && (kDim == 128 || (kDim == 192 && !V::kHasNarrowValues));
  static constexpr bool kTakesTurns = kDim > 64;
  // Whether a tile's scores come first, to be modified while the last tile's values are summed.
  static constexpr bool kModifiesEarly = !V::kIsPlain;
  // ALiBi's scores rise towards the diagonal. From there on down, a row's first reference lasts.
  static constexpr bool kWalksBack = std::is_same_v<V, Sloped>;
  static constexpr Pages kPages =
      V::kIsFlexible || (kIsLight<V> && !V::template kHas<DenseMask>) ? V::kPages : Pages::kNever;

  template <class S>
  static TS_DEVICE void run(const AttentionProblem& p, const Work& work, Consumer<S>& consumer) {
    using Softmax = OnlineSoftmax<T, S::kValueDim, S::kTile>;
    using Dots = typename Softmax::Dots;
    const Task& task = consumer.task();
    const int any_end = uniform(task.any_end), all_begin = uniform(task.all_begin),
              all_end = uniform(task.all_end);
    const float to_log2 = p.to_log2;
    Walk<S> walk = consumer.walk(p, work);
    consumer.pass(walk, uniform(task.any_begin) - S::kTile + 1);

    Softmax softmax;
    const auto queries = left_operand<S::kHoldsQueries>(consumer.own_left());
    const uint64_t stream =
        V::template uses<Dropping>(p) ? p.dropout_stream(task.sequence, task.head) : 0;
    const auto prepare_site = [&] {
      if (walk.step < any_end) consumer.prepare_site(p, work, task.head, walk.column());
    };
    prepare_site();
    consumer.begin_turn();
    if (walk.step < any_end) {
      int v = consumer.kNoSlot;
      Packed<S::kTile> weights;
      const auto start_sums = [&] {
        start_weighted(softmax.values, weights, consumer.right(v));
        commit_products();
      };
      do {
        const int key = walk.column(), summed = v;
        const bool is_cut = walk.step < all_begin || walk.step + S::kTile > all_end;
        const int k = consumer.take_tile();
        Dots scores;
        begin_products();
        start_dots(scores, queries, consumer.left(k));
        commit_products();
        if (kModifiesEarly) summed != consumer.kNoSlot ? start_sums() : commit_nothing();
        consumer.end_turn();

        v = consumer.take_tile();
        walk.advance();
        const auto finish_sums = [&] {
          wait_for_products<0>(softmax.values, scores);
          if (summed != consumer.kNoSlot) consumer.release(summed);
        };
        kModifiesEarly ? wait_for_products<1>(scores) : finish_sums();
        consumer.release(k);
        V::modify(p, scores, consumer.template site<Dots>(task.head, key));
        prepare_site();
        walk.kept.hide(scores, key);
        if (is_cut) scores.keep_band(p.band, consumer.patch(task.head, key));

        if (kModifiesEarly) finish_sums();
        softmax.weigh(scores, weights, to_log2);
        if (V::template uses<Dropping>(p)) {
          Dots::template for_each_draw<false>(p.dropout, stream, task.row + consumer.warp_offset(),
                                              key, [&](int r, int i, bool keep) {
                                                if (!keep)
                                                  weights(r, i) &= i % 2 ? 0x0000FFFF : 0xFFFF0000;
                                              });
        }

        consumer.begin_turn();
        if (!kModifiesEarly) begin_products(), start_sums();
      } while (walk.step < any_end);
      if (kModifiesEarly) begin_products(), start_sums();
      consumer.end_turn();
      wait_for_products<0>(softmax.values);
      consumer.release(v);
      keep_to_here(queries, work);
    } else {
      consumer.end_turn();
    }

    consumer.store_result(p, softmax);
    consumer.pass(walk);
  }
};

}  // namespace

void attention_prefill(const AttentionProblem& p, const Launcher& launch) {
  const auto run = [&](auto element, auto dim, auto variant) {
    launch_forward<Prefill<decltype(element), dim(), decltype(variant)>>(p, launch);
  };
  with_half_variant<
      Compiled<NarrowValues<Plain>, 192>, Compiled<Contiguous<Plain>, 64, 128, 192, 256>,
      Compiled<Paged<Plain>, 64, 128, 256>, Compiled<Dropped, 64, 128>,
      Compiled<Capped, 64, 128, 256>, Compiled<Sloped, 64, 128>, Compiled<Masked, 64, 128>,
      Compiled<Biased, 64, 128>, Compiled<Flexible, 64, 128, 256>>(p, run);
}

}  // namespace ts::cuda::sm90

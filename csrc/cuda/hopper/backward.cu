// The gradients of fp16 and bf16 attention, padded or packed, on sm_90a.
//
// The same two runs as in attention_backward.cu, so nothing is added atomically and results repeat.
// A consumer warpgroup (pipeline.cuh) owns 64 queries in the first and 64 keys in the second. While
// it turns dot products into P and dS, the tensor cores work for the others. Bound by wgmma.
#include "cuda/hopper/consumer.cuh"
#include "cuda/score_gradients.cuh"

namespace ts::cuda::hopper {
namespace {

template <int kDim, Variant kVariant, bool kOwnsKeys>
struct Shape : PipelineShape<kOwnsKeys ? Pass::kKeyGradient : Pass::kQueryGradient, kDim,
                             /*kConsumers=*/kDim == 64 && kVariant == Variant::kPlain ? 3 : 2,
                             /*kTile=*/64, /*kStages=*/2> {
  static constexpr bool kHoldsOwnTiles = kVariant == Variant::kPlain && !kOwnsKeys;
  // Whether a tile's sums must be done before the next tile's dot products have registers.
  static constexpr bool kDrains = kVariant == Variant::kPlain || (kOwnsKeys && kDim == 128);
  static constexpr bool kTakesTurns = kOwnsKeys || kDim == 128;
};

// Works out the terms of this thread's two queries, and saves them for the second run.
template <class T, class S, class Left>
TS_DEVICE void find_terms(const AttentionProblem& p, const Work& work, Consumer<S>& consumer,
                          const Left& grad_out, QueryTerms (&terms)[2]) {
  const Task& task = consumer.task();
  int mine = 0;
#pragma unroll 1
  for (int other = 0; other < S::kConsumers; ++other) {
    const int slot = consumer.take_tile();
    if (other == consumer.index) {
      mine = slot;
    } else {
      consumer.release(slot);
    }
  }
  if (uniform(task.row >= task.rows)) return consumer.release(mine);

  Fragment<T, 1, kBox> dots;
  begin_products();
  start_dots(dots, grad_out, typename Consumer<S>::OwnTile{consumer.tile(mine).tile});
  commit_products();
  wait_for_products<0>(dots);
  consumer.release(mine);
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = consumer.warp_offset() + dots.row(r);
    float diagonal = 0.f;
#pragma unroll
    for (int warp = 0; warp < 4; ++warp) {
      const int i = 4 * warp + 2 * r;
      if (consumer.warp_offset() == 16 * warp) diagonal = row % 2 ? dots(r, i + 1) : dots(r, i);
    }
    terms[r] = terms_of(p, consumer.notes().totals[consumer.stage][consumer.index][row],
                        __shfl_sync(kFullWarp, diagonal, row % 8 / 2, 4));
    if (lane_id() % 4 == 0 && task.row + row < task.rows)
      work.terms[p.flat_row(task.b, task.head, task.first_row + task.row + row)] = terms[r];
  }
}

template <class T, Variant kVariant, class S>
TS_DEVICE void differentiate(const GradientProblem& g, const Work& work, Consumer<S>& consumer) {
  constexpr bool kOwnsKeys = S::kOwnsKeys;
  using Gradients = ScoreGradients<T, 1, S::kTile, kVariant, kOwnsKeys>;
  using Sums = Fragment<T, 1, S::kDim>;
  const AttentionProblem& p = g.forward;
  const Task& task = consumer.task();
  const int any_end = uniform(task.any_end), all_begin = uniform(task.all_begin),
            all_end = uniform(task.all_end);
  Walk<S> walk(p, work, uniform(task.b), uniform(task.begin), uniform(task.end));

  const auto own_left = left_operand<S::kHoldsOwnTiles>(consumer.own(0));
  const auto own_right = left_operand<S::kHoldsOwnTiles>(consumer.own(1));
  [[maybe_unused]] QueryTerms terms[2] = {};
  if constexpr (!kOwnsKeys) find_terms<T>(p, work, consumer, own_right, terms);
  const bool has_huge_row = __any_sync(kFullWarp, terms[0].early != 0.f || terms[1].early != 0.f);
  consumer.pass(walk, uniform(task.any_begin) - S::kTile + 1);

  // A hidden key that the warp owns is computed like any other, and its gradients discarded.
  const auto kept_rows = [&]() -> uint32_t {
    const int row = task.row + consumer.warp_offset(), count = clamp(task.rows - row, 0, 16);
    if (count == 0 || task.any_end == 0) return 0;
    return (1 << count) - 1 & KeyBits(kOwnsKeys ? work.key_mask : KeyMask{}, task.b).from<16>(row);
  };
  const uint64_t first_stream = drops<kVariant>(p) ? p.dropout_stream(task.sequence, 0) : 0;
  Sums grad_own;
  [[maybe_unused]] Sums grad_v;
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
  if (walk.column < any_end) {
    do {
      const int column = walk.column, summed = left;
      const int head = kOwnsKeys ? task.head * walk.heads + walk.head : task.head;
      const bool is_cut = column < all_begin || column + S::kTile > all_end;
      left = consumer.take_tile();
      const int right = consumer.take_tile();
      if (S::kDrains) finish_sums();
      Gradients tile;
      begin_products();
      start_dots(tile.weights, own_left, consumer.tile(left));
      start_dots(tile.grads, own_right, consumer.tile(right));
      commit_products();
      consumer.end_turn();

      if (!S::kDrains) wait_for_products<1>();
      if (summed != consumer.kNoSlot) release_summed(summed);
      walk.advance();
      bool has_huge = has_huge_row;
      if constexpr (kOwnsKeys) {
        bool any = false;
#pragma unroll
        for (int run = 0; run < S::kTile; run += 32)
          any |= consumer.notes().early[left / 2][run + lane_id()] != 0.f;
        has_huge = __any_sync(kFullWarp, any);
      }
      wait_for_products<0>(tile.weights, tile.grads);
      if (!kOwnsKeys) consumer.release(right);

      if constexpr (kVariant == Variant::kFlexible)
        tile.scale_bias_and_mask(p, !work.key_mask.words, consumer.patch(head, column));
      walk.kept.hide(tile.weights, column);
      if (is_cut)
        tile.weights.keep_band(kOwnsKeys ? p.band.transposed() : p.band,
                               consumer.patch(head, column));
      if (has_huge) {
        tile.weights.for_each([&](float& s, int r, int i) {
          if constexpr (kOwnsKeys) {
            s -= consumer.notes().early[left / 2][tile.weights.column(i)];
          } else {
            s -= terms[r].early;
          }
        });
      }
      tile.differentiate(g, consumer.patch(head, column), first_stream + head,
                         kVariant == Variant::kFlexible ? kept_rows() : 0, [&](int r, int i) {
                           if constexpr (kOwnsKeys) {
                             return consumer.notes().terms[left / 2][tile.weights.column(i)];
                           } else {
                             return float2{terms[r].offset, terms[r].mean};
                           }
                         });

      Packed<S::kTile> grads;
      [[maybe_unused]] Packed<S::kTile> weights;
      grads.round(tile.grads);
      if constexpr (kOwnsKeys) weights.round(tile.weights);
      consumer.begin_turn();
      begin_products();
      start_weighted(grad_own, grads, consumer.tile(left));
      if constexpr (kOwnsKeys) start_weighted(grad_v, weights, consumer.tile(right));
      commit_products();
    } while (walk.column < any_end);
    consumer.end_turn();
    finish_sums();
    release_summed(left);
    keep_to_here(own_left, work);
    keep_to_here(own_right, work);
  } else {
    consumer.end_turn();
  }

  if (uniform(task.row < task.rows)) {
    const uint32_t kept = kept_rows();
    const auto store = [&](Sums& sums, int i, const View& to, int size, float factor) {
      consumer.store(sums, i, to, size,
                     [&](int r) { return kept >> Sums::row(r) & 1 ? factor : 0.f; });
    };
    store(grad_own, 0, kOwnsKeys ? g.grad_k : g.grad_q, p.dim, p.scale * p.dropout.gain);
    if constexpr (kOwnsKeys) store(grad_v, 1, g.grad_v, p.v_dim, p.dropout.gain);
  }
  consumer.pass(walk, walk.end);
}

template <class T, int kDim, Variant kVariant, bool kOwnsKeys>
__global__ __launch_bounds__(Shape<kDim, kVariant, kOwnsKeys>::kThreads,
                             1) void backward(const __grid_constant__ GradientProblem g,
                                              const __grid_constant__ Work work) {
  run_pipeline<Shape<kDim, kVariant, kOwnsKeys>>(
      g.forward, work, [&](auto& consumer) { differentiate<T, kVariant>(g, work, consumer); });
}

template <bool kOwnsKeys>
void launch_backward(const GradientProblem& g, Heads heads, const Work& work,
                     const Launcher& launch) {
  using Sizes = HeadSizes<64, 128>;
  with_large_variant<Sizes, Sizes>(g.forward, [&](auto element, auto dim, auto variant) {
    launch_pipeline<Shape<dim(), variant(), kOwnsKeys>>(
        backward<decltype(element), dim(), variant(), kOwnsKeys>, g, g.forward, heads, work,
        launch);
  });
}

}  // namespace

void attention_backward(const GradientProblem& g, const Launcher& launch) {
  const AttentionProblem& p = g.forward;
  const int64_t heads = p.batch * p.q_heads();
  Work work{};
  work.own[0] = Operand(p.q, p.batch, p.q_heads(), p.queries, p.dim);
  work.own[1] = Operand(g.grad_out, p.batch, p.q_heads(), p.queries, p.v_dim);
  work.streamed[0] = Operand(p.k, p.batch, p.kv_heads, p.capacity, p.dim);
  work.streamed[1] = Operand(p.v, p.batch, p.kv_heads, p.capacity, p.v_dim);
  work.out = Operand(p.out, p.batch, p.q_heads(), p.queries, p.v_dim);
  work.key_mask = pack_key_mask(p, launch);
  work.terms = launch.allocate_array<QueryTerms>(heads * p.queries);
  launch_backward<false>(g, {0, 1, heads}, work, launch);
  std::swap(work.own, work.streamed);
  for (int64_t turn = 0; turn < g.turns(); ++turn)
    launch_backward<true>(g, g.heads_of_turn(turn), work, launch);
}

}  // namespace ts::cuda::hopper

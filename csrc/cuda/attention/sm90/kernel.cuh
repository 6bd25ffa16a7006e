// The kernel that runs the pipeline, and its launches for either pass.
#pragma once

#include "cuda/attention/sm90/consumer.cuh"

namespace ts::cuda::sm90 {

TS_INLINE const AttentionProblem& forward_of(const AttentionProblem& p) { return p; }
TS_INLINE const AttentionProblem& forward_of(const GradientProblem& g) { return g.forward; }

// Gives each warpgroup its role. Consumers call S::run for each task.
template <class S, class Problem>
__global__ __launch_bounds__(S::kThreads, 1) void pipeline(const __grid_constant__ Problem problem,
                                                           const __grid_constant__ Work work) {
  static_assert(sizeof(Shared<S>) <= kSharedLimit);
  extern __shared__ __align__(1024) char memory[];
  // Otherwise the compiler works the address out again before each use, from a slow register.
  auto& shared =
      *static_cast<Shared<S>*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
  const int warp = uniform(threadIdx.x / 32);
  if (warp == 1 && is_elected()) {
    for (int i = 0; i < S::kOwnTiles; ++i) work.own[i].prefetch();
    for (const Operand& operand : work.streamed) operand.prefetch();
  }
  if (warp == 0 && is_elected()) {
    shared.own_ring.set_up(4 * S::kConsumers);
    shared.ring.set_up(4 * S::kConsumers);
    publish_barriers();
  }
  __syncthreads();
  // Only setting up overlaps the last launch, so this one is safe after any.
  await_last_launch();
  allow_next_launch();

  if (warp < 4) {
    if constexpr (S::kConsumers > 1) shrink_registers<S::kProducerRegisters>();
    if (warp == 0) Producer<S>(forward_of(problem), work, shared).run();
  } else {
    if constexpr (S::kConsumers > 1) grow_registers<S::kConsumerRegisters>();
    Consumer<S> consumer(shared, warp / 4 - 1);
    for (; consumer.take_task(); consumer.release_task()) S::run(problem, work, consumer);
    if (consumer.index == 0) consumer.begin_turn();
  }
}

// Plans a launch over `heads`: items as small as they can be without taking more rounds.
template <class S, class Problem>
void launch_pipeline(const Problem& problem, Heads heads, Work work, const Launcher& launch) {
  const AttentionProblem& p = forward_of(problem);
  const int blocks = launch.gpu().multiprocessors;
  const auto row_blocks = [&](int units) {
    return p.is_paged() ? ceil_div(p.queries, units * kBox)
                        : p.row_blocks(S::kRowwise, units * kBox);
  };
  const auto items = [&](int units) { return heads.count * row_blocks(units); };
  // Under a causal mask, a long item and a short one take as long as the longest alone.
  const bool is_triangular =
      p.band.right == 0 && p.band.left >= p.capacity && 2 * p.queries > p.capacity;
  const auto room = [&](int units) {
    return is_triangular ? greater<int64_t>(2 * blocks, items(units))
                         : round_up(items(units), blocks);
  };
  work.units = S::kConsumers;
  while (work.units > 1 && items(work.units - 1) <= room(work.units)) --work.units;
  work.schedule = Schedule(p, S::kRowwise, heads, row_blocks(work.units), launch.gpu());
  work.group = Divisor(S::kOwnsKeys ? 1 : p.group);
  const int64_t count = work.schedule.blocks();
  work.tickets = count > 2 * blocks ? launch.counters() + kCounters - 1 : nullptr;
  const Grid grid(lesser<int64_t>(count, blocks), 1, /*overlaps=*/true);
  launch(pipeline<S, Problem>, grid, S::kThreads, sizeof(Shared<S>), problem, work);
}

template <class S>
void launch_forward(const AttentionProblem& p, const Launcher& launch) {
  Work work{};
  describe_operands(p, S::kDim,
                    {{work.own[0], p.q, Rowwise::kQueries, p.dim},
                     {work.streamed[0], p.k, Rowwise::kKeys, p.dim},
                     {work.streamed[1], p.v, Rowwise::kKeys, p.v_dim}},
                    launch);
  work.key_mask = pack_key_mask(p, launch);
  work.mask = summarise_mask(p, /*by_keys_too=*/false, launch).by_queries;
  launch_pipeline<S>(p, {0, 1, p.batch * p.q_heads()}, work, launch);
}

template <class OwnsQueries, class... OwnKeys>
void launch_backward(const GradientProblem& g, const Launcher& launch) {
  const AttentionProblem& p = g.forward;
  const int64_t heads = p.batch * p.q_heads();
  Work work{};
  describe_operands(p, OwnsQueries::kDim,
                    {{work.own[0], p.q, Rowwise::kQueries, p.dim},
                     {work.own[1], g.grad_out, Rowwise::kQueries, p.v_dim},
                     {work.streamed[0], p.k, Rowwise::kKeys, p.dim},
                     {work.streamed[1], p.v, Rowwise::kKeys, p.v_dim},
                     {work.out, p.out, Rowwise::kQueries, p.v_dim}},
                    launch);
  work.key_mask = pack_key_mask(p, launch);
  work.terms = launch.allocate_array<QueryTerms>(heads * p.queries);
  const MaskSummary mask = summarise_mask(p, /*by_keys_too=*/true, launch);
  work.mask = mask.by_queries;
  launch_pipeline<OwnsQueries>(g, {0, 1, heads}, work, launch);
  std::swap(work.own, work.streamed);
  work.mask = mask.by_keys;
  for (int64_t turn = 0; turn < g.turns(); ++turn)
    (launch_pipeline<OwnKeys>(g, g.heads_of_turn(turn), work, launch), ...);
}

}  // namespace ts::cuda::sm90

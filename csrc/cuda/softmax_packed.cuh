// Softmax over a packed batch in one launch, without the host knowing any length.
//
// The flat tensor is cut into equal shares, and a thread block takes the rows that start in its
// share. Its first warp finds the sequences there and, for each, plans teams to fit the length.
// Elements that the lengths do not describe become NaN.
#pragma once

#include "cuda/sequences.cuh"
#include "cuda/softmax_row.cuh"

namespace ts::cuda {

constexpr int kPackedThreads = 448, kPackedBlocksPerSm = 2;

// The rows of one sequence that lie in a block's share. Kept in shared memory, not in registers.
struct Plan {
  Cursor cursor;
  Sequence rows_from;  // the sequence, starting at the first of those rows
  int rows;            // 0 once there are no more
  int team_size, teams;
  unsigned team_multiplier;  // thread * team_multiplier >> 20 is the thread's team
  bool streamed;

  // Moves on from `next` to a sequence that has rows starting in [begin, end).
  template <class T>
  TS_DEVICE void make(const SoftmaxProblem& p, const Lengths& lengths, Cursor next, int64_t begin,
                      int64_t end) {
    for (rows = 0; next.sequence.start < end && next.is_valid(p, lengths);
         next.advance(p, lengths)) {
      Sequence s = next.sequence;
      if (s.length == 0) continue;
      if (s.start < begin) s.start += round_up(begin - s.start, s.length);
      const int span = lesser(end, next.end(p)) - s.start;
      if (span <= 0) continue;
      const int wanted = threads_for_row<T>(s.length, s.start);
      rows_from = s;
      rows = ceil_div(span, int(s.length));
      streamed = wanted > kPackedThreads;
      team_size = min(wanted, kPackedThreads);
      teams = kPackedThreads / team_size;
      team_multiplier = ceil_div(1 << 20, team_size);
      break;
    }
    cursor = next;
  }
};

template <class Pass>
TS_DEVICE void planned_rows(const SoftmaxProblem& p, const Plan& plan) {
  __shared__ float2 exchange[2][kPackedThreads / 32];
  if (plan.streamed) {
    for (int r = 0; r < plan.rows; ++r) {
      streamed_row<Pass>(p, p.packed_row(plan.rows_from, r),
                         {int(threadIdx.x), kPackedThreads, 0, exchange[0]});
      __syncthreads();
    }
    return;
  }
  for (int first = 0, turn = 0;; first += plan.teams, turn ^= 1) {
    asm volatile("" ::: "memory");  // read the plan again rather than hold it in registers
    // Teams within one warp shuffle together, so they go round until the first of them is done.
    const int team = threadIdx.x * plan.team_multiplier >> 20,
              warps_first_team = threadIdx.x / 32 * 32 * plan.team_multiplier >> 20;
    if (warps_first_team >= min(plan.teams, plan.rows - first)) return;
    Row row = p.packed_row(plan.rows_from, min(first + team, plan.rows - 1));
    if (first + team >= plan.rows) row.width = row.visible.end = 0;
    const int leader = team * plan.team_size;
    resident_row<Pass>(p, row,
                       Team<false>{int(threadIdx.x) - leader, plan.team_size, 1 + team,
                                   exchange[turn] + leader / 32});
  }
}

template <class Pass>
__global__ __launch_bounds__(kPackedThreads, kPackedBlocksPerSm) void packed_softmax(
    const __grid_constant__ SoftmaxProblem p, const __grid_constant__ Lengths lengths, int share) {
  using T = typename Pass::Element;
  __shared__ Plan plan;
  const int64_t begin = int64_t{blockIdx.x} * share, end = lesser(begin + share, p.elements);
  if (threadIdx.x < 32) {
    const Cursor first =
        find_sequence(p, lengths, [&](const Sequence& s) { return s.start > begin; });
    if (threadIdx.x == 0) plan.make<T>(p, lengths, first, begin, end);
  }
  for (__syncthreads(); plan.rows > 0; __syncthreads()) {
    planned_rows<Pass>(p, plan);
    __syncthreads();
    if (threadIdx.x == 0) {
      Cursor next = plan.cursor;
      next.advance(p, lengths);
      plan.make<T>(p, lengths, next, begin, end);
    }
  }

  for (int64_t i = greater(begin, plan.cursor.sequence.start) + threadIdx.x; i < end;
       i += kPackedThreads) {
    reinterpret_cast<T*>(p.out)[i] = kNaN;
  }
}

template <class Pass>
void launch_packed(const SoftmaxProblem& p, const Lengths& lengths, const Launcher& launch) {
  // Fewer, larger shares spread the cost of the search; more let all multiprocessors finish
  // together.
  constexpr int kRounds = 8;
  const int64_t blocks = kRounds * kPackedBlocksPerSm * launch.gpu().multiprocessors;
  const int share = clamp<int64_t>(ceil_div(p.elements, blocks), 1 << 13, 1 << 24);
  launch(packed_softmax<Pass>, ceil_div(p.elements, share), kPackedThreads, 0, p, lengths, share);
}

}  // namespace ts::cuda

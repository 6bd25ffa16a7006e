// Softmax over a packed batch in one launch, without the host knowing any length.
//
// The flat tensor is cut into shares, and a thread block takes the rows that start in its share.
// It asks for them to be brought into the L2 cache at once, and meanwhile finds the sequences there
// and plans teams to fit each length. Elements that the lengths do not describe become NaN.
#pragma once

#include "cuda/sequences.cuh"
#include "cuda/softmax_row.cuh"

namespace ts::cuda {

// Two such blocks fill a multiprocessor, or four of half the size.
constexpr int kPackedThreads = 448;

// Large shares spread the cost of the search. Small ones come last, so that all multiprocessors
// finish together. A block prefetches `ahead` elements, and no more, or they would be evicted
// unread.
struct Shares {
  int large, small, large_count, ahead;

  TS_DEVICE Span of(int block, int64_t elements) const {
    const int before = min(block, large_count);
    const int64_t begin = int64_t{before} * large + int64_t{block - before} * small;
    return {begin, lesser(begin + (block < large_count ? large : small), elements)};
  }
};

// The rows of one sequence that lie in a block's share. Kept in shared memory, not in registers.
struct Plan {
  int64_t start, first_key;  // of the first of those rows
  int length, rows;
  int team_size, teams;
  unsigned team_multiplier;  // thread * team_multiplier >> 20 is the thread's team
  int share_left;            // elements from `start` to the share's end
  bool streamed;

  // False if there are no such rows.
  template <class T>
  TS_DEVICE bool make(const SoftmaxProblem& p, const Cursor& cursor, Span share) {
    const Sequence& s = cursor.sequence;
    if (s.length == 0 || s.start >= share.end || cursor.end(p) <= share.begin) return false;
    start = s.start + round_up(greater<int64_t>(share.begin - s.start, 0), s.length);
    first_key = s.first_key;
    length = s.length;
    rows = ceil_div(int(lesser(share.end, cursor.end(p)) - start), length);
    share_left = share.end - start;
    const unsigned wanted = threads_for_row<T>(length, s.start), size = min(wanted, blockDim.x);
    streamed = wanted > size;
    team_size = size;
    teams = blockDim.x / size;
    team_multiplier = ceil_div(1u << 20, size);
    return rows > 0;
  }

  TS_DEVICE Row row(const SoftmaxProblem& p, int r) const {
    return p.packed_row({length, start, first_key}, r);
  }
};

TS_DEVICE void prefetch_inputs(const SoftmaxProblem& p, int64_t first, int count) {
  prefetch(p.input.data + first * p.input.column, count * int(p.input.column));
  if (p.backward) prefetch(p.addend.data + first * p.addend.column, count * int(p.addend.column));
}

template <class Pass>
TS_DEVICE void planned_rows(const SoftmaxProblem& p, const Plan& plan, const Shares& shares) {
  __shared__ float2 exchange[2][kPackedThreads / 32];
  if (plan.streamed) {
    for (int r = 0; r < plan.rows; ++r) {
      streamed_row<Pass>(p, plan.row(p, r), {int(threadIdx.x), int(blockDim.x), 0, exchange[0]});
      __syncthreads();
    }
    return;
  }
  for (int first = 0, turn = 0;; first += plan.teams, turn ^= 1) {
    asm volatile("" ::: "memory");  // read the plan again rather than hold it in registers
    // Teams within one warp shuffle together, so they go round until the first of them is done.
    const int team = threadIdx.x * plan.team_multiplier >> 20,
              warps_first_team = threadIdx.x / 32 * 32 * plan.team_multiplier >> 20;
    if (warps_first_team >= min(plan.teams, plan.rows - first)) break;
    if (threadIdx.x == 0) {
      const int ahead = first * plan.length + shares.ahead;
      if (ahead < plan.share_left)
        prefetch_inputs(p, plan.start + ahead,
                        min(plan.teams * plan.length, plan.share_left - ahead));
    }
    Row row = plan.row(p, min(first + team, plan.rows - 1));
    if (first + team >= plan.rows) row.width = row.visible.end = 0;
    const int leader = team * plan.team_size;
    resident_row<Pass>(p, row,
                       Team<false>{int(threadIdx.x) - leader, plan.team_size, 1 + team,
                                   exchange[turn] + leader / 32});
  }
  if (plan.team_size > 32) __syncthreads();  // the next plan deals out barriers and slots anew
}

template <class Pass>
__global__ __launch_bounds__(kPackedThreads,
                             2) void packed_softmax(const __grid_constant__ SoftmaxProblem p,
                                                    const __grid_constant__ Lengths lengths,
                                                    const __grid_constant__ Shares shares) {
  using T = typename Pass::Element;
  __shared__ Plan plans[32];
  __shared__ Cursor unplanned;
  __shared__ unsigned planned;  // bit i: plans[i] has rows
  __shared__ bool more;
  __shared__ Span share;
  const Span own_share = shares.of(blockIdx.x, p.elements);
  if (threadIdx.x == blockDim.x - 1) {
    prefetch_inputs(p, own_share.begin, min(int(own_share.end - own_share.begin), shares.ahead));
    share = own_share;
  }
  approach(unplanned, p, lengths, [&](const Sequence& s) { return s.start > own_share.begin; });

  do {
    __syncthreads();
    if (threadIdx.x < 32) {  // each lane plans one sequence
      Cursor cursor = unplanned;
      cursor.index += lane_id();
      const int length = cursor.sequence.length = lengths[cursor.index];
      cursor.sequence.start += p.heads * sum_before_lane(int64_t{length} * length);
      if (p.key_count >= 0) cursor.sequence.first_key += sum_before_lane(length);
      const bool valid = cursor.is_valid(p, lengths);
      const unsigned with_rows =
          __ballot_sync(kFullWarp, valid && plans[lane_id()].make<T>(p, cursor, share));
      if (lane_id() == min(__popc(__ballot_sync(kFullWarp, valid)), 31)) {
        planned = with_rows;
        more = valid && cursor.end(p) < share.end;
        unplanned = valid ? cursor.next(p) : cursor;
      }
    }
    __syncthreads();
    for (unsigned left = planned; left; left &= left - 1)
      planned_rows<Pass>(p, plans[__ffs(left) - 1], shares);
  } while (more);

  for (int64_t i = greater(share.begin, unplanned.sequence.start) + threadIdx.x; i < share.end;
       i += blockDim.x) {
    reinterpret_cast<T*>(p.out)[i] = kNaN;
  }
}

template <class Pass>
void launch_packed(const SoftmaxProblem& p, const Lengths& lengths, const Launcher& launch) {
  using T = typename Pass::Element;
  const bool half_is_enough = threads_for_row<T>(lengths.longest | 1) <= kPackedThreads / 2;
  const int threads = half_is_enough ? kPackedThreads / 2 : kPackedThreads;
  const int per_byte = threads / (sizeof(T) * (p.backward ? 2 : 1));  // for a byte in each thread
  const int ahead = 64 * per_byte, small = 96 * per_byte,
            large = p.seqlens.count > 32 ? 2 * small : small;
  const int resident = launch.gpu().multiprocessors * 2 * kPackedThreads / threads;
  const int large_count = greater<int64_t>(p.elements / large - resident, 0);
  const int64_t blocks = large_count + ceil_div(p.elements - int64_t{large_count} * large, small);
  launch(packed_softmax<Pass>, blocks, threads, 0, p, lengths,
         Shares{large, small, large_count, ahead});
}

}  // namespace ts::cuda

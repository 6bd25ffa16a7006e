// Softmax over a packed batch in one launch, without the host knowing any length.
//
// The flat tensor is cut into ranges, and a thread block takes the rows that start in its range.
// It starts fetching them at once, and meanwhile finds the sequences there and plans groups to fit
// each length. Elements that the lengths do not describe become NaN.
#pragma once

#include "cuda/softmax/row.cuh"
#include "cuda/softmax/sequences.cuh"

namespace ts::cuda {

// Two such blocks fill a multiprocessor, or four of half the size.
constexpr int kPackedThreads = 448;

// Ranges are small, so that the GPU as a whole moves through memory in order, as a copy does. Short
// rows leave few bytes in flight, so their range is copied to shared memory, with this many
// elements more for the row that crosses its end. Others are prefetched into the L2 cache.
constexpr int kOverhang = 256;

// The rows of one sequence that lie in a block's range. Kept in shared memory, not in registers.
struct Plan {
  int64_t start, first_key;  // of the first of those rows
  int length, rows;
  int group_size, groups;
  unsigned group_multiplier;  // thread * group_multiplier >> 20 is the thread's group

  // No rows if there are none. No groups if a row is too wide for the block's registers.
  template <class T>
  static TS_DEVICE Plan of(const SoftmaxProblem& p, const Cursor& cursor, Span range) {
    const Sequence& s = cursor.sequence;
    if (s.length == 0 || s.start >= range.end || cursor.end(p) <= range.begin) return {};
    // One warp runs this while the block waits, so it keeps to 32 bits where it can.
    const int64_t skipped = greater<int64_t>(range.begin - s.start, 0);
    const unsigned width = s.length,
                   into_row = skipped >> 32 ? skipped % width : unsigned(skipped) % width;
    const int64_t first = s.start + skipped + (into_row ? width - into_row : 0);
    const int span = lesser(range.end, cursor.end(p)) - first;
    const unsigned wanted = threads_for_row<T, unsigned>(width, s.start),
                   size = min(wanted, blockDim.x);
    const unsigned multiplier = __fdividef(1 << 20, size) + 1;
    return {first,      s.first_key,
            int(width), span > 0 ? int(ceil_div(unsigned(span), width)) : 0,
            int(size),  wanted > size ? 0 : int(blockDim.x * multiplier >> 20),
            multiplier};
  }

  TS_DEVICE Row row(const SoftmaxProblem& p, int r) const {
    return p.packed_row({length, start, first_key}, r);
  }
};

// A block's range, and how much of it each input has in shared memory.
struct Fetched {
  Span range;
  int staged;  // elements; the backward pass's second input follows the first

  template <class T>
  static TS_DEVICE Fetched start(const SoftmaxProblem& p, int range_size, bool stages,
                                 char* memory) {
    const int64_t begin = int64_t{blockIdx.x} * range_size;
    const int left = lesser<int64_t>(range_size + kOverhang, p.elements - begin),
              count = min(left, range_size);
    const int staged = stages ? left & -kChunk : 0, bytes = staged * int{sizeof(T)};
    const auto fetch = [&](const Rows& input, uint32_t to) {
      const char* const from = input.data + begin * input.column;
      if (!stages && threadIdx.x == blockDim.x - 1) prefetch(from, count * int(input.column));
#if __CUDA_ARCH__ >= 800
      for (int i = 16 * threadIdx.x; i < bytes; i += 16 * blockDim.x)
        copy_async(to + i, from + i, true);
#endif
    };
    fetch(p.input, shared_address(memory));
    if (p.backward) fetch(p.addend, shared_address(memory) + bytes);
    return {{begin, begin + count}, staged};
  }
};

template <class Pass>
TS_DEVICE void planned_rows(const SoftmaxProblem& p, const Plan& plan, const Fetched& fetched,
                            const char* memory) {
  using T = typename Pass::Element;
  __shared__ float2 exchange[2][kPackedThreads / 32];
  for (int first = 0, turn = 0;; first += plan.groups, turn ^= 1) {
    asm volatile("" ::: "memory");  // read the plan again rather than hold it in registers
    // Groups within one warp shuffle together, so they go round until the first of them is done.
    const int group = threadIdx.x * plan.group_multiplier >> 20,
              warps_first_group = threadIdx.x / 32 * 32 * plan.group_multiplier >> 20;
    if (warps_first_group >= min(plan.groups, plan.rows - first)) break;
    Row row = plan.row(p, min(first + group, plan.rows - 1));
    if (first + group >= plan.rows) row.width = row.visible.end = 0;
    const int leader = group * plan.group_size,
              offset = unsigned(row.start) - unsigned(fetched.range.begin);
    const Staged staged{offset + plan.length <= fetched.staged, memory + offset * int{sizeof(T)},
                        fetched.staged * int{sizeof(T)}};
    resident_row<Pass>(p, row,
                       RowGroup<false>{int(threadIdx.x) - leader, plan.group_size, 1 + group,
                                       exchange[turn] + leader / 32},
                       {}, staged);
  }
  if (plan.group_size > 32) __syncthreads();  // the next plan deals out barriers and slots anew
}

template <class Pass>
__global__ __launch_bounds__(kPackedThreads,
                             2) void packed_softmax(const __grid_constant__ SoftmaxProblem p,
                                                    const __grid_constant__ Lengths lengths,
                                                    int range_size, bool stages) {
  using T = typename Pass::Element;
  extern __shared__ __align__(128) char memory[];
  __shared__ Fetched fetched;
  __shared__ Plan plans[32];
  // A sequence that wide is larger than a range, so it lies across the range's start or its end.
  __shared__ Plan too_wide[2];
  __shared__ Cursor unplanned;
  __shared__ unsigned planned;  // bit i: plans[i] has rows
  __shared__ bool more;

  const Fetched own = Fetched::start<T>(p, range_size, Pass::kIsOnGrid && stages, memory);
  if (threadIdx.x == 0) fetched = own, too_wide[0].rows = too_wide[1].rows = 0;
  approach(unplanned, p, lengths, [&](const Sequence& s) { return s.start > own.range.begin; });

  const Span& range = fetched.range;
  do {
    __syncthreads();
    if (threadIdx.x < 32) {  // each lane plans one sequence
      Cursor cursor = unplanned;
      cursor.index += lane_id();
      const int length = cursor.sequence.length = lengths[cursor.index];
      cursor.sequence.start += p.heads * sum_before_lane(int64_t{length} * length);
      if (p.key_count >= 0) cursor.sequence.first_key += sum_before_lane(length);
      const bool valid = cursor.is_valid(p, lengths);
      const Plan plan = valid ? Plan::of<T>(p, cursor, range) : Plan{};
      if (plan.rows)
        (plan.groups ? plans[lane_id()] : too_wide[cursor.sequence.start > range.begin]) = plan;
      const unsigned with_rows = __ballot_sync(kFullWarp, plan.rows && plan.groups);
      __syncwarp();  // every lane has read `unplanned`
      if (lane_id() == min(__popc(__ballot_sync(kFullWarp, valid)), 31)) {
        planned = with_rows;
        more = valid && cursor.end(p) < range.end;
        unplanned = valid ? cursor.next(p) : cursor;
      }
    }
    await_copies();
    for (unsigned left = planned; left; left &= left - 1)
      planned_rows<Pass>(p, plans[__ffs(left) - 1], fetched, memory);
  } while (more);

  for (int64_t i = greater(range.begin, unplanned.sequence.start) + threadIdx.x; i < range.end;
       i += blockDim.x) {
    reinterpret_cast<T*>(p.out)[i] = kNaN;
  }

  // These come last, so that the loop above need not leave them any registers.
  __shared__ float2 exchange[kPackedThreads / 32];
#pragma unroll 1
  for (int r = 0; r < too_wide[0].rows + too_wide[1].rows; ++r) {
    const Row row =
        r < too_wide[0].rows ? too_wide[0].row(p, r) : too_wide[1].row(p, r - too_wide[0].rows);
    streamed_row<std::conditional_t<Pass::kIsPlain, Pass, typename Pass::General>>(
        p, row, {int(threadIdx.x), kPackedThreads, 0, exchange});
    __syncthreads();
  }
}

template <class Pass>
void launch_packed(const SoftmaxProblem& p, const Lengths& lengths, const Launcher& launch) {
  using T = typename Pass::Element;
  const bool half_is_enough = threads_for_row<T>(lengths.longest | 1) <= kPackedThreads / 2;
  const int threads = half_is_enough ? kPackedThreads / 2 : kPackedThreads;
  const int inputs = p.backward ? 2 : 1;
  const bool short_rows = p.elements / p.heads < p.seqlens.count * 400 * 400;
  const bool stages = Pass::kIsOnGrid && short_rows && launch.gpu().code_version >= 90;
  // A search, which more than 32 sequences need, takes a larger range to pay for.
  const int bytes_per_thread = stages ? 176 : p.seqlens.count > 32 || !Pass::kIsOnGrid ? 128 : 104;
  const int range = threads * bytes_per_thread / (inputs * sizeof(T));
  const int shared_bytes = stages ? inputs * (range + kOverhang) * sizeof(T) : 0;
  launch(packed_softmax<Pass>, ceil_div(p.elements, range), threads, shared_bytes, p, lengths,
         range, stages);
}

}  // namespace ts::cuda

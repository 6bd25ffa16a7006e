// How threads share one softmax row, for both passes and both layouts.
//
// Each thread holds 64 bytes of the row in registers, so a row of up to 1024 threads' worth is read
// once. The number of threads is a run-time value fitted to the width. Chunks follow the 16-byte
// grid of the contiguous output rather than the row's start: at an odd width only the two chunks
// at a row's ends are partial, and a chunk is exactly one dropout draw.
#pragma once

#include "core/softmax_problem.h"
#include "cuda/chunk.cuh"

namespace ts::cuda {

template <class T>
constexpr int kChunksPerThread = 64 / (kChunk * sizeof(T));
static_assert(kChunk == Dropout::kGroup);

// How many threads hold a row: a power of two up to a warp, then whole warps.
template <class T>
TS_INLINE int64_t threads_for_row(int64_t width, bool on_grid) {
  const int64_t needed = ceil_div(width + (on_grid ? 0 : kChunk - 1), kChunk * kChunksPerThread<T>);
  if (needed > 16) return round_up(needed, 32);
  return needed > 8 ? 16 : needed > 4 ? 8 : needed > 2 ? 4 : needed;
}

// The threads that share a row. kWholeBlock: a team wider than a warp is the whole thread block.
template <bool kWholeBlock>
struct Team {
  int rank, size, barrier;
  float2* exchange;  // one slot per warp; a team must not use the same slots for two rows running

  // combine(value, lanes) reduces over lanes of a warp. Every thread gets the result.
  template <class Combine>
  TS_DEVICE float2 reduce(float2 value, float2 neutral, Combine combine) const {
    value = combine(value, size);
    if (size <= 32) return value;
    if (lane_id() == 0) exchange[rank / 32] = value;
    kWholeBlock ? __syncthreads() : sync_group(barrier, size);
    return combine(lane_id() < size / 32 ? exchange[lane_id()] : neutral, 32);
  }
};

// One thread's chunks within a row that its team can hold.
template <class T>
struct Stretch {
  static constexpr int kChunks = kChunksPerThread<T>;
  static constexpr uint32_t kAllBits = ~0u >> (32 - kChunk * kChunks);
  int column, step;  // where chunk 0 starts in the row, and the distance to the next
  int64_t element;   // where chunk 0 starts in the output
  Part visible_from_first, row_from_first;

  TS_DEVICE Stretch(const Row& row, int rank, int threads)
      : column(rank * kChunk - int(row.start & (kChunk - 1))),
        step(threads * kChunk),
        element(row.start + column),
        visible_from_first{int(row.visible.begin) - column, int(row.visible.end) - column},
        row_from_first{-column, int(row.width) - column} {}

  TS_DEVICE Part visible(int c) const {
    return {visible_from_first.begin - c * step, visible_from_first.end - c * step};
  }
  TS_DEVICE Part in_row(int c) const {
    return {row_from_first.begin - c * step, row_from_first.end - c * step};
  }

  // Bit kChunk * c + i says whether element i of chunk c is visible.
  TS_DEVICE uint32_t visible_bits() const {
    if (visible(0).all() && visible(kChunks - 1).all()) return kAllBits;
    uint32_t bits = 0;
#pragma unroll
    for (int c = 0; c < kChunks; ++c) bits |= visible(c).bits() << kChunk * c;
    return bits;
  }

  // Loads the visible parts of chunks first, first + 1, ... of a row whose stride is one element or
  // 0.
  template <class E, int kCount>
  TS_DEVICE void load(Chunk<E> (&chunks)[kCount], const char* row, int64_t stride,
                      int first = 0) const {
    const char* const start = row + (column + first * step) * int{sizeof(E)};
    if (stride == 0) {
#pragma unroll
      for (int c = 0; c < kCount; ++c) chunks[c].load_repeated(row);
    } else if (Chunk<E>::is_aligned(start)) {
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        chunks[c].load_aligned(start + c * step * int{sizeof(E)}, visible(first + c));
    } else {
#pragma unroll
      for (int c = 0; c < kCount; ++c)
        chunks[c].load_unaligned(start + c * step * int{sizeof(E)}, visible(first + c));
    }
  }

  template <class E>
  TS_DEVICE void store(char* tensor, int c, const float (&x)[kChunk]) const {
    Chunk<E>::store(tensor + (element + c * step) * int{sizeof(E)}, in_row(c), x);
  }

  TS_DEVICE void draw(const Dropout& dropout, int c, float (&factors)[kChunk]) const {
    dropout.draw(*dropout.seed, uint64_t(element + c * step) / kChunk, factors);
  }
};

// A Pass loads a stretch and returns its statistics, reduces statistics, and stores the stretch.
template <class Pass, bool kWholeBlock>
TS_DEVICE void resident_row(const SoftmaxProblem& p, const Row& row,
                            const Team<kWholeBlock>& team) {
  const Stretch<typename Pass::Element> stretch(row, team.rank, team.size);
  Pass pass;
  const float2 own = pass.load(p, row, stretch);
  pass.store(p, stretch, own, team.reduce(own, Pass::neutral(), [](float2 x, int lanes) {
    return Pass::across_lanes(x, lanes);
  }));
}

// Columns [begin, end) of a row, as a row of their own.
TS_DEVICE Row piece_of(const SoftmaxProblem& p, const Row& row, int64_t begin, int64_t end) {
  return {
      row.start + begin,
      end - begin,
      {clamp(row.visible.begin, begin, end) - begin, clamp(row.visible.end, begin, end) - begin},
      row.input + begin * p.input.column,
      row.mask ? row.mask + begin * p.mask.column : nullptr,
      row.addend + begin * p.addend.column};
}

// A row too wide for the team's registers is walked forwards for its statistics, then backwards,
// most recently cached piece first, for its results.
template <class Pass>
__device__ __noinline__ void streamed_row(const SoftmaxProblem& p, Row row, Team<false> team) {
  using T = typename Pass::Element;
  const int held = team.size * kChunk * kChunksPerThread<T>, lead = row.start & (kChunk - 1);
  const int64_t last = (lead + row.width - 1) / held;
  float2 total = Pass::neutral();
  for (int64_t turn = -last; turn <= last; ++turn) {
    const int64_t begin = (last - (turn < 0 ? -turn : turn)) * held - lead;
    const Row piece = piece_of(p, row, greater<int64_t>(begin, 0), lesser(begin + held, row.width));
    const Stretch<T> stretch(piece, team.rank, team.size);
    Pass pass;
    const float2 own = pass.load(p, piece, stretch);
    if (turn <= 0) total = Pass::join(total, own);
    if (turn == 0)
      total = team.reduce(total, Pass::neutral(),
                          [](float2 x, int lanes) { return Pass::across_lanes(x, lanes); });
    if (turn >= 0) pass.store(p, stretch, own, total);
  }
}

}  // namespace ts::cuda

// How threads share one softmax row, for both passes and both layouts.
//
// Each thread holds a few chunks of the row in registers, so the row is read once. The number of
// threads is a run-time value fitted to the width. Chunks follow the grid of the contiguous output
// rather than the row's start: at an odd width only the two at a row's ends are partial, and a
// chunk is exactly one dropout draw.
#pragma once

#include "core/ops/softmax.h"
#include "cuda/softmax/chunk.cuh"

namespace ts::cuda {

// Five rather than four, so that a width just over a power of two does not need twice the threads.
template <class T>
constexpr int kChunksPerThread = sizeof(T) == 2 ? 5 : 2;
static_assert(kChunk == Dropout::kGroup);

// A group's accesses start on a 32-byte sector, since the L2 cache is slow to write part of one.
template <class T>
constexpr int kSector = 32 / sizeof(T);

// How many threads hold a row: a power of two up to a warp, then whole warps.
template <class T, class Index = int64_t>
TS_INLINE Index threads_for_row(std::common_type_t<Index> width,
                                std::common_type_t<Index> start = 0) {
  // Rows start on multiples of `grain`, so at most kSector - grain elements into a sector.
  const Index low_bits = width | start | kSector<T>, grain = low_bits & -low_bits;
  const Index needed = ceil_div(width + kSector<T> - grain, kChunk * kChunksPerThread<T>);
  if (needed > 16) return round_up(needed, 32);
  return needed > 8 ? 16 : needed > 4 ? 8 : needed > 2 ? 4 : 2;
}

// The threads that share a row. kWholeBlock: a group wider than a warp is the whole thread block.
template <bool kWholeBlock>
struct RowGroup {
  int rank, size, barrier;
  float2* exchange;  // one slot per warp; a group must not use the same slots for two rows running

  // Joins the threads' statistics. Every thread gets the result.
  template <class Pass>
  TS_DEVICE float2 reduce(float2 value) const {
    value = Pass::across_lanes(value, size);
    if (size <= 32) return value;
    if (lane_id() == 0) exchange[rank / 32] = value;
    kWholeBlock ? __syncthreads() : sync_group(barrier, size);
    return Pass::across_lanes(lane_id() < size / 32 ? exchange[lane_id()] : Pass::neutral(), 32);
  }
};

using Elements = uint64_t;

// A row whose inputs are in shared memory, where they lie on the grid as they do in their tensors.
struct Staged {
  bool is_there = false;
  const char* first = nullptr;
  int next_input = 0;  // bytes
};

// One thread's chunks within a row that its group can hold. Byte c of a set of elements is a part
// of chunk c.
template <class T>
struct Stretch {
  static constexpr int kChunks = kChunksPerThread<T>;
  int column, step;  // where chunk 0 starts in the row, and the distance to the next
  int64_t element;   // where chunk 0 starts in the output
  Elements in_row, visible;
  Staged staged;

  TS_DEVICE Stretch(const Row& row, int rank, int threads)
      : column(rank * kChunk - int(row.start & (kSector<T> - 1))),
        step(threads * kChunk),
        element(row.start + column) {
    visible = in_row = before(row.width) & ~Elements{(1u << clamp(-column, 0, kChunk)) - 1};
    if (int(row.visible.end) != int(row.width)) visible &= before(row.visible.end);
    if (int(row.visible.begin) != 0) visible &= ~before(row.visible.begin);
  }

  static TS_DEVICE uint32_t part(Elements elements, int c) { return elements >> kChunk * c; }

  // Loads the visible parts of an input. kOnGrid: it is known to lie as the output does.
  template <bool kOnGrid>
  TS_DEVICE void load_input(Chunk<T> (&chunks)[kChunks], const Rows& tensor, const char* row,
                            int input = 0) const {
    if (kOnGrid && staged.is_there) {
      const char* const first = staged.first + input * staged.next_input + column * int{sizeof(T)};
#pragma unroll
      for (int c = 0; c < kChunks; ++c)
        chunks[c].load_shared(first + c * step * int{sizeof(T)}, part(visible, c));
    } else if (kOnGrid) {
      const char* const first = tensor.data + element * int{sizeof(T)};
      within(tensor, chunks, first, 0, [&](Elements wanted) {
#pragma unroll
        for (int c = 0; c < kChunks; ++c)
          chunks[c].load_aligned(chunk_at<T>(first, c), part(wanted, c));
      });
    } else {
      load(chunks, tensor, row);
    }
  }

  // Loads the visible parts of chunks first, first + 1, ... of a row whose stride is one element
  // or 0.
  template <class E, int kCount>
  TS_DEVICE void load(Chunk<E> (&chunks)[kCount], const Rows& tensor, const char* row,
                      int first = 0) const {
    if (int(tensor.column) == 0) {
#pragma unroll
      for (int c = 0; c < kCount; ++c) chunks[c].load_repeated(row);
      return;
    }
    const char* const start = row + (column + first * step) * int{sizeof(E)};
    const int shift = Chunk<E>::misalignment(start);
    const bool is_aligned = kCount > 1 && !__any_sync(kFullWarp, shift);
    within(tensor, chunks, start, first, [&](Elements wanted) {
      if (is_aligned) {
#pragma unroll
        for (int c = 0; c < kCount; ++c)
          chunks[c].load_aligned(chunk_at<E>(start, c), part(wanted, first + c));
      } else {
#pragma unroll
        for (int c = 0; c < kCount; ++c)
          chunks[c].load_shifted(chunk_at<E>(start - shift, c), shift, part(wanted, first + c));
      }
    });
  }

  // Loads the visible chunks whole, from memory that has room for that.
  TS_DEVICE void load_aligned(Chunk<T> (&chunks)[kChunks], const char* first) const {
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      chunks[c].load_aligned(chunk_at<T>(first, c), part(visible, c));
  }

  template <class E>
  TS_DEVICE void store(char* tensor, int c, const float (&x)[kChunk]) const {
    Chunk<E>::store(chunk_at<E>(tensor + element * int{sizeof(E)}, c), part(in_row, c), c == 0, x);
  }

  TS_DEVICE void draw(const Dropout& dropout, int c, float (&factors)[kChunk]) const {
    dropout.draw(uint64_t(element + c * step) / kChunk, factors);
  }

 private:
  template <class E, class Byte>
  TS_DEVICE Byte* chunk_at(Byte* first, int c) const {
    return first + uint64_t{unsigned(step)} * unsigned(c * sizeof(E));
  }

  // An aligned access to a tensor's tail would pass its end. So load_wide(elements) gets the
  // visible elements before that, and the others come one by one. `start` is where chunk `first`
  // lies.
  template <class E, int kCount, class LoadWide>
  TS_DEVICE void within(const Rows& tensor, Chunk<E> (&chunks)[kCount], const char* start,
                        int first, LoadWide load_wide) const {
    const int64_t room = tensor.tail - reinterpret_cast<int64_t>(start);
    const bool is_near = room < ((kCount - 1) * step + kChunk) * int{sizeof(E)};
    Elements wide = visible;
    if (is_near) wide &= before(column + first * step + int(room) / int{sizeof(E)});
    load_wide(wide);
    if (wide == visible) return;
#pragma unroll
    for (int c = 0; c < kCount; ++c) {
      const uint32_t rest = part(visible & ~wide, first + c);
      if (!is_empty(rest)) chunks[c].complete(chunk_at<E>(start, c), rest);
    }
  }

  // This thread's elements whose column is below `end`.
  TS_DEVICE Elements before(int end) const {
    Elements elements = 0;
#pragma unroll
    for (int c = 0; c < kChunks; ++c)
      elements |= Elements{(1u << clamp(end - column - c * step, 0, kChunk)) - 1} << kChunk * c;
    return elements;
  }
};

// Whether a tensor's rows lie as the output's do.
inline bool is_on_grid(const Rows& t, const SoftmaxProblem& p) {
  const bool rows_follow =
      p.packed || p.rows == 1 || (t.inner_axes == 0 && t.outer_stride == p.width * t.column);
  return rows_follow && t.column == size_of(t.dtype) &&
         reinterpret_cast<uintptr_t>(t.data) % 16 == 0;
}

// A row's sink: its logit in the forward pass, its weight in the backward pass.
struct Sink {
  bool is_there = false;
  float value = 0.f;
};

// A Pass loads a stretch and returns its statistics, reduces statistics, and stores the stretch.
// Each has forms for the commonest calls, with inputs on the grid, that need fewer instructions and
// registers. All forms give the same bits. These return the row's statistics.
template <class Pass, bool kWholeBlock>
TS_DEVICE float2 resident_row(const SoftmaxProblem& p, const Row& row,
                              const RowGroup<kWholeBlock>& group, Sink sink = {},
                              const Staged& staged = {}) {
  Stretch<typename Pass::Element> stretch(row, group.rank, group.size);
  stretch.staged = staged;
  Pass pass;
  const float2 own = pass.load(p, row, stretch);
  float2 total = group.template reduce<Pass>(own);
  if (sink.is_there) total = Pass::join(total, Pass::of_sink(sink.value));
  pass.store(p, stretch, own, total);
  return total;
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

// A row too wide for the group's registers is walked forwards for its statistics, then backwards,
// most recently cached piece first, for its results.
template <class Pass>
__device__ __noinline__ float2 streamed_row(const SoftmaxProblem& p, Row row, RowGroup<false> group,
                                            Sink sink = {}) {
  using T = typename Pass::Element;
  const int held = group.size * kChunk * kChunksPerThread<T>, lead = row.start & (kSector<T> - 1);
  const int64_t last = (lead + row.width - 1) / held;
  float2 total = sink.is_there && group.rank == 0 ? Pass::of_sink(sink.value) : Pass::neutral();
  for (int64_t turn = -last; turn <= last; ++turn) {
    const int64_t begin = (last - (turn < 0 ? -turn : turn)) * held - lead;
    const Row piece = piece_of(p, row, greater<int64_t>(begin, 0), lesser(begin + held, row.width));
    const Stretch<T> stretch(piece, group.rank, group.size);
    Pass pass;
    const float2 own = pass.load(p, piece, stretch);
    if (turn <= 0) total = Pass::join(total, own);
    if (turn == 0) total = group.template reduce<Pass>(total);
    if (turn >= 0) pass.store(p, stretch, own, total);
  }
  return total;
}

}  // namespace ts::cuda

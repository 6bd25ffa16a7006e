// Softmax over a packed batch in one launch, without the host knowing any length.
//
// The flat tensor is cut into equal shares, and a thread block takes the rows that start in its
// share. It finds its first sequence with a scan over the lengths, then forms teams to fit each
// sequence it meets. Elements that the lengths do not describe become NaN.
#pragma once

#include <cmath>
#include <cstdlib>
#include <cub/block/block_scan.cuh>
#include <vector>

#include "cuda/launch.h"
#include "cuda/softmax_row.cuh"

#ifndef TUNE_PACKED
#define TUNE_PACKED 512
#endif
#ifndef TUNE_PMIN
#define TUNE_PMIN 2
#endif
namespace ts::cuda {

constexpr int kPackedThreads = TUNE_PACKED;

// The sequences' lengths. Those from the host travel in the launch's own parameters if they fit.
struct Lengths {
  static constexpr int kInline = 640;
  Integers on_device;  // null data: use `values`
  int64_t longest;     // no longer sequence fits the tensor
  int32_t values[kInline];

  Lengths(const SoftmaxProblem& p, const Launcher& launch)
      : on_device(p.seqlens),
        longest(int64_t(std::sqrt(double(p.elements / p.heads))) + 1),
        values{} {
    if (!p.seqlens_on_host) return;
    const int64_t count = p.seqlens.count;
    std::vector<int32_t> all(count > kInline ? count : 0);
    for (int64_t b = 0; b < count; ++b) (all.empty() ? values : all.data())[b] = p.seqlens[b];
    on_device = {all.empty() ? nullptr : launch.upload(all.data(), 4 * count), count, 1, false};
  }

  TS_DEVICE int64_t count() const { return on_device.count; }

  TS_DEVICE int64_t operator[](int64_t b) const {
    return b >= count() ? 0 : clamp<int64_t>(on_device.data ? on_device[b] : values[b], 0, longest);
  }
};

// Walks the sequences in order.
struct Cursor {
  int64_t index;
  Sequence sequence;

  TS_DEVICE int64_t end(const SoftmaxProblem& p) const {
    return sequence.start + p.heads * sequence.length * sequence.length;
  }
  TS_DEVICE int64_t end_key() const { return sequence.first_key + sequence.length; }

  TS_DEVICE bool is_valid(const SoftmaxProblem& p, const Lengths& lengths) const {
    return index < lengths.count() && end(p) <= p.elements &&
           (p.key_count < 0 || end_key() <= p.key_count);
  }

  TS_DEVICE void advance(const SoftmaxProblem& p, const Lengths& lengths) {
    sequence = {lengths[++index], end(p), end_key()};
  }
};

// The whole block finds the first sequence for which reaches(cursor) holds, or else the end.
template <class Reaches>
TS_DEVICE Cursor find_sequence(const SoftmaxProblem& p, const Lengths& lengths, Reaches reaches) {
  using Scan = cub::BlockScan<longlong2, kPackedThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  __shared__ Cursor found;
  const auto add = [](longlong2 a, longlong2 b) { return longlong2{a.x + b.x, a.y + b.y}; };
  longlong2 before{0, 0};  // elements and keys
  for (int64_t first = 0; first < lengths.count(); first += kPackedThreads) {
    const int64_t index = first + threadIdx.x, length = lengths[index];
    longlong2 own, all;
    Scan(storage).ExclusiveScan(longlong2{p.heads * length * length, length}, own, before, add,
                                all);
    const Cursor cursor{index, {length, own.x, own.y}}, previous{index, {0, own.x, own.y}};
    const bool is_first = reaches(cursor) && !reaches(previous);
    if (is_first) found = cursor;
    if (__syncthreads_or(is_first)) return found;
    before = add(before, all);
  }
  return {lengths.count(), {0, before.x, before.y}};
}

// The whole block takes `rows` rows of one sequence; `s.start` is where the first of them starts.
template <class Pass>
__device__ __noinline__ void sequence_rows(const SoftmaxProblem& p, Sequence s, int rows,
                                           int tune_prefetch) {
  using T = typename Pass::Element;
  __shared__ float2 exchange[2][kPackedThreads / 32];
  const int length = s.length;
  const int64_t wanted = threads_for_row<T>(length, (length | s.start) % kChunk == 0);
  if (wanted > kPackedThreads) {
    for (int r = 0; r < rows; ++r) {
      streamed_row<Pass>(p, p.packed_row(s, r), {int(threadIdx.x), kPackedThreads, 0, exchange[0]});
      __syncthreads();
    }
    return;
  }

  const int size = wanted, teams = kPackedThreads / size, team = threadIdx.x / size;
  Team<false> mates{int(threadIdx.x) - team * size, size, 1 + team, nullptr};
  // Teams within one warp shuffle together, so they go round until the first of them is done.
  const int end = team < teams ? rows + lane_id() / size : 0;
  for (int r = team, turn = 0; r < end; r += teams, turn ^= 1) {
    Row row = p.packed_row({length, s.start, s.first_key}, min(r, rows - 1));
    if (r >= rows) row.start = row.width = row.visible.end = 0;
    if ((tune_prefetch & 2) && r + teams < rows && mates.rank * 64 < length * int{sizeof(T)}) {
      prefetch_to_l2(row.input + teams * length * int(p.input.column) + mates.rank * 64);
    }
    mates.exchange = exchange[turn] + (threadIdx.x - mates.rank) / 32;
    resident_row<Pass>(p, row, mates);
  }
  if (size > 32) __syncthreads();  // before the barriers and slots are dealt out anew
}

template <class Pass>
__global__ __launch_bounds__(kPackedThreads, TUNE_PMIN) void packed_softmax(
    const __grid_constant__ SoftmaxProblem p, const __grid_constant__ Lengths lengths, int share,
    int tune_prefetch) {
  using T = typename Pass::Element;
  const int64_t begin = int64_t{blockIdx.x} * share, end = lesser(begin + share, p.elements);
  if (const int64_t i = begin + threadIdx.x * (64 / sizeof(T)); (tune_prefetch & 1) && i < end) {
    prefetch_to_l2(p.input.data + i * p.input.column);
  }

  Cursor cursor = find_sequence(p, lengths, [&](const Cursor& c) { return c.end(p) > begin; });
  for (; cursor.sequence.start < end && cursor.is_valid(p, lengths); cursor.advance(p, lengths)) {
    Sequence s = cursor.sequence;
    if (s.length == 0) continue;
    if (s.start < begin) s.start += round_up(begin - s.start, s.length);
    const int span = lesser(end, cursor.end(p)) - s.start;
    if (span > 0) sequence_rows<Pass>(p, s, ceil_div(span, int(s.length)), tune_prefetch);
  }

  for (int64_t i = greater(begin, cursor.sequence.start) + threadIdx.x; i < end;
       i += kPackedThreads) {
    reinterpret_cast<T*>(p.out)[i] = kNaN;
  }
}

template <class Pass>
void launch_packed(const SoftmaxProblem& p, const Lengths& lengths, const Launcher& launch) {
  constexpr int64_t kOneTurn = kPackedThreads * 64 / sizeof(typename Pass::Element);
  const char* a = getenv("TUNE_TURNS");
  const char* b = getenv("TUNE_PREFETCH");
  const int share = clamp<int64_t>(p.elements / (8 * launch.gpu().multiprocessors), kOneTurn / 4,
                                   (a ? atoi(a) : 4) * kOneTurn);
  launch(packed_softmax<Pass>, ceil_div(p.elements, share), kPackedThreads, 0, p, lengths, share,
         b ? atoi(b) : 0);
}

}  // namespace ts::cuda

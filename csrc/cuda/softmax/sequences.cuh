// Finds one's way in a packed batch from its lengths alone, whatever values they hold.
#pragma once

#include <cmath>
#include <vector>

#include "core/ops/softmax.h"
#include "cuda/primitives/ptx.cuh"
#include "cuda/runtime/launch.h"

namespace ts::cuda {

// The sequences' lengths. Those from the host travel in the launch's own parameters if they fit.
struct Lengths {
  static constexpr int kInline = 640;
  Integers on_device;  // null data: use `values`
  unsigned longest;    // no longer sequence fits the tensor
  int32_t values[kInline];

  Lengths(const SoftmaxProblem& p, const Launcher& launch)
      : on_device(p.seqlens),
        longest(unsigned(std::sqrt(double(p.elements / p.heads))) + 1),
        values{} {
    if (p.seqlens.count == 0) on_device = {};
    if (!p.seqlens_on_host) return;
    const int64_t count = p.seqlens.count;
    std::vector<int32_t> all(count > kInline ? count : 0);
    for (int64_t b = 0; b < count; ++b) (all.empty() ? values : all.data())[b] = p.seqlens[b];
    on_device = {all.empty() ? nullptr : launch.upload(all.data(), 4 * count), count, 1, false};
  }

  TS_DEVICE int64_t count() const { return on_device.count; }

  // Calls visit(length) for sequences [first, first + count), as far as there are any. A length out
  // of range reads as `longest`. The loop has no branch, so that many reads can be in flight.
  template <class Visit>
  TS_DEVICE void for_each(int64_t first, int64_t count, Visit visit) const {
    const int64_t step = on_device.stride << on_device.wide;
    const uint32_t* at =
        static_cast<const uint32_t*>(on_device.data ? on_device.data : values) + first * step;
    const uint32_t high_bits = on_device.wide ? ~0u : 0;
#pragma unroll 4
    for (int left = clamp<int64_t>(on_device.count - first, 0, count); left > 0;
         --left, at += step) {
      const uint32_t low = at[0], high = at[on_device.wide] & high_bits;
      visit(min(low | -uint32_t{high != 0}, longest));
    }
  }

  // 0 past the end.
  TS_DEVICE int operator[](int64_t b) const {
    int length = 0;
    for_each(b, 1, [&](unsigned found) { length = found; });
    return length;
  }
};

// A sequence and its number.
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

  // The next one, with its length still to be read.
  TS_DEVICE Cursor next(const SoftmaxProblem& p) const {
    return {index + 1, {0, end(p), end_key()}};
  }
};

// The whole thread block moves `found`, which is in shared memory, to fewer than 32 sequences
// before the first that starts too late. Each round, the threads add up a slice of the candidates
// each and keep one slice. The result is ready after the caller's next barrier, and has no length
// yet.
template <class StartsTooLate>
TS_DEVICE void approach(Cursor& found, const SoftmaxProblem& p, const Lengths& lengths,
                        StartsTooLate starts_too_late) {
  __shared__ Sequence warp_totals[32];
  constexpr int kSlice = 8;
  const int warp = threadIdx.x / 32;
  if (threadIdx.x == 0) found = {};
  for (int64_t candidates = lengths.count(); candidates > 32;) {
    const int64_t slice = greater<int64_t>(ceil_div(candidates, blockDim.x), kSlice);
    const int64_t first = threadIdx.x * slice;
    const bool warp_has_any = warp * 32 * slice < candidates;
    __syncthreads();
    const int64_t index = found.index + first;
    Sequence begin = found.sequence;
    int64_t elements = 0, keys = 0;
    if (warp_has_any) {
      lengths.for_each(index, slice, [&](unsigned length) {
        elements += uint64_t{length} * length;
        keys += length;
      });
      elements *= p.heads;
      const int64_t elements_before = sum_before_lane(elements),
                    keys_before = p.key_count < 0 ? 0 : sum_before_lane(keys);
      if (lane_id() == 31) warp_totals[warp] = {0, elements_before + elements, keys_before + keys};
      begin.start += elements_before;
      begin.first_key += keys_before;
    }
    __syncthreads();
    if (first < candidates) {
#pragma unroll 1
      for (int w = 0; w < warp; ++w) {
        begin.start += warp_totals[w].start;
        begin.first_key += warp_totals[w].first_key;
      }
      const Sequence end{0, begin.start + elements, begin.first_key + keys};
      if (!starts_too_late(begin) && (starts_too_late(end) || first + slice >= candidates))
        found = {index, begin};
    }
    candidates = slice;
  }
}

}  // namespace ts::cuda

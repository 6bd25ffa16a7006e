// Finds one's way in a packed batch from its lengths alone, whatever values they hold.
#pragma once

#include <cmath>
#include <vector>

#include "cuda/launch.h"
#include "cuda/ptx.cuh"

namespace ts::cuda {

// The sequences' lengths. Those from the host travel in the launch's own parameters if they fit.
struct Lengths {
  static constexpr int kInline = 640;
  Integers on_device;  // null data: use `values`
  int longest;         // no longer sequence fits the tensor
  int32_t values[kInline];

  Lengths(const SoftmaxProblem& p, const Launcher& launch)
      : on_device(p.seqlens), longest(int(std::sqrt(double(p.elements / p.heads))) + 1), values{} {
    if (p.seqlens.count == 0) on_device = {};
    if (!p.seqlens_on_host) return;
    const int64_t count = p.seqlens.count;
    std::vector<int32_t> all(count > kInline ? count : 0);
    for (int64_t b = 0; b < count; ++b) (all.empty() ? values : all.data())[b] = p.seqlens[b];
    on_device = {all.empty() ? nullptr : launch.upload(all.data(), 4 * count), count, 1, false};
  }

  TS_DEVICE int64_t count() const { return on_device.count; }

  // 0 past the end. Free of branches, so that many reads can be in flight.
  TS_DEVICE int operator[](int64_t b) const {
    const int32_t* const words =
        on_device.data ? static_cast<const int32_t*>(on_device.data) : values;
    const int32_t* const at = words + (b < count() ? b : 0) * (on_device.stride << on_device.wide);
    const int32_t low = at[0], top = at[on_device.wide], high = on_device.wide ? top : top >> 31;
    const unsigned length = high > 0 ? longest : min(unsigned(low), unsigned(longest));
    return b >= count() || high < 0 ? 0 : length;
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

// The sum of x over the lanes before this one.
TS_DEVICE int64_t sum_before_lane(int64_t x) {
  int64_t sum = x;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int64_t earlier = __shfl_up_sync(kFullWarp, sum, step);
    if (lane_id() >= step) sum += earlier;
  }
  return sum - x;
}

// One warp finds the last sequence that does not start too late, counting the batch's end as an
// empty one. Each round, the lanes add up 32 slices of the candidates and keep one slice.
template <class StartsTooLate>
TS_DEVICE Cursor find_sequence(const SoftmaxProblem& p, const Lengths& lengths,
                               StartsTooLate starts_too_late) {
  Cursor found{};
  for (int64_t candidates = lengths.count() + 1; candidates > 1;) {
    const int64_t slice = ceil_div(candidates, 32), first = found.index + lane_id() * slice;
    int64_t squares = 0, keys = 0;
#pragma unroll 8
    for (int64_t b = first; b < first + slice; ++b) {
      const int length = lengths[b];
      squares += int64_t{length} * length;
      keys += length;
    }
    const Sequence own{0, found.sequence.start + p.heads * sum_before_lane(squares),
                       found.sequence.first_key + sum_before_lane(keys)};
    const bool possible = first <= lengths.count() && !starts_too_late(own);
    const int lane = 31 - __clz(__ballot_sync(kFullWarp, possible));
    found = {
        found.index + lane * slice,
        {0, __shfl_sync(kFullWarp, own.start, lane), __shfl_sync(kFullWarp, own.first_key, lane)}};
    candidates = slice;
  }
  found.sequence.length = lengths[found.index];
  return found;
}

}  // namespace ts::cuda

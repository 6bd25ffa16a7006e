// Appends a new key or value to 8-bit pages.
#pragma once

#include "core/kv_cache.h"
#include "cuda/primitives/ptx.cuh"

namespace ts::cuda {

// A warp rounds new token `index` into the slot of `key`. The row gets a scale of its own, which is
// NaN unless the row is finite.
TS_DEVICE void round_token(const KvCache& cache, int64_t index, int64_t key) {
  const auto element = [&](int i) {
    return load_float(cache.new_token(index) + i * cache.fresh.column, cache.fresh.dtype);
  };
  char* const to = cache.slot(key);
  float largest = 0;
  for (int i = lane_id(); i < cache.size; i += 32)
    largest = fmaxf(largest, fminf(fabsf(element(i)), kInf));  // the inner turns NaN into inf
  largest = max_over_lanes(largest);
  const float scale = largest < kInf ? __fdiv_rn(largest, kMostSteps) : kNaN;
  if (lane_id() == 0) cache.scale(key) = scale;
#pragma unroll 1
  for (int i = lane_id(); i < cache.size; i += 32) {
    const float steps = scale > 0 ? rintf(__fdiv_rn(element(i), scale)) : 0.f;
    *reinterpret_cast<int8_t*>(to + i * cache.stored.column) =
        int8_t(clamp(steps, -kMostSteps, kMostSteps));
  }
}

}  // namespace ts::cuda

// Fetches tiles of keys or values, paged or not, for a thread block of four warps.
#pragma once

#include "core/kv_cache.h"
#include "cuda/attention/common/variants.cuh"
#include "cuda/primitives/tile.cuh"

namespace ts::cuda {

// Starts copying the tile at `key`. Rows from `seen.end` on become zeros, as do those in pages that
// end before `seen.begin`. The other pages must have been checked.
template <class Layout, int kKeys, Pages kPages = Pages::kMaybe>
TS_DEVICE void load_keys(uint32_t tile, const KvCache& cache, int key, SpanOf<int> seen) {
  const int64_t stride = cache.stored.row;
  if (!is_paged<kPages>(cache))
    return Layout::template load<kKeys>(tile, seen.end - key, cache.size, cache.slot(key), stride);
#pragma unroll 1
  for (int row = 0; row < kKeys; row += kLeastPageSize) {
    const int first = key + row;
    const bool is_seen = first < seen.end && first + kLeastPageSize > seen.begin;
    Layout::template load<kLeastPageSize>(tile + row * Layout::kPitch,
                                          is_seen ? seen.end - first : 0, cache.size,
                                          is_seen ? cache.slot(first) : cache.stored.data, stride);
  }
}

}  // namespace ts::cuda

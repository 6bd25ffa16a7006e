// Copies a new token's key and value into the caches, in any layout.
#pragma once

#include "cuda/launch.h"
#include "cuda/ptx.cuh"

namespace ts::cuda {

TS_DEVICE bool has_aligned_rows(const View& v, int size) {
  const int64_t all =
      reinterpret_cast<int64_t>(v.data) | v.batch | v.head | v.row | size * v.column;
  return v.column == size_of(v.dtype) && all % 16 == 0;
}

TS_DEVICE void copy_element(char* to, const char* from, int dtype) {
  if (dtype == TS_FLOAT32) {
    *reinterpret_cast<uint32_t*>(to) = *reinterpret_cast<const uint32_t*>(from);
  } else {
    *reinterpret_cast<uint16_t*>(to) = *reinterpret_cast<const uint16_t*>(from);
  }
}

// Threads 0 to threads - 1 write new token i of one K/V head into both caches.
TS_DEVICE void append_token(const AttentionProblem& p, int64_t b, int64_t head, int64_t i,
                            int thread, int threads) {
  const int64_t slot = p.lengths[b] + i;
  const auto append = [&](const View& cache, const View& fresh, int size) {
    char* const to = cache.at(b, head, slot);
    const char* const from = fresh.at(b, head, i);
    if (has_aligned_rows(cache, size) && has_aligned_rows(fresh, size)) {
#pragma unroll 1
      for (int byte = 16 * thread; byte < size * cache.column; byte += 16 * threads) {
        *reinterpret_cast<uint4*>(to + byte) = *reinterpret_cast<const uint4*>(from + byte);
      }
    } else {
#pragma unroll 1
      for (int d = thread; d < size; d += threads)
        copy_element(to + d * cache.column, from + d * fresh.column, cache.dtype);
    }
  };
  append(p.k, p.new_k, p.dim);
  append(p.v, p.new_v, p.v_dim);
}

}  // namespace ts::cuda

// Where a sequence's keys and values lie, and how new ones are appended. Kernels on either device
// find them through here, also when there is no cache and so nothing is new.
#pragma once

#include "core/dtype.h"

namespace ts {

TS_INLINE bool has_aligned_rows(const View& v, int size) {
  const int64_t all =
      reinterpret_cast<int64_t>(v.data) | v.batch | v.head | v.row | size * v.column;
  return v.column == size_of(v.dtype) && all % 16 == 0;
}

// The keys, or the values, of one K/V head of one sequence.
struct KvCache {
  const View &stored, &fresh;  // the cache, and the tokens to append to it
  int size;
  int64_t b, head;
  int64_t first_key;  // where the sequence starts in `stored`

  TS_INLINE char* slot(int64_t key) const { return stored.at(b, head, first_key + key); }
  TS_INLINE const char* new_token(int64_t i) const { return fresh.at(b, head, i); }

  // Threads 0 to threads - 1 together copy new token i into the slot of `key`.
  TS_INLINE void append(int64_t i, int64_t key, int thread = 0, int threads = 1) const {
    if (has_aligned_rows(stored, size) && has_aligned_rows(fresh, size)) {
      copy<16>(slot(key), 16, new_token(i), 16, size * int(stored.column) / 16, thread, threads);
    } else if (stored.dtype == TS_FLOAT32) {
      copy<4>(slot(key), stored.column, new_token(i), fresh.column, size, thread, threads);
    } else {
      copy<2>(slot(key), stored.column, new_token(i), fresh.column, size, thread, threads);
    }
  }

 private:
  template <int kBytes>
  static TS_INLINE void copy(char* to, int64_t to_step, const char* from, int64_t from_step,
                             int count, int thread, int threads) {
    struct alignas(kBytes) Piece {
      char bytes[kBytes];
    };
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = thread; i < count; i += threads)
      *reinterpret_cast<Piece*>(to + i * to_step) =
          *reinterpret_cast<const Piece*>(from + i * from_step);
  }
};

}  // namespace ts

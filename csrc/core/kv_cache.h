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

constexpr int kLeastPageSize = 16;
constexpr float kMostSteps =
    127;  // in an 8-bit row, the largest element is so many times the scale

// Which page holds each run of 2^shift keys of each sequence.
struct PageTable {
  Integers first_row;
  int64_t row_bytes, pages;
  int shift;  // 0 if there are no pages

  TS_INLINE int64_t page_size() const { return int64_t{1} << shift; }
  TS_INLINE int64_t place_in_page(int64_t key) const { return key & (page_size() - 1); }

  TS_INLINE Integers row(int64_t sequence) const {
    Integers entries = first_row;
    entries.data = static_cast<const char*>(entries.data) + sequence * row_bytes;
    return entries;
  }

  TS_INLINE bool has_page(int64_t page) const { return uint64_t(page) < uint64_t(pages); }

  // -1 if the entry names no page.
  TS_INLINE int64_t page_of(int64_t sequence, int64_t key) const {
    const int64_t page = row(sequence)[key >> shift];
    return has_page(page) ? page : -1;
  }
};

// The keys, or the values, of one K/V head of one sequence. Slots follow each other at the stride
// `stored.row`, but with pages only to the end of a page.
struct KvCache {
  const View &stored, &fresh;  // the cache, and the tokens to append to it
  const View& scales;          // of 8-bit pages
  const PageTable& table;
  int size;
  int64_t b, head;
  int64_t sequence;
  int64_t first_key, first_token;  // where the sequence starts in `stored`, and in `fresh`

  TS_INLINE bool is_paged() const { return table.shift; }
  TS_INLINE bool has_slot(int64_t key) const {
    return !is_paged() || table.page_of(sequence, key) >= 0;
  }

  // Only for a key that has one.
  TS_INLINE char* slot(int64_t key) const {
    return is_paged() ? slot_in(table.row(sequence)[key >> table.shift], key)
                      : stored.at(b, head, first_key + key);
  }
  TS_INLINE char* slot_in(int64_t page, int64_t key) const {
    return stored.at(page, head, table.place_in_page(key));
  }
  TS_INLINE float& scale(int64_t key) const {
    return scales.float_at(table.row(sequence)[key >> table.shift], head, table.place_in_page(key));
  }
  TS_INLINE const char* new_token(int64_t i) const { return fresh.at(b, head, first_token + i); }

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

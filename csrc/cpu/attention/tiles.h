// Reads a tile of K or V, whether or not it lies in pages.
#pragma once

#include "core/kv_cache.h"
#include "cpu/softmax/score_row.h"

namespace ts::cpu::TS_ISA {

constexpr int kLongestTile = 96;

// A tile's rows, as runs with one stride. A loop over a table of pointers is a fifth slower.
class TileRows {
 public:
  TileRows(const char* first_row, int64_t stride, int n) : stride_(stride) { add(first_row, n); }

  // Of keys [first, first + n), where they lie.
  TS_INLINE TileRows(const KvCache& cache, int64_t first, int n) : stride_(cache.stored.row) {
    for (int j = 0; j < n; j = runs_[count_ - 1].end) {
      const int64_t in_page = cache.table.page_size() - cache.table.place_in_page(first + j);
      add(cache.slot(first + j), cache.is_paged() ? int(lesser<int64_t>(n, j + in_page)) : n);
    }
  }

  // Calls visit(j, row) for each row.
  template <class Element = float, class Visit>
  TS_INLINE void for_each(Visit visit) const {
    for (int run = 0, j = 0; run < count_; ++run) {
      const int end = runs_[run].end;
      for (const char* row = runs_[run].first_row; j < end; ++j, row += stride_)
        visit(j, reinterpret_cast<const Element*>(row));
    }
  }

 private:
  void add(const char* first_row, int end) { runs_[count_++] = {first_row, end}; }

  struct Run {
    const char* first_row;
    int end;
  } runs_[kLongestTile / kLeastPageSize + 1];
  int count_ = 0;
  int64_t stride_;
};

// Copies n rows to floats, `pitch` apart and padded with zeros.
inline void read_tile(float* tile, int pitch, const KvCache& cache, int64_t first, int n) {
  TileRows(cache, first, n).for_each<char>([&](int j, const char* slot) {
    float* __restrict const row = tile + j * pitch;
    if (cache.stored.dtype == TS_INT8) {
      const float scale = cache.scale(first + j);
      for_each<const int8_t>(slot, cache.stored.column, 0, cache.size,
                             [=](int64_t i, int8_t x) { row[i] = x * scale; });
    } else {
      read_row(row, slot, cache.stored.dtype, cache.stored.column, cache.size);
    }
    fill(row, cache.size, pitch, 0.f);
  });
}

// n rows as whole vectors of floats: where they lie, or else in `buffer`.
TS_INLINE TileRows as_floats(const KvCache& cache, int64_t first, int n, float* buffer) {
  const int pitch = round_up(cache.size, kLanes);
  const View& stored = cache.stored;
  if (stored.dtype == TS_FLOAT32 && stored.column == sizeof(float) && pitch == cache.size)
    return {cache, first, n};
  read_tile(buffer, pitch, cache, first, n);
  return {reinterpret_cast<const char*>(buffer), pitch * int64_t{sizeof(float)}, n};
}

// The processor cannot guess which page comes next.
TS_INLINE void prefetch_pages(const KvCache& cache, int64_t first, int64_t end) {
  if (!cache.is_paged()) return;
  const int bytes = cache.size * size_of(cache.stored.dtype);
  TileRows(cache, first, int(end - first)).for_each<char>([=](int, const char* slot) {
    for (int i = 0; i < bytes; i += 64) __builtin_prefetch(slot + i, 0, 2);
    asm volatile("");  // or GCC takes this for a function with no effect, and drops it
  });
}

}  // namespace ts::cpu::TS_ISA

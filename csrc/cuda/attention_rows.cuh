// What the attention kernels share about rows: which a thread block owns, where a key's row is
// while it is being appended, and where a result goes when the keys are split.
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

struct QueryRow {
  int64_t b, head, query;

  TS_DEVICE char* in(const View& view) const { return view.at(b, head, query); }
};

// One thread block's share of a problem: up to kRows of the query rows that read one K/V head, and
// one split of the key tiles they see. `Index` is wide enough to count rows and keys.
template <class Index, int kRows, int kKeys, bool kMayBePacked>
struct Share {
  const AttentionProblem& p;
  const Splits& splits;
  int split, b, kv_head, rows;  // rows may be <= 0 in a packed batch
  Extent extent;
  Index first_row, keys, first_key, end_key;  // keys < 0: the length is out of range

  static int64_t blocks(const AttentionProblem& p, const Splits& splits) {
    return p.batch * p.kv_heads * p.row_blocks(Rowwise::kSharedRows, kRows) * splits.count;
  }

  TS_DEVICE Share(const AttentionProblem& p, const Splits& splits) : p(p), splits(splits) {
    if (!kMayBePacked) __builtin_assume(!p.packed);
    const unsigned row_blocks = p.row_blocks(Rowwise::kSharedRows, kRows), kv_heads = p.kv_heads;
    const unsigned block = blockIdx.x / splits.count, head = block / row_blocks;
    split = blockIdx.x % splits.count;
    b = head / kv_heads;
    kv_head = head % kv_heads;
    // The longest rows start first.
    const RowBlock own =
        p.row_block(Rowwise::kSharedRows, kRows, b, row_blocks - 1 - block % row_blocks);
    extent = own.extent;
    first_row = own.first;
    rows = lesser<Index>(kRows, own.rows);
    keys = extent.seen_keys();
    const auto seen = p.band.template keys_of<Index>(row(0).query - extent.first_query,
                                                     row(rows - 1).query - extent.first_query,
                                                     extent.queries, greater<Index>(keys, 0));
    const Index first_tile = Index(seen.begin) / kKeys;
    const Index each = ceil_div(ceil_div(Index(seen.end), kKeys) - first_tile, splits.count);
    first_key = (first_tile + split * each) * kKeys;
    end_key = lesser<Index>(first_key + each * kKeys, seen.end);
  }

  // Rows past the last repeat it, so that they can be computed and ignored.
  TS_DEVICE QueryRow row(int r) const {
    const Index shared = first_row + lesser(r, rows - 1), group = p.group;
    return {b, kv_head * p.group + shared % group, extent.first_query + shared / group};
  }

  // New tokens are read from where they came, so no block waits for another to append them.
  TS_DEVICE const char* key_row(const View& cache, const View& fresh, Index key) const {
    const Index old = p.cached ? keys - Index(p.queries) : keys;
    return key < old ? cache.at(b, kv_head, extent.first_key + key)
                     : fresh.at(b, kv_head, key - old);
  }

  // The block that holds a token's first query row appends that token.
  TS_DEVICE void append() const {
    if (!p.cached || split != 0 || keys < 0) return;
    const Index group = p.group;
    for (Index i = ceil_div(first_row, group) + threadIdx.x / 16; i * group < first_row + rows;
         i += blockDim.x / 16) {
      append_token(p, b, kv_head, i, threadIdx.x % 16, 16);
    }
  }

  // `value` is the weighted sum of column d, with weights relative to the score `reference`.
  TS_DEVICE void emit(const QueryRow& row, int d, float value, float reference, float sum) const {
    if (keys < 0) sum = kNaN;
    const int64_t flat = p.flat_row(b, row.head, row.query), slot = flat * splits.count + split;
    if (splits.count == 1) {
      if (d == 0 && p.log_sum_exp) p.log_sum_exp[flat] = {reference, sum};
      return store_float(row.in(p.out) + d * p.out.column, p.out.dtype,
                         sum == 0.f ? 0.f : value / sum);
    }
    splits.values[slot * p.v_dim + d] = value;
    if (d == 0) splits.stats[slot] = {reference, sum};
  }
};

}  // namespace ts::cuda

// Which rows and keys a thread block of the general kernel owns, and where its results go.
#pragma once

#include "cuda/attention/common/variants.cuh"

namespace ts::cuda {

constexpr int kGeneralRows = 32, kSplitKeys = 64, kMaxSplits = 128;

// What thread blocks that share a row's keys leave for merge_splits. Unused when count is 1.
struct Splits {
  int count;
  LogSumExp* totals;  // [row][split]
  float* values;      // [row][split][v_dim], not yet divided by the sum
};

// As many as fill the GPU.
Splits plan_splits(const AttentionProblem& p, const Launcher& launch);
void merge_splits(const AttentionProblem& p, const Splits& splits, const Launcher& launch);

struct QueryRow {
  int64_t b, head, query;

  TS_DEVICE char* in(const View& view) const { return view.at(b, head, query); }

  // Writes column d of the result, given its weighted sum.
  TS_DEVICE void finish(const AttentionProblem& p, int d, float value, LogSumExp total,
                        bool is_out_of_range) const {
    const float factor = p.finish_row(b, head, query, total, is_out_of_range, d == 0);
    if (d >= p.v_dim) return;
    store_float(in(p.out) + d * p.out.column, p.out.dtype, factor == 0.f ? 0.f : value * factor);
  }
};

// One thread block's part of a problem: some of the query rows that read one K/V head, and one
// split of the key tiles they see.
struct Split {
  const AttentionProblem& p;
  const Splits& splits;
  int split, b, kv_head, rows;  // rows may be <= 0 in a packed batch
  Extent extent;
  int64_t first_row, keys, first_seen, first_key, end_key;  // keys < 0: the length is out of range

  static int64_t blocks(const AttentionProblem& p, const Splits& splits) {
    return p.batch * p.kv_heads * p.row_blocks(Rowwise::kSharedRows, kGeneralRows) * splits.count;
  }

  TS_DEVICE Split(const AttentionProblem& p, const Splits& splits) : p(p), splits(splits) {
    const unsigned row_blocks = p.row_blocks(Rowwise::kSharedRows, kGeneralRows),
                   kv_heads = p.kv_heads;
    const unsigned block = blockIdx.x / splits.count, head = block / row_blocks;
    split = blockIdx.x % splits.count;
    b = head / kv_heads;
    kv_head = head % kv_heads;
    // The longest rows start first.
    const RowBlock own =
        p.row_block(Rowwise::kSharedRows, kGeneralRows, b, row_blocks - 1 - block % row_blocks);
    extent = own.extent;
    first_row = own.first;
    rows = lesser<int64_t>(kGeneralRows, own.rows);
    keys = extent.seen_keys();
    const auto seen =
        p.band.keys_of(row(0).query - extent.first_query, row(rows - 1).query - extent.first_query,
                       extent.queries, greater<int64_t>(keys, 0));
    first_seen = seen.begin;
    const int64_t first_tile = seen.begin / kSplitKeys;
    const int64_t each = ceil_div(ceil_div(seen.end, kSplitKeys) - first_tile, splits.count);
    first_key = (first_tile + split * each) * kSplitKeys;
    end_key = lesser<int64_t>(first_key + each * kSplitKeys, seen.end);
  }

  // Rows past the last repeat it, so that they can be computed and ignored.
  TS_DEVICE QueryRow row(int r) const {
    const int64_t shared = first_row + lesser(r, rows - 1), group = p.group;
    return {b, kv_head * p.group + shared % group, extent.first_query + shared / group};
  }

  // New tokens are read from where they came, so no block waits for another to append them.
  // A key that no row sees may have no page, so a seen one stands in for it.
  TS_DEVICE const char* element(const KvCache& cache, int64_t key, int d) const {
    key = greater(key, first_seen);
    const int64_t old = p.cached && !p.is_appended ? keys - extent.queries : keys;
    const char* const row = key < old ? cache.slot(key) : cache.new_token(key - old);
    return row + d * (key < old ? cache.stored.column : cache.fresh.column);
  }

  // The block that holds a token's first query row appends that token.
  TS_DEVICE void append() const {
    if (!p.cached || p.is_appended || split != 0) return;
    const int64_t group = p.group;
    for (int64_t i = ceil_div(first_row, group) + threadIdx.x / 16; i * group < first_row + rows;
         i += blockDim.x / 16) {
      p.append(extent, kv_head, i, threadIdx.x % 16, 16);
    }
  }

  // `value` is the weighted sum of column d.
  TS_DEVICE void emit(const QueryRow& row, int d, float value, LogSumExp total) const {
    if (splits.count == 1) return row.finish(p, d, value, total, keys < 0);
    const int64_t slot = p.flat_row(b, row.head, row.query) * splits.count + split;
    splits.values[slot * p.v_dim + d] = value;
    if (d == 0) splits.totals[slot] = total;
  }
};

}  // namespace ts::cuda

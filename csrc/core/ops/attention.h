// One checked attention call, as every attention kernel receives it.
#pragma once

#include "core/dropout.h"
#include "core/kv_cache.h"
#include "core/mask_rule.h"
#include "core/score.h"

namespace ts {

constexpr int kMaxHeadSize = 512;

// Where one sequence lies along the query and key axes.
struct Extent {
  int64_t sequence, b;                            // b is 0 in a packed batch
  int64_t first_query, queries, first_key, keys;  // keys < 0: a cache's length is out of range
  bool is_tail;                                   // the rows after the last offset

  TS_INLINE int64_t seen_keys() const { return is_tail ? 0 : keys; }
  TS_INLINE int64_t seeing_queries() const { return is_tail ? 0 : queries; }
};

// What a kernel divides among its blocks. Shared rows are the query rows that read one K/V head:
// row r is query r / group of that head's query head r % group.
enum class Rowwise { kQueries, kSharedRows, kKeys };

struct RowBlock {
  Extent extent;
  int64_t first, rows;  // its first row within the sequence, and how many follow; may be <= 0
};

// A packed batch is a batch of one, whose query and key axes the offsets divide into sequences.
// A paged batch is both packed and cached, and its capacity is what a row of the table can name.
struct AttentionProblem {
  View q, k, v, out;                  // with a cache, k and v are the caches
  View new_k, new_v;                  // what to append to them
  View mask, bias;                    // broadcast to the scores; null when absent
  View lse;                           // optional, float32, one column
  const float *sinks, *alibi_slopes;  // optional, by query head
  LogSumExp* log_sum_exp;             // optional, by flat_row; its reference is in score_unit
  Integers lengths, query_offsets, key_offsets;
  PageTable table;
  Span served;  // two kernels may divide a paged batch: each takes sequences of these many queries
  Band band;
  Dropout dropout;
  int64_t batch, kv_heads, group, queries, capacity;
  int dim, v_dim;
  float scale, softcap, scale_over_cap;
  bool cached, packed, invariant;
  // A positive scale commutes with the maximum. So without a bias or a cap, kernels leave a score
  // as the bare dot product, and the scale joins the exponent as its unit.
  bool scale_is_folded;
  float score_unit;         // the scale if that is folded, or 1
  float to_log2;            // the same in powers of two
  View k_scales, v_scales;  // if the pages have 8 bits
  bool is_appended;         // an earlier launch has put the new tokens into the caches

  TS_INLINE bool is_paged() const { return table.shift; }
  TS_INLINE int64_t q_heads() const { return kv_heads * group; }
  TS_INLINE int64_t shared_rows() const { return queries * group; }
  TS_INLINE int64_t flat_row(int64_t b, int64_t head, int64_t query) const {
    return (b * q_heads() + head) * queries + query;
  }

  // How many keys a sequence has once its new ones are in, or -1 if its length is out of range.
  TS_INLINE int64_t keys(int64_t sequence, int64_t new_tokens) const {
    if (!cached) return capacity;
    const int64_t length = lengths[sequence];
    return length < 0 || length > capacity - new_tokens ? -1 : length + new_tokens;
  }

  TS_INLINE KvCache keys_of(const Extent& e, int64_t kv_head) const {
    return {k, new_k, k_scales, table, dim, e.b, kv_head, e.sequence, e.first_key, e.first_query};
  }
  TS_INLINE KvCache values_of(const Extent& e, int64_t kv_head) const {
    return {v, new_v, v_scales, table, v_dim, e.b, kv_head, e.sequence, e.first_key, e.first_query};
  }

  // Threads 0 to threads - 1 together write a sequence's new token i of one K/V head into both
  // caches, if it has a slot there.
  TS_INLINE void append(const Extent& e, int64_t kv_head, int64_t i, int thread = 0,
                        int threads = 1) const {
    const int64_t key = e.keys - e.queries + i;
    if (e.seen_keys() <= 0 || !keys_of(e, kv_head).has_slot(key)) return;
    keys_of(e, kv_head).append(i, key, thread, threads);
    values_of(e, kv_head).append(i, key, thread, threads);
  }

  // What a score loses, in its unit, for each step between its key and its query's position.
  TS_INLINE float slope(int64_t head) const {
    return scale_is_folded ? quick_quotient(alibi_slopes[head], scale) : alibi_slopes[head];
  }

  // The epilogue of every forward kernel. Saves a query's log-sum-exp if this thread `saves` it,
  // and returns the factor of its weighted values. Where that is 0, they must become zeros.
  TS_INLINE float finish_row(int64_t b, int64_t head, int64_t query, LogSumExp total,
                             bool is_out_of_range, bool saves) const {
    if (is_out_of_range) total.sum = kNaN;
    const float decay = sinks ? total.add_sink(sinks[head], score_unit) : 1.f;
    if (saves && log_sum_exp) log_sum_exp[flat_row(b, head, query)] = total;
    if (saves && lse.data) lse.float_at(b, head, query) = total.value(score_unit);
    return total.sum == 0.f ? 0.f : quick_quotient(dropout.gain * decay, total.sum);
  }

  // True when one mask row serves all heads and queries of a sequence, as a padding mask does.
  TS_INLINE bool mask_is_per_key() const { return mask.data && mask.head == 0 && mask.row == 0; }

  TS_INLINE bool mask_is_dense() const { return (mask.head | mask.row) != 0; }

  TS_INLINE uint64_t dropout_stream(int64_t sequence, int64_t head) const {
    return *dropout.seed + uint64_t(sequence * q_heads() + head);
  }

  // The tail of a packed batch counts as its last sequence.
  TS_INLINE int64_t sequences() const { return packed ? query_offsets.count : batch; }

  // Lies within the tensors whatever the offsets hold.
  TS_INLINE Extent extent(int64_t sequence) const {
    if (!packed) return {sequence, sequence, 0, queries, 0, keys(sequence, queries), false};
    const bool is_tail = sequence == sequences() - 1;
    const int64_t next = sequence + !is_tail;
    const int64_t first_query = clamp<int64_t>(query_offsets[sequence], 0, queries),
                  end_query = clamp(query_offsets[next], first_query, queries),
                  count = (is_tail ? queries : end_query) - first_query;
    if (cached)
      return {sequence, 0, first_query, count, 0, is_tail ? 0 : keys(sequence, count), is_tail};
    const int64_t first_key = clamp<int64_t>(key_offsets[sequence], 0, capacity),
                  end_key = clamp(key_offsets[next], first_key, capacity);
    return {sequence, 0, first_query, count, first_key, (is_tail ? capacity : end_key) - first_key,
            is_tail};
  }

  TS_INLINE bool serves(const Extent& e) const {
    return e.queries >= served.begin && e.queries < served.end;
  }

  // No page before this key's is ever read.
  TS_INLINE int64_t first_seen_key(const Extent& e) const {
    return band.keys_of(0, e.queries, greater<int64_t>(e.seen_keys(), 0)).begin;
  }

  // The last sequence of a packed batch that starts at or before this query.
  TS_INLINE int64_t sequence_of(int64_t query) const {
    int64_t sequence = 0;
    for (int64_t end = sequences(); end - sequence > 1;) {
      const int64_t middle = (sequence + end) / 2;
      (query_offsets[middle] > query ? end : sequence) = middle;
    }
    return sequence;
  }

  TS_INLINE int64_t rows(Rowwise rowwise, int64_t query_count, int64_t key_count) const {
    return rowwise == Rowwise::kKeys      ? key_count
           : rowwise == Rowwise::kQueries ? query_count
                                          : query_count * group;
  }

  // Enough blocks of `size` rows for one head of one batch entry. Packed sequence s has those from
  // s + (rows before it) / size on, which needs no sum over the sequences and wastes at most one.
  TS_INLINE int64_t row_blocks(Rowwise rowwise, int size) const {
    const int64_t all = rows(rowwise, queries, capacity);
    return packed ? all / size + sequences() : ceil_div(all, size);
  }

  TS_INLINE RowBlock row_block(Rowwise rowwise, int size, int64_t b, int64_t index) const {
    int64_t sequence = b, first_block = 0;
    if (packed) {
      const Integers& offsets = rowwise == Rowwise::kKeys ? key_offsets : query_offsets;
      for (int64_t end = sequences(); end - sequence > 1;) {
        const int64_t middle = (sequence + end) / 2, offset = greater<int64_t>(offsets[middle], 0);
        const int64_t block =
            middle + rows(rowwise, lesser(offset, queries), lesser(offset, capacity)) / size;
        if (block > index) {
          end = middle;
        } else {
          sequence = middle, first_block = block;
        }
      }
    }
    const Extent e = extent(sequence);
    const int64_t first = (index - first_block) * size;
    return {e, first, rows(rowwise, e.queries, e.keys) - first};
  }
};

// Flat K/V heads first, first + step, ...
struct Heads {
  int64_t first, step, count;
};

struct GradientProblem {
  AttentionProblem forward;
  View grad_out, grad_q, grad_k, grad_v;
  View grad_bias;             // float32, broadcast to the scores and added to; null when absent
  View grad_lse, grad_sinks;  // optional, like forward.lse
  bool deterministic;
  // On CUDA, each query's sum of dS by flat_row: a trial run saves it for the next. Or null.
  float* trial_sums;
  const float* measured_sums;

  // What the gradients of a query's weights are measured from: dS = P * (grad_out . v - mean).
  // `dot` is grad_out . out. Also saves the query's term of its sink's gradient, if this `saves`.
  TS_INLINE float start_row(int64_t b, int64_t head, int64_t query, LogSumExp total, float dot,
                            bool saves) const {
    const float mean = grad_lse.data ? dot - grad_lse.float_at(b, head, query) : dot;
    if (saves && grad_sinks.data)
      grad_sinks.float_at(b, head, query) = sink_term(head, total, mean);
    return mean;
  }

  // What a query's mean lost to rounding, from the `sum` of its dS: with the sink's, they should
  // add up to grad_lse. That loss shifts all of its dS the same way, so with few queries it can
  // outweigh every other error in grad_q. It is too small to be added to the mean itself.
  TS_INLINE float excess(int64_t b, int64_t head, int64_t query, LogSumExp total, float mean,
                         float sum) const {
    if (forward.sinks) sum += sink_term(head, total, mean);
    return grad_lse.data ? sum - grad_lse.float_at(b, head, query) : sum;
  }

  // Heads that add to the same elements of grad_bias take turns, if their order is to be fixed.
  TS_INLINE int64_t turns() const { return batch_turns() * head_turns(); }
  TS_INLINE Heads heads_of_turn(int64_t turn) const {
    const AttentionProblem& p = forward;
    return {head_turns() > 1 ? turn : turn * p.kv_heads, head_turns(),
            p.batch * p.kv_heads / turns()};
  }

 private:
  TS_INLINE float sink_term(int64_t head, LogSumExp total, float mean) const {
    return -mean * total.weight_of(forward.sinks[head], forward.score_unit);
  }
  TS_INLINE bool is_ordered() const { return deterministic && grad_bias.data; }
  TS_INLINE int64_t batch_turns() const {
    return is_ordered() && grad_bias.batch == 0 ? forward.batch : 1;
  }
  TS_INLINE int64_t head_turns() const {
    return is_ordered() && grad_bias.head == 0 ? forward.kv_heads : 1;
  }
};

void check(const TsAttention& call, TsDevice device);
void check(const TsAttentionBackward& call, TsDevice device);
// The call's sinks and slopes must by now be contiguous float32, if the problem is to read them.
AttentionProblem describe(const TsAttention& call);
GradientProblem describe(const TsAttentionBackward& call);

}  // namespace ts

#include "core/ops/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/error.h"
#include "core/tensor.h"

namespace ts {
namespace {

bool is_paged(const TsAttention& c) { return present(c.page_table); }

bool has_scales(const TsAttention& c) { return present(c.k_scales) || present(c.v_scales); }

bool is_cached(const TsAttention& c) {
  return present(c.lengths) || present(c.k_cache) || present(c.v_cache);
}

bool is_packed(const TsAttention& c) {
  return present(c.cu_seqlens_q) || present(c.cu_seqlens_k) || is_paged(c);
}

// [tokens, heads, size] as [1, heads, tokens, size].
TsTensor with_four_axes(const TsTensor& t) {
  if (t.rank != 3) return t;
  return {t.data,
          t.dtype,
          4,
          {1, t.shape[1], t.shape[0], t.shape[2]},
          {0, t.strides[1], t.strides[0], t.strides[2]}};
}

TsTensor scores_of(const TsAttention& c) {
  const TsTensor q = with_four_axes(c.q), k = with_four_axes(present(c.lengths) ? c.k_cache : c.k);
  const int64_t keys = is_paged(c) ? c.page_table.shape[1] * k.shape[2] : k.shape[2];
  return shaped(TS_FLOAT32, {q.shape[0], q.shape[1], q.shape[2], keys});
}

// `t` with another size along its last axis.
TsTensor resized(TsTensor t, int64_t size) {
  t.shape[t.rank - 1] = size;
  return t;
}

int64_t head_size(const TsTensor& t) { return t.shape[t.rank - 1]; }

View view(const TsTensor& tensor) {
  const TsTensor t = with_four_axes(tensor);
  const int64_t bytes = size_of(t.dtype);
  return {static_cast<char*>(t.data), t.strides[0] * bytes, t.strides[1] * bytes,
          t.strides[2] * bytes,       t.strides[3] * bytes, t.dtype};
}

// Of a tensor with one number for each row of the result.
View view_of_rows(TsTensor t) {
  if (present(t)) t.shape[t.rank] = 1, t.strides[t.rank++] = 0;
  return view(t);
}

PageTable page_table_of(const TsAttention& c) {
  const TsTensor& t = c.page_table;
  if (!present(t)) return {};
  return {{t.data, t.shape[1], t.strides[1], t.dtype == TS_INT64},
          t.strides[0] * size_of(t.dtype),
          c.k_cache.shape[0],
          __builtin_ctzll(c.k_cache.shape[2])};
}

void check_operands(const TsAttention& c) {
  const bool packed = is_packed(c);
  const int rank = packed ? 3 : 4;
  const char* const layout =
      packed ? "[tokens, heads, head size]" : "[batch, heads, tokens, head size]";
  check_values("q", c.q, rank, layout);
  check_values("k", c.k, rank, layout);
  check_values("v", c.v, rank, layout);
  TsTensor k = resized(c.k, head_size(c.q));
  k.dtype = c.q.dtype;
  if (!packed) k.shape[0] = c.q.shape[0];
  check_like("k", c.k, k, packed ? "with q's head size" : "with q's batch and head size");
  check_like("v", c.v, resized(k, head_size(c.v)), "like k but for the last axis");
  const int64_t q_heads = c.q.shape[1], kv_heads = c.k.shape[1];
  if (kv_heads == 0 ? q_heads != 0 : q_heads % kv_heads != 0) {
    fail(TS_BAD_VALUE, "q has ", q_heads, " heads, which is not a multiple of k's ", kv_heads,
         "; the layout is ", layout);
  }
  if (const int64_t size = greater(head_size(c.q), head_size(c.v)); size > kMaxHeadSize) {
    fail(TS_BAD_VALUE, "the head size is ", size, "; at most ", kMaxHeadSize,
         " is supported. The layout is ", layout);
  }
}

// Offsets on the GPU cannot be read without synchronising, so there the kernels guard themselves.
void check_offsets(const char* name, const TsTensor& t, int64_t tokens, TsDevice device) {
  check_lengths(name, t, "[batch + 1]");
  const Integers offsets = integers(t);
  if (offsets.count == 0) fail(TS_BAD_VALUE, name, " is empty; expected batch + 1 offsets, from 0");
  for (int64_t b = 0; device == TS_CPU && b < offsets.count; ++b) {
    if (b == 0 ? offsets[b] != 0 : offsets[b] < offsets[b - 1] || offsets[b] > tokens) {
      fail(TS_BAD_VALUE, name, "[", b, "] is ", offsets[b],
           "; expected offsets, not lengths, that start at 0, never fall, and stay within the ",
           tokens, " tokens");
    }
  }
}

void check_packing(const TsAttention& c, TsDevice device) {
  if (present(c.mask) || present(c.bias) || is_cached(c))
    fail(TS_BAD_VALUE, "packed attention takes no mask or bias, and a cache only with page_table");
  check_offsets("cu_seqlens_q", c.cu_seqlens_q, c.q.shape[0], device);
  check_offsets("cu_seqlens_k", c.cu_seqlens_k, c.k.shape[0], device);
  check_like("cu_seqlens_k", c.cu_seqlens_k,
             shaped(c.cu_seqlens_k.dtype, {c.cu_seqlens_q.shape[0]}),
             "as many offsets as cu_seqlens_q");
}

void check_only_new_tokens(int64_t keys, int64_t queries) {
  if (keys != queries) {
    fail(TS_BAD_VALUE, "k has ", keys, " tokens and q has ", queries,
         "; pass only the new tokens' keys and values, since the earlier ones are in the cache");
  }
}

void check_both_are_writable(const char* k_name, const TsTensor& k, const char* v_name,
                             const TsTensor& v, TsDevice device) {
  check_writable(k_name, k);
  check_writable(v_name, v);
  if (device == TS_CHECK_ONLY) return;
  if (k.data == v.data && numel(k) > 0 && numel(v) > 0)
    fail(TS_BAD_VALUE, k_name, " and ", v_name, " are the same memory; give each its own");
}

void check_cache(const TsAttention& c, TsDevice device) {
  const int64_t batch = c.q.shape[0], queries = c.q.shape[2], heads = c.k.shape[1];
  check_only_new_tokens(c.k.shape[2], queries);
  check_values("k_cache", c.k_cache, 4, "[batch, key heads, capacity, head size]");
  const int64_t capacity = c.k_cache.shape[2];
  check_like("k_cache", c.k_cache, shaped(c.q.dtype, {batch, heads, capacity, c.k.shape[3]}),
             "k's shape with the capacity in place of the tokens");
  check_like("v_cache", c.v_cache, shaped(c.q.dtype, {batch, heads, capacity, c.v.shape[3]}),
             "v's shape with k_cache's capacity in place of the tokens");
  check_both_are_writable("k_cache", c.k_cache, "v_cache", c.v_cache, device);
  check_lengths("lengths", c.lengths);
  check_like("lengths", c.lengths, shaped(c.lengths.dtype, {batch}), "one length per sequence");
  const Integers lengths = integers(c.lengths);
  for (int64_t b = 0; device == TS_CPU && b < batch; ++b) {
    if (lengths[b] < 0 || lengths[b] > capacity - queries) {
      fail(TS_BAD_VALUE, "lengths[", b, "] is ", lengths[b], ", so ", queries,
           " new tokens do not fit a cache of capacity ", capacity,
           "; expected 0 <= length <= capacity - new tokens");
    }
  }
}

// Reads only the entries of the table that the kernels will.
void check_pages_in_use(const TsAttention& c) {
  const PageTable table = page_table_of(c);
  const Integers lengths = integers(c.lengths), offsets = integers(c.cu_seqlens_q);
  const Band band = checked_band(c.band);
  const int64_t entries = c.page_table.shape[1], capacity = entries * table.page_size();
  std::vector<std::pair<int64_t, int64_t>> written;  // a page, and its sequence
  for (int64_t b = 0; b < lengths.count; ++b) {
    const int64_t length = lengths[b], tokens = offsets[b + 1] - offsets[b];
    if (length < 0 || length > capacity - tokens) {
      fail(TS_BAD_VALUE, "lengths[", b, "] is ", length, ", so ", tokens,
           " new tokens do not fit the capacity ", capacity, " of a row of page_table (", entries,
           " pages of ", table.page_size(), "); expected 0 <= length <= capacity - new tokens");
    }
    if (tokens == 0) continue;
    const int64_t keys = length + tokens, first = band.keys_of(0, tokens, keys).begin;
    for (int64_t entry = first >> table.shift; entry << table.shift < keys; ++entry) {
      const int64_t page = table.row(b)[entry];
      if (page < 0 || page >= table.pages) {
        fail(TS_BAD_VALUE, "page_table[", b, ", ", entry, "] is ", page,
             "; expected a page number from 0 and below ", table.pages, ", since token ",
             greater(first, entry << table.shift), " of that sequence lies there");
      }
      if (entry >= length >> table.shift) written.emplace_back(page, b);
    }
  }
  std::sort(written.begin(), written.end());
  for (size_t i = 1; i < written.size(); ++i) {
    if (written[i].first == written[i - 1].first) {
      fail(TS_BAD_VALUE, "page_table sends new tokens to page ", written[i].first,
           " twice, from rows ", written[i - 1].second, " and ", written[i].second,
           "; only full pages may be shared, so give each a page of its own");
    }
  }
}

void check_scales(const TsAttention& c, TsDevice device) {
  if (!present(c.k_scales) || !present(c.v_scales) || c.k_cache.dtype != TS_INT8) {
    fail(TS_BAD_TYPE, "k_pages is ", dtype_name(c.k_cache.dtype),
         "; int8 pages go with both k_scales and v_scales, and other pages with neither");
  }
  TsTensor wanted = resized(c.k_cache, 1);
  wanted.dtype = TS_FLOAT32;
  for (const auto& [name, t] : {std::pair{"k_scales", &c.k_scales}, {"v_scales", &c.v_scales}}) {
    if (t->dtype != TS_FLOAT32)
      fail(TS_BAD_TYPE, name, " is ", dtype_name(t->dtype), "; expected float32");
    check_like(name, *t, wanted, "like k_pages with a last axis of 1");
  }
  check_both_are_writable("k_scales", c.k_scales, "v_scales", c.v_scales, device);
}

void check_paging(const TsAttention& c, TsDevice device) {
  if (present(c.mask) || present(c.bias) || present(c.cu_seqlens_k) || c.dropout_p != 0)
    fail(TS_BAD_VALUE, "paged attention takes no mask, bias, dropout or cu_seqlens_k");
  check_only_new_tokens(c.k.shape[0], c.q.shape[0]);
  const bool has_8_bits = c.k_cache.dtype == TS_INT8 || has_scales(c);
  const int32_t dtype = has_8_bits ? TS_INT8 : c.q.dtype;
  TsTensor as_values = c.k_cache;
  if (has_8_bits) as_values.dtype = c.q.dtype;
  check_values("k_pages", as_values, 4, "[pages, key heads, page size, head size]");
  if (has_8_bits) check_scales(c, device);
  const int64_t pages = c.k_cache.shape[0], heads = c.k.shape[1], size = c.k_cache.shape[2];
  check_like("k_pages", c.k_cache, shaped(dtype, {pages, heads, size, head_size(c.k)}),
             "which is [pages, k's heads, page size, k's head size]");
  check_like("v_pages", c.v_cache, shaped(dtype, {pages, heads, size, head_size(c.v)}),
             "like k_pages but with v's head size");
  if (size < kLeastPageSize || (size & (size - 1)) != 0) {
    fail(TS_BAD_VALUE, "the page size is ", size, "; expected a power of two from ", kLeastPageSize,
         ". The layout is [pages, key heads, page size, head size]");
  }
  check_both_are_writable("k_pages", c.k_cache, "v_pages", c.v_cache, device);
  check_lengths("page_table", c.page_table, "[batch, pages of each sequence]", 2);
  const int64_t batch = c.page_table.shape[0];
  check_lengths("lengths", c.lengths);
  check_like("lengths", c.lengths, shaped(c.lengths.dtype, {batch}),
             "one length per row of page_table");
  check_offsets("cu_seqlens", c.cu_seqlens_q, c.q.shape[0], device);
  check_like("cu_seqlens", c.cu_seqlens_q, shaped(c.cu_seqlens_q.dtype, {batch + 1}),
             "one offset more than page_table has rows");
  if (device == TS_CPU) check_pages_in_use(c);
}

void check_per_head(const char* name, const TsTensor& t, int64_t heads) {
  if (!present(t)) return;
  if (!is_floating(t.dtype))
    fail(TS_BAD_TYPE, name, " is ", dtype_name(t.dtype), "; cast it to a floating-point type");
  check_like(name, t, shaped(t.dtype, {heads}), "one value per query head");
}

void check_inputs(const TsAttention& c, TsDevice device) {
  check_operands(c);
  if (is_paged(c)) {
    check_paging(c, device);
  } else if (has_scales(c)) {
    fail(TS_BAD_VALUE, "k_scales and v_scales need a page_table");
  } else if (is_packed(c)) {
    check_packing(c, device);
  } else if (is_cached(c)) {
    check_cache(c, device);
  }
  check_mask_and_bias(c.mask, c.bias, scores_of(c));
  check_per_head("sinks", c.sinks, c.q.shape[1]);
  check_per_head("alibi_slopes", c.alibi_slopes, c.q.shape[1]);
  checked_band(c.band);
  if (present(c.lengths) && c.band.top_left)
    fail(TS_BAD_VALUE, "top_left does not go with a cache, whose new tokens are the last");
  check_scale(c.scale);
  if (!(c.softcap >= 0) || std::isinf(c.softcap)) {
    fail(TS_BAD_VALUE, "softcap is ", c.softcap, "; expected a positive, finite number");
  }
  check_dropout(c.dropout_p, c.seed, device);
  if (c.invariant && c.dropout_p > 0) {
    fail(TS_BAD_VALUE, "dropout_p is ", c.dropout_p,
         " with invariant, but what is dropped depends on a row's place; turn one of them off");
  }
}

// An optional tensor with one number for each row of the result.
void check_per_row(const char* name, const TsTensor& t, TsTensor q) {
  if (!present(t)) return;
  q.dtype = TS_FLOAT32;
  --q.rank;
  check_like(name, t, q, "like out without its last axis");
}

void check_results(const TsAttention& c, bool needs_log_sum_exp) {
  check_like("out", c.out, resized(c.q, head_size(c.v)), "one value row per query");
  if (!needs_log_sum_exp && !present(c.log_sum_exp)) return;
  TsTensor pairs =
      is_packed(c) ? shaped(TS_FLOAT32, {c.q.shape[1], c.q.shape[0], 2}) : resized(scores_of(c), 2);
  check_contiguous("log_sum_exp", c.log_sum_exp, pairs, "two values per query");
  if (reinterpret_cast<uintptr_t>(c.log_sum_exp.data) % alignof(LogSumExp) != 0)
    fail(TS_BAD_VALUE, "log_sum_exp must start on a multiple of ", alignof(LogSumExp), " bytes");
}

}  // namespace

void check(const TsAttention& c, TsDevice device) {
  check_inputs(c, device);
  if (device == TS_CHECK_ONLY) return;
  check_results(c, /*needs_log_sum_exp=*/false);
  check_writable("out", c.out);
  check_per_row("lse", c.lse, c.q);
  check_writable("lse", c.lse);
}

void check(const TsAttentionBackward& c, TsDevice device) {
  const TsAttention& forward = c.forward;
  check_inputs(forward, device);
  if (present(forward.lengths)) fail(TS_BAD_VALUE, "attention with a cache has no backward pass");
  check_results(forward, /*needs_log_sum_exp=*/true);
  check_like("grad_out", c.grad_out, forward.out, "like out");
  check_per_row("grad_lse", c.grad_lse, forward.q);
  if (device == TS_CHECK_ONLY) return;
  const auto check_gradient = [](const char* name, const TsTensor& gradient, const TsTensor& of) {
    check_like(name, gradient, of, "like the input");
    check_writable(name, gradient);
  };
  check_gradient("grad_q", c.grad_q, forward.q);
  check_gradient("grad_k", c.grad_k, forward.k);
  check_gradient("grad_v", c.grad_v, forward.v);
  if (present(c.grad_sinks) && !present(forward.sinks))
    fail(TS_BAD_VALUE, "grad_sinks needs sinks");
  check_per_row("grad_sinks", c.grad_sinks, forward.q);
  check_writable("grad_sinks", c.grad_sinks);
  if (!present(c.grad_bias)) return;
  if (!present(forward.bias)) fail(TS_BAD_VALUE, "grad_bias needs a bias");
  const TsTensor scores = scores_of(forward);
  check_mask_and_bias({}, c.grad_bias, scores);
  TsTensor wanted = c.grad_bias;
  wanted.dtype = TS_FLOAT32;
  wanted.rank = greater(wanted.rank, 1);
  check_contiguous("grad_bias", c.grad_bias, resized(wanted, scores.shape[3]),
                   "one column per key");
}

AttentionProblem describe(const TsAttention& c) {
  const TsTensor scores = scores_of(c);
  AttentionProblem p{};
  p.cached = present(c.lengths);
  p.q = view(c.q);
  p.k = view(p.cached ? c.k_cache : c.k);
  p.v = view(p.cached ? c.v_cache : c.v);
  p.new_k = view(c.k);
  p.new_v = view(c.v);
  p.k_scales = view(c.k_scales);
  p.v_scales = view(c.v_scales);
  p.out = view(c.out);
  p.mask = view(broadcast(c.mask, scores));
  p.bias = view(broadcast(c.bias, scores));
  p.log_sum_exp = static_cast<LogSumExp*>(c.log_sum_exp.data);
  p.lse = view_of_rows(c.lse);
  p.sinks = static_cast<const float*>(c.sinks.data);
  p.alibi_slopes = static_cast<const float*>(c.alibi_slopes.data);
  p.table = page_table_of(c);
  p.invariant = c.invariant != 0;
  p.lengths = integers(c.lengths);
  p.packed = is_packed(c);
  p.query_offsets = integers(c.cu_seqlens_q);
  p.key_offsets = integers(c.cu_seqlens_k);
  p.band = checked_band(c.band);
  p.dropout = dropout_of(c.dropout_p, c.seed);
  p.batch = scores.shape[0];
  p.kv_heads = c.k.shape[1];
  p.group = p.kv_heads ? c.q.shape[1] / p.kv_heads : 0;
  p.queries = scores.shape[2];
  p.capacity = scores.shape[3];
  p.dim = int(head_size(c.q));
  p.v_dim = int(head_size(c.v));
  p.scale = c.default_scale ? float(1 / std::sqrt(double(greater(p.dim, 1)))) : c.scale;
  p.softcap = c.softcap;
  p.scale_over_cap = p.softcap > 0 ? p.scale / p.softcap : 0;
  p.served = {1, INT64_MAX};
  // Sinks and slopes are divided by a folded scale, and must not overflow.
  const float least_folded = p.sinks || p.alibi_slopes ? 1e-6f : 0.f;
  p.scale_is_folded = !p.bias.data && p.softcap == 0 && p.scale > least_folded;
  p.score_unit = p.scale_is_folded ? p.scale : 1.f;
  p.to_log2 = p.score_unit * kLog2e;
  return p;
}

GradientProblem describe(const TsAttentionBackward& c) {
  GradientProblem g{};
  g.forward = describe(c.forward);
  // Even if every weight is dropped, the log-sum-exp has a gradient.
  if (present(c.grad_lse) && g.forward.dropout.gain == 0) g.forward.dropout.gain = 1;
  g.grad_out = view(c.grad_out);
  g.grad_q = view(c.grad_q);
  g.grad_k = view(c.grad_k);
  g.grad_v = view(c.grad_v);
  g.grad_bias = view(broadcast(c.grad_bias, scores_of(c.forward)));
  g.grad_lse = view_of_rows(c.grad_lse);
  g.grad_sinks = view_of_rows(c.grad_sinks);
  g.deterministic = c.deterministic != 0;
  return g;
}

}  // namespace ts

#include "core/ops/attention.h"

#include <cmath>

#include "core/error.h"
#include "core/tensor.h"

namespace ts {
namespace {

bool is_packed(const TsAttention& c) { return present(c.cu_seqlens_q) || present(c.cu_seqlens_k); }

bool is_paged(const TsAttention& c) { return present(c.page_table); }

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
  if (present(c.mask) || present(c.bias) || present(c.lengths))
    fail(TS_BAD_VALUE, "packed attention takes no mask, bias or cache");
  check_offsets("cu_seqlens_q", c.cu_seqlens_q, c.q.shape[0], device);
  check_offsets("cu_seqlens_k", c.cu_seqlens_k, c.k.shape[0], device);
  check_like("cu_seqlens_k", c.cu_seqlens_k,
             shaped(c.cu_seqlens_k.dtype, {c.cu_seqlens_q.shape[0]}),
             "as many offsets as cu_seqlens_q");
}

void check_cache(const TsAttention& c, TsDevice device) {
  const int64_t batch = c.q.shape[0], queries = c.q.shape[2], heads = c.k.shape[1];
  if (c.k.shape[2] != queries) {
    fail(TS_BAD_VALUE, "k has ", c.k.shape[2], " tokens and q has ", queries,
         "; pass only the new tokens' keys and values, since the earlier ones are in the cache");
  }
  check_values("k_cache", c.k_cache, 4, "[batch, key heads, capacity, head size]");
  const int64_t capacity = c.k_cache.shape[2];
  check_like("k_cache", c.k_cache, shaped(c.q.dtype, {batch, heads, capacity, c.k.shape[3]}),
             "k's shape with the capacity in place of the tokens");
  check_like("v_cache", c.v_cache, shaped(c.q.dtype, {batch, heads, capacity, c.v.shape[3]}),
             "v's shape with k_cache's capacity in place of the tokens");
  check_writable("k_cache", c.k_cache);
  check_writable("v_cache", c.v_cache);
  check_lengths("lengths", c.lengths);
  check_like("lengths", c.lengths, shaped(c.lengths.dtype, {batch}), "one length per sequence");
  if (device == TS_CHECK_ONLY) return;
  if (c.k_cache.data == c.v_cache.data && numel(c.k_cache) > 0 && numel(c.v_cache) > 0) {
    fail(TS_BAD_VALUE, "k_cache and v_cache are the same memory; give each its own");
  }
  const Integers lengths = integers(c.lengths);
  for (int64_t b = 0; device == TS_CPU && b < batch; ++b) {
    if (lengths[b] < 0 || lengths[b] > capacity - queries) {
      fail(TS_BAD_VALUE, "lengths[", b, "] is ", lengths[b], ", so ", queries,
           " new tokens do not fit a cache of capacity ", capacity,
           "; expected 0 <= length <= capacity - new tokens");
    }
  }
}

void check_inputs(const TsAttention& c, TsDevice device) {
  check_operands(c);
  if (!is_paged(c) && is_packed(c)) check_packing(c, device);
  if (!is_paged(c) && (present(c.lengths) || present(c.k_cache) || present(c.v_cache)))
    check_cache(c, device);
  check_mask_and_bias(c.mask, c.bias, scores_of(c));
  checked_band(c.band);
  check_scale(c.scale);
  if (!(c.softcap >= 0) || std::isinf(c.softcap)) {
    fail(TS_BAD_VALUE, "softcap is ", c.softcap, "; expected a positive, finite number");
  }
  check_dropout(c.dropout_p, c.seed, device);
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
}

void check(const TsAttentionBackward& c, TsDevice device) {
  const TsAttention& forward = c.forward;
  check_inputs(forward, device);
  if (present(forward.lengths)) fail(TS_BAD_VALUE, "attention with a cache has no backward pass");
  check_results(forward, /*needs_log_sum_exp=*/true);
  check_like("grad_out", c.grad_out, forward.out, "like out");
  if (device == TS_CHECK_ONLY) return;
  const auto check_gradient = [](const char* name, const TsTensor& gradient, const TsTensor& of) {
    check_like(name, gradient, of, "like the input");
    check_writable(name, gradient);
  };
  check_gradient("grad_q", c.grad_q, forward.q);
  check_gradient("grad_k", c.grad_k, forward.k);
  check_gradient("grad_v", c.grad_v, forward.v);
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
  // Sinks and slopes are divided by a folded scale, and must not overflow.
  const float least_folded = p.sinks || p.alibi_slopes ? 1e-6f : 0.f;
  p.scale_is_folded = !p.bias.data && p.softcap == 0 && p.scale > least_folded;
  p.score_unit = p.scale_is_folded ? p.scale : 1.f;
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

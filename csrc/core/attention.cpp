#include <cmath>

#include "core/error.h"
#include "core/operators.h"
#include "core/tensor.h"

namespace ts {
namespace {

TsTensor scores_of(const TsAttention& c) {
  const TsTensor& keys = present(c.lengths) ? c.k_cache : c.k;
  return shaped(TS_FLOAT32, {c.q.shape[0], c.q.shape[1], c.q.shape[2], keys.shape[2]});
}

View view(const TsTensor& t) {
  const int64_t bytes = size_of(t.dtype);
  return {static_cast<char*>(t.data), t.strides[0] * bytes, t.strides[1] * bytes,
          t.strides[2] * bytes,       t.strides[3] * bytes, t.dtype};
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

}  // namespace

void check(const TsAttention& c, TsDevice device) {
  check_values("q", c.q, 4, "[batch, heads, queries, head size]");
  check_values("k", c.k, 4, "[batch, key heads, keys, head size]");
  check_values("v", c.v, 4, "[batch, key heads, keys, value size]");
  const int64_t batch = c.q.shape[0], q_heads = c.q.shape[1], dim = c.q.shape[3];
  const int64_t kv_heads = c.k.shape[1], keys = c.k.shape[2], v_dim = c.v.shape[3];
  check_like("k", c.k, shaped(c.q.dtype, {batch, kv_heads, keys, dim}),
             "with q's batch and head size");
  check_like("v", c.v, shaped(c.q.dtype, {batch, kv_heads, keys, v_dim}),
             "with k's batch, heads and keys");
  if (kv_heads == 0 ? q_heads != 0 : q_heads % kv_heads != 0) {
    fail(TS_BAD_VALUE, "q has ", q_heads, " heads, which is not a multiple of k's ", kv_heads,
         "; the layout is [batch, heads, tokens, head size]");
  }
  if (greater(dim, v_dim) > kMaxHeadSize) {
    fail(TS_BAD_VALUE, "the head size is ", greater(dim, v_dim), "; at most ", kMaxHeadSize,
         " is supported. The layout is [batch, heads, tokens, head size]");
  }
  if (present(c.lengths) || present(c.k_cache) || present(c.v_cache)) check_cache(c, device);
  check_mask_and_bias(c.mask, c.bias, scores_of(c));
  checked_band(c.band);
  check_scale(c.scale);
  if (!(c.softcap >= 0) || std::isinf(c.softcap)) {
    fail(TS_BAD_VALUE, "softcap is ", c.softcap, "; expected a positive, finite number");
  }
  if (device == TS_CHECK_ONLY) return;
  check_like("out", c.out, shaped(c.q.dtype, {batch, q_heads, c.q.shape[2], v_dim}),
             "one value row per query");
  check_writable("out", c.out);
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
  p.lengths = integers(c.lengths);
  p.band = checked_band(c.band);
  p.batch = c.q.shape[0];
  p.kv_heads = c.k.shape[1];
  p.group = p.kv_heads ? c.q.shape[1] / p.kv_heads : 0;
  p.queries = c.q.shape[2];
  p.capacity = scores.shape[3];
  p.dim = int(c.q.shape[3]);
  p.v_dim = int(c.v.shape[3]);
  p.scale = c.default_scale ? float(1 / std::sqrt(double(greater(p.dim, 1)))) : c.scale;
  p.softcap = c.softcap;
  return p;
}

}  // namespace ts

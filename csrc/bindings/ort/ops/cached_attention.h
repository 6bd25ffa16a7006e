// CachedAttention and PagedAttention, and their Stacked forms, which take q, k and v as one tensor.
// QuantisedPagedAttention has 8-bit pages.
// StackedPagedAttention is in no file: a Generator makes it as it loads a model.
#pragma once

#include "bindings/ort/ops/attention.h"

namespace ts::ort {

// Cuts [batch, tokens, q | k | v] into views. The caches tell the heads and sizes of k and v.
inline void unstack(const TsTensor& qkv, TsAttention& call) {
  check_values("qkv", qkv, 3, "[batch, tokens, width]");
  check_values("k_cache", call.k_cache, 4, "[batch, key heads, capacity, head size]");
  check_values("v_cache", call.v_cache, 4, "[batch, key heads, capacity, head size]");
  const int64_t kv_heads = call.k_cache.shape[1], size = call.k_cache.shape[3],
                v_size = call.v_cache.shape[3], q_width = qkv.shape[2] - kv_heads * (size + v_size);
  if (q_width < 0 || size == 0 || q_width % size != 0) {
    fail(TS_BAD_VALUE, "qkv is ", qkv.shape[2], " wide; expected whole query heads of size ", size,
         ", then the caches' ", kv_heads, " heads of keys and of values");
  }
  int64_t column = 0;
  const auto cut = [&](int64_t heads, int64_t head_size) -> TsTensor {
    char* const data = static_cast<char*>(qkv.data) + column * size_of(qkv.dtype);
    column += heads * head_size;
    return {data,
            qkv.dtype,
            4,
            {qkv.shape[0], heads, qkv.shape[1], head_size},
            {qkv.strides[0], head_size, qkv.strides[1], 1}};
  };
  call.q = cut(q_width / size, size);
  call.k = cut(kv_heads, size);
  call.v = cut(kv_heads, v_size);
}

// A present that is not bound to its past starts as a copy of it.
inline TsTensor present_of(Run& run, const TsTensor& past) {
  const TsTensor present = run.next_output(past);
  if (present.data != past.data)
    Run::require(ts_copy(present.data, past.data, numel(past) * size_of(past.dtype), &run.context));
  return present;
}

inline TsAttention causal_attention_of(const Attributes& node) {
  return attention_of(node, {node.integer("window_left", -1), 0, 0, 0});
}

template <bool kStacked>
Compute prepare_cached_attention(const Attributes& node) {
  const TsAttention options = causal_attention_of(node);
  return [options, layout = kStacked ? Layout{true} : Layout::of(node)](Run& run) {
    TsAttention call = options;
    const TsTensor qkv = kStacked ? run.next_input() : TsTensor{};
    for (TsTensor* t : {&call.q, &call.k, &call.v})
      *t = kStacked ? TsTensor{} : layout(run.next_input());
    for (TsTensor* t : {&call.k_cache, &call.v_cache, &call.lengths}) *t = run.next_input();
    if (kStacked) unstack(qkv, call);
    finish_inputs(run, call);

    TsTensor out = layout.result_of(call);
    const TsTensor merged =
        shaped(out.dtype, {out.shape[0], out.shape[1], out.shape[2] * out.shape[3]});
    out.data = run.next_output(kStacked ? merged : out).data;
    call.out = layout(out);
    for (TsTensor* cache : {&call.k_cache, &call.v_cache}) *cache = present_of(run, *cache);
    attend(run, call);
  };
}

// [1, heads, tokens, size] as [tokens, heads, size].
inline TsTensor as_packed(const TsTensor& t) {
  if (t.shape[0] != 1)
    fail(TS_BAD_VALUE, "qkv has a batch of ", t.shape[0], "; expected one packed row");
  return {
      t.data, t.dtype, 3, {t.shape[2], t.shape[1], t.shape[3]}, {t.strides[2], t.strides[1], 1}};
}

template <bool kStacked, bool kQuantised = false>
Compute prepare_paged_attention(const Attributes& node) {
  return [options = causal_attention_of(node)](Run& run) {
    TsAttention call = options;
    const TsTensor qkv = kStacked ? run.next_input() : TsTensor{};
    for (TsTensor* t : {&call.q, &call.k, &call.v}) *t = kStacked ? TsTensor{} : run.next_input();
    for (TsTensor* t :
         {&call.k_cache, &call.v_cache, &call.page_table, &call.lengths, &call.cu_seqlens_q})
      *t = run.next_input();
    for (TsTensor* t : {&call.k_scales, &call.v_scales})
      *t = kQuantised ? run.next_input() : TsTensor{};
    if (kStacked) {
      unstack(qkv, call);
      for (TsTensor* t : {&call.q, &call.k, &call.v}) *t = as_packed(*t);
      call.overlaps = 1;  // its pages, table, lengths and offsets are inputs of the graph
    }
    finish_inputs(run, call);

    const TsTensor out = call.out = Layout{false}.result_of(call);
    const TsTensor merged = shaped(out.dtype, {1, out.shape[0], out.shape[1] * out.shape[2]});
    call.out.data = run.next_output(kStacked ? merged : out).data;
    for (TsTensor* pages : {&call.k_cache, &call.v_cache}) *pages = present_of(run, *pages);
    if (kQuantised) {
      for (TsTensor* scales : {&call.k_scales, &call.v_scales}) *scales = present_of(run, *scales);
    }
    attend(run, call);
  };
}

inline const Operator kCachedAttention{
    "CachedAttention", 5, 1, 3, attention_options(false), prepare_cached_attention<false>,
    kWithLse};
inline const Operator kStackedCachedAttention{
    "StackedCachedAttention", 3, 1, 3, attention_options(false), prepare_cached_attention<true>};
inline const Operator kPagedAttention{
    "PagedAttention", 5, 3, 3, attention_options(true), prepare_paged_attention<false>, kWithLse};
inline const Operator kStackedPagedAttention{
    "StackedPagedAttention", 3, 3, 3, attention_options(true), prepare_paged_attention<true>};
inline const Operator kQuantisedPagedAttention = [] {
  Operator op{"QuantisedPagedAttention",
              3,
              7,
              5,
              attention_options(true),
              prepare_paged_attention<false, true>,
              kWithLse};
  op.other_types = {TS_INT8, TS_INT8, kAnyType, kAnyType, kAnyType, TS_FLOAT32, TS_FLOAT32};
  op.output_types = {kAnyType, TS_INT8, TS_INT8, TS_FLOAT32, TS_FLOAT32};
  return op;
}();

}  // namespace ts::ort

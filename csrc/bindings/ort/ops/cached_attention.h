// CachedAttention and PagedAttention. Their Stacked forms take q, k and v as one tensor, and their
// Rotary forms rotate that too. The Quantised forms have 8-bit pages. A paged node with one tensor
// is in no file: a Generator makes it as it loads a model.
#pragma once

#include <utility>

#include "bindings/ort/ops/attention.h"
#include "bindings/ort/ops/rotate.h"

namespace ts::ort {

enum class Tokens { kApart, kStacked, kRotary };

// The caches tell the heads and sizes of k and v.
inline void unstack(const TsTensor& qkv, TsAttention& call) {
  for (auto [name, cache] : {std::pair{"k_cache", call.k_cache}, {"v_cache", call.v_cache}}) {
    if (cache.dtype == TS_INT8) cache.dtype = qkv.dtype;
    check_values(name, cache, 4, "[batch, key heads, capacity, head size]");
  }
  unstack(qkv, call.k_cache.shape[1], call.k_cache.shape[3], call.v_cache.shape[3], call);
}

// Puts its present in the place of one of the call's caches. A present that is not bound to its
// past starts as a copy of it, which the call must not overlap.
inline void use_present(Run& run, TsAttention& call, TsTensor& cache) {
  const TsTensor past = std::exchange(cache, run.next_output(cache));
  if (cache.data == past.data) return;
  Run::require(ts_copy(cache.data, past.data, numel(past) * size_of(past.dtype), &run.context));
  call.overlaps = 0;
}

inline TsRotaryAttention causal_attention_of(const Attributes& node, Tokens tokens) {
  return {attention_of(node, {node.integer("window_left", -1), 0, 0, 0}),
          tokens == Tokens::kRotary ? rotation_of(node) : TsRotation{}};
}

// A Rotary node has no bias and no slopes.
template <Tokens kTokens>
void finish_inputs(Run& run, TsRotaryAttention& call) {
  if (kTokens != Tokens::kRotary) return finish_inputs(run, call.attention);
  for (TsTensor* t : {&call.rotation.angles, &call.rotation.positions}) *t = run.next_input();
  if (!present(call.attention.page_table)) call.attention.mask = run.next_optional_input();
  for (TsTensor* t : {&call.attention.sinks, &call.rotation.norms}) *t = run.next_optional_input();
  const TsContext check_only{};
  Run::require(ts_rotary_attention(&call, &check_only));
}

template <Tokens kTokens>
Compute prepare_cached_attention(const Attributes& node) {
  constexpr bool kStacked = kTokens != Tokens::kApart;
  TsRotaryAttention options = causal_attention_of(node, kTokens);
  options.attention.overlaps = kStacked && node.flag("overlaps");
  return [options, layout = kStacked ? Layout{true} : Layout::of(node)](Run& run) {
    TsRotaryAttention whole = options;
    TsAttention& call = whole.attention;
    const TsTensor qkv = kStacked ? run.next_input() : TsTensor{};
    for (TsTensor* t : {&call.q, &call.k, &call.v})
      *t = kStacked ? TsTensor{} : layout(run.next_input());
    for (TsTensor* t : {&call.k_cache, &call.v_cache, &call.lengths}) *t = run.next_input();
    if (kStacked) unstack(qkv, call);
    finish_inputs<kTokens>(run, whole);

    TsTensor out = layout.result_of(call);
    const TsTensor merged =
        shaped(out.dtype, {out.shape[0], out.shape[1], out.shape[2] * out.shape[3]});
    out.data = run.next_output(kStacked ? merged : out).data;
    call.out = layout(out);
    for (TsTensor* cache : {&call.k_cache, &call.v_cache}) use_present(run, call, *cache);
    kTokens == Tokens::kRotary ? run(ts_rotary_attention, whole) : attend(run, call);
  };
}

template <Tokens kTokens, bool kQuantised = false>
Compute prepare_paged_attention(const Attributes& node) {
  constexpr bool kStacked = kTokens != Tokens::kApart;
  TsRotaryAttention options = causal_attention_of(node, kTokens);
  options.attention.overlaps = kStacked && node.flag("overlaps");
  return [options](Run& run) {
    TsRotaryAttention whole = options;
    TsAttention& call = whole.attention;
    const TsTensor qkv = kStacked ? run.next_input() : TsTensor{};
    for (TsTensor* t : {&call.q, &call.k, &call.v}) *t = kStacked ? TsTensor{} : run.next_input();
    for (TsTensor* t :
         {&call.k_cache, &call.v_cache, &call.page_table, &call.lengths, &call.cu_seqlens_q})
      *t = run.next_input();
    for (TsTensor* t : {&call.k_scales, &call.v_scales})
      *t = kQuantised ? run.next_input() : TsTensor{};
    if (kStacked) unstack(qkv, call), pack(call);
    finish_inputs<kTokens>(run, whole);

    add_packed_output(run, call, kStacked);
    for (TsTensor* pages : {&call.k_cache, &call.v_cache}) use_present(run, call, *pages);
    if (kQuantised) {
      for (TsTensor* scales : {&call.k_scales, &call.v_scales}) use_present(run, call, *scales);
    }
    kTokens == Tokens::kRotary ? run(ts_rotary_attention, whole) : attend(run, call);
  };
}

// The Rotary form of a Stacked operator.
inline Operator rotary(Operator op, const char* name, Compute (*prepare)(const Attributes&),
                       bool has_mask) {
  op.name = name, op.prepare = prepare, op.devices = {TS_CUDA};
  op.other_types.assign(op.other_inputs, kAnyType);
  op.other_types.insert(op.other_types.end(), {TS_FLOAT32, TS_INT64});
  op.other_inputs += 2;
  op.optional_inputs = {{"Sunk", TS_FLOAT32}, {"Normed", TS_FLOAT32}};
  if (has_mask) op.optional_inputs.insert(op.optional_inputs.begin(), "Masked");
  return op;
}

// The Quantised form of a paged operator.
inline Operator quantised(Operator op, const char* name, Compute (*prepare)(const Attributes&)) {
  op.name = name, op.prepare = prepare;
  op.typed_inputs -= 2, op.other_inputs += 4, op.outputs += 2;
  op.other_types = {TS_INT8, TS_INT8, kAnyType, kAnyType, kAnyType, TS_FLOAT32, TS_FLOAT32};
  op.output_types = {kAnyType, TS_INT8, TS_INT8, TS_FLOAT32, TS_FLOAT32};
  return op;
}

inline const Operator kCachedAttention{
    "CachedAttention", 5, 1, 3, attention_options(false), prepare_cached_attention<Tokens::kApart>,
    kWithLse};
inline const Operator kStackedCachedAttention{"StackedCachedAttention",
                                              3,
                                              1,
                                              3,
                                              attention_options(false),
                                              prepare_cached_attention<Tokens::kStacked>};
inline const Operator kRotaryCachedAttention =
    rotary(kStackedCachedAttention, "RotaryCachedAttention",
           prepare_cached_attention<Tokens::kRotary>, true);
inline const Operator kPagedAttention{
    "PagedAttention", 5, 3, 3, attention_options(true), prepare_paged_attention<Tokens::kApart>,
    kWithLse};
inline const Operator kStackedPagedAttention{"StackedPagedAttention",
                                             3,
                                             3,
                                             3,
                                             attention_options(true),
                                             prepare_paged_attention<Tokens::kStacked>};
inline const Operator kRotaryPagedAttention =
    rotary(kStackedPagedAttention, "RotaryPagedAttention", prepare_paged_attention<Tokens::kRotary>,
           false);
inline const Operator kQuantisedPagedAttention = quantised(
    kPagedAttention, "QuantisedPagedAttention", prepare_paged_attention<Tokens::kApart, true>);
inline const Operator kStackedQuantisedPagedAttention =
    quantised(kStackedPagedAttention, "StackedQuantisedPagedAttention",
              prepare_paged_attention<Tokens::kStacked, true>);

}  // namespace ts::ort

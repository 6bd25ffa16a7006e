// Attention, PackedAttention and its Stacked form, which takes q, k and v as one tensor, and what
// the nodes with a cache share with them.
#pragma once

#include "bindings/ort/ops/softmax.h"
#include "core/tensor.h"

namespace ts::ort {

// A call with the node's attributes, and no tensors yet.
inline TsAttention attention_of(const Attributes& node, const TsBand& band) {
  TsAttention call{};
  call.band = band;
  call.scale = node.real("scale", 1);
  call.default_scale = node.flag("default_scale");
  call.softcap = node.real("softcap", 0);
  call.invariant = node.flag("invariant");
  return call;
}

// The optional inputs. A node with offsets takes no mask or bias.
inline std::vector<OptionalInput> attention_options(bool packed) {
  const std::vector<OptionalInput> all{
      "Masked", "Biased", {"Sunk", TS_FLOAT32}, {"Sloped", TS_FLOAT32}};
  return {all.begin() + (packed ? 2 : 0), all.end()};
}

// Reads those inputs in the same order. Output shapes come from the inputs, so all are then checked
// before anything is allocated.
inline void finish_inputs(Run& run, TsAttention& call) {
  if (!present(call.cu_seqlens_q)) {
    for (TsTensor* t : {&call.mask, &call.bias}) *t = run.next_optional_input();
  }
  for (TsTensor* t : {&call.sinks, &call.alibi_slopes}) *t = run.next_optional_input();
  const TsContext check_only{};
  Run::require(ts_attention(&call, &check_only));
}

constexpr char kWithLse[] = "WithLse";

// Adds the last output if the node has it, and runs the call.
inline void attend(Run& run, TsAttention& call) {
  TsTensor rows = call.q;
  rows.dtype = TS_FLOAT32;
  --rows.rank;
  call.lse = run.next_optional_output(rows);
  run(ts_attention, call);
}

// How a node's q, k, v and result lie.
struct Layout {
  bool tokens_first;

  static Layout of(const Attributes& node) {
    const Axes heads_first{0, 1, 2, 3}, tokens_first{0, 2, 1, 3};
    const Axes perm = node.axes("perm", heads_first);
    if (perm != heads_first && perm != tokens_first)
      fail(TS_BAD_VALUE, "perm must be [0, 1, 2, 3] or [0, 2, 1, 3]");
    return {perm == tokens_first};
  }

  // Between the node's axes and the call's, either way.
  TsTensor operator()(TsTensor t) const {
    if (!tokens_first || t.rank != 4) return t;
    std::swap(t.shape[1], t.shape[2]);
    std::swap(t.strides[1], t.strides[2]);
    return t;
  }

  // The result as the node gives it, with no data yet.
  TsTensor result_of(const TsAttention& call) const {
    TsTensor out = call.q;
    out.shape[out.rank - 1] = call.v.shape[out.rank - 1];
    return contiguous((*this)(out));
  }
};

template <bool kPacked>
Compute prepare_attention(const Attributes& node) {
  const TsAttention options = attention_of(node, kPacked ? window_of(node) : band_of(node));
  return [options, layout = kPacked ? Layout{false} : Layout::of(node)](Run& run) {
    TsAttention call = options;
    for (TsTensor* t : {&call.q, &call.k, &call.v}) *t = layout(run.next_input());
    if (kPacked) call.cu_seqlens_q = run.next_input();
    if (kPacked) call.cu_seqlens_k = run.next_input();
    finish_inputs(run, call);
    call.out = layout(run.next_output(layout.result_of(call)));
    attend(run, call);
  };
}

// Cuts [batch, tokens, q | k | v] into views of [batch, heads, tokens, size].
inline void unstack(const TsTensor& qkv, int64_t kv_heads, int64_t size, int64_t v_size,
                    TsAttention& call) {
  check_values("qkv", qkv, 3, "[batch, tokens, width]");
  const int64_t q_width = qkv.shape[2] - kv_heads * (size + v_size);
  if (q_width < 0 || size == 0 || q_width % size != 0) {
    fail(TS_BAD_VALUE, "qkv is ", qkv.shape[2], " wide; expected whole query heads of size ", size,
         ", then ", kv_heads, " heads of keys and of values");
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

// Those views of a batch of one, as [tokens, heads, size].
inline void pack(TsAttention& call) {
  if (call.q.shape[0] != 1)
    fail(TS_BAD_VALUE, "qkv has a batch of ", call.q.shape[0], "; expected one packed row");
  for (TsTensor* t : {&call.q, &call.k, &call.v})
    *t = {t->data,
          t->dtype,
          3,
          {t->shape[2], t->shape[1], t->shape[3]},
          {t->strides[2], t->strides[1], 1}};
}

// Gives a packed call its result, which a Stacked node has as [1, tokens, width].
inline void add_packed_output(Run& run, TsAttention& call, bool is_stacked) {
  const TsTensor out = call.out = Layout{false}.result_of(call);
  const TsTensor merged = shaped(out.dtype, {1, out.shape[0], out.shape[1] * out.shape[2]});
  call.out.data = run.next_output(is_stacked ? merged : out).data;
}

inline Compute prepare_stacked_packed_attention(const Attributes& node) {
  const int64_t q_heads = node.integer("q_heads", 0), kv_heads = node.integer("k_heads", 0);
  if (lesser(q_heads, kv_heads) < 1 || greater(q_heads, kv_heads) > INT32_MAX)
    fail(TS_BAD_VALUE, "q_heads and k_heads are ", q_heads, " and ", kv_heads,
         "; expected 1 or more");
  return [=, options = attention_of(node, window_of(node))](Run& run) {
    TsAttention call = options;
    const TsTensor qkv = run.next_input();
    const int64_t heads = q_heads + 2 * kv_heads, size = qkv.shape[2] / heads;
    if (qkv.shape[2] % heads)
      fail(TS_BAD_VALUE, "qkv is ", qkv.shape[2], " wide; expected ", heads, " heads of one size");
    unstack(qkv, kv_heads, size, size, call);
    pack(call);
    for (TsTensor* t : {&call.cu_seqlens_q, &call.cu_seqlens_k}) *t = run.next_input();
    finish_inputs(run, call);
    add_packed_output(run, call, /*is_stacked=*/true);
    attend(run, call);
  };
}

inline const Operator kStackedPackedAttention{
    "StackedPackedAttention",         1,       2,        1, attention_options(true),
    prepare_stacked_packed_attention, nullptr, {TS_CUDA}};
inline const Operator kAttention{
    "Attention", 3, 0, 1, attention_options(false), prepare_attention<false>, kWithLse};
inline const Operator kPackedAttention{
    "PackedAttention", 3, 2, 1, attention_options(true), prepare_attention<true>, kWithLse};

}  // namespace ts::ort

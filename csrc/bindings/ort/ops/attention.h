// Attention and PackedAttention, and what the nodes with a cache share with them.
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

inline const Operator kAttention{
    "Attention", 3, 0, 1, attention_options(false), prepare_attention<false>, kWithLse};
inline const Operator kPackedAttention{
    "PackedAttention", 3, 2, 1, attention_options(true), prepare_attention<true>, kWithLse};

}  // namespace ts::ort

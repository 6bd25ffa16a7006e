// Softmax and PackedSoftmax.
#pragma once

#include "bindings/ort/node.h"

namespace ts::ort {

inline TsBand window_of(const Attributes& node) {
  return {node.integer("window_left", -1), node.integer("window_right", -1), 0, 0};
}

inline TsBand band_of(const Attributes& node) {
  TsBand band = window_of(node);
  band.top_left = node.flag("top_left");
  return band;
}

template <bool kPacked>
Compute prepare_softmax(const Attributes& node) {
  TsSoftmaxOptions options{};
  options.scale = node.real("scale", 1);
  options.band = kPacked ? TsBand{-1, -1, 0, 0} : band_of(node);
  if (kPacked) options.heads = node.integer("heads", 1);
  return [options](Run& run) {
    TsSoftmax call{};
    call.options = options;
    call.scores = run.next_input();
    if (kPacked) call.options.seqlens = run.next_input();
    if (!kPacked) call.mask = run.next_optional_input();
    call.bias = run.next_optional_input();
    if (!kPacked) call.sinks = run.next_optional_input();
    call.out = run.next_output(call.scores);
    run(ts_softmax, call);
  };
}

inline const Operator kSoftmax{
    "Softmax", 1, 0, 1, {"Masked", "Biased", {"Sunk", TS_FLOAT32}}, prepare_softmax<false>};
inline const Operator kPackedSoftmax{"PackedSoftmax", 1, 1, 1, {"Biased"}, prepare_softmax<true>};

}  // namespace ts::ort

#include "core/ops/softmax.h"

#include <cmath>

#include "core/error.h"
#include "core/tensor.h"

namespace ts {

namespace {

Rows rows_of(const TsTensor& tensor, const TsTensor& target) {
  Rows rows{};
  if (!present(tensor) || numel(target) == 0) return rows;
  const TsTensor t = broadcast(tensor, target);
  const int64_t bytes = size_of(t.dtype);
  rows.data = static_cast<const char*>(t.data);
  rows.dtype = t.dtype;
  rows.column = t.strides[t.rank - 1] * bytes;
  int64_t end = reinterpret_cast<int64_t>(t.data) + bytes;
  for (int axis = 0; axis < t.rank; ++axis)
    end += (t.shape[axis] - 1) * greater<int64_t>(t.strides[axis], 0) * bytes;
  if (end % 16) rows.tail = end - end % 16;
  int64_t run = 1;  // how many rows step evenly by outer_stride
  for (int axis = t.rank - 2; axis >= 0; --axis) {
    if (t.shape[axis] == 1) continue;
    const int64_t stride = t.strides[axis] * bytes;
    if (run > 1 && stride != run * rows.outer_stride) {
      rows.sizes[rows.inner_axes] = Divisor(run);
      rows.strides[rows.inner_axes++] = rows.outer_stride;
      run = 1;
    }
    if (run == 1) rows.outer_stride = stride;
    run *= t.shape[axis];
  }
  return rows;
}

void check_output(const char* name, const TsTensor& t, TsTensor like, int dtype) {
  like.dtype = dtype;
  check_contiguous(name, t, like, "like the input");
}

void check_sinks(const TsTensor& sinks, const TsSoftmaxOptions& o, const TsTensor& scores) {
  if (present(o.seqlens)) fail(TS_BAD_VALUE, "a packed softmax takes no sinks; pad the batch");
  if (!is_floating(sinks.dtype))
    fail(TS_BAD_TYPE, "sinks is ", dtype_name(sinks.dtype), "; cast it to floating point");
  if (scores.rank < 3) {
    fail(TS_BAD_VALUE, "scores has shape ", shape_text(scores),
         "; with sinks, expected [..., heads, queries, keys]");
  }
  check_like("sinks", sinks, shaped(sinks.dtype, {scores.shape[scores.rank - 3]}),
             "one for each head");
}

void check_per_row(const char* name, const TsTensor& t, TsTensor scores) {
  if (!present(t)) return;
  --scores.rank;
  scores.dtype = TS_FLOAT32;
  check_contiguous(name, t, scores, "one value for each row");
}

// Lengths on the GPU cannot be read without synchronising, so there the kernel guards itself.
void check_packed_sizes(const TsSoftmaxOptions& o, const TsTensor& scores,
                        const TsTensor& per_key) {
  const Integers lengths = integers(o.seqlens);
  double elements = 0, keys = 0;  // exact for every size that can exist, and cannot overflow
  for (int64_t b = 0; b < lengths.count; ++b) {
    if (lengths[b] < 0)
      fail(TS_BAD_VALUE, "seqlens[", b, "] is ", lengths[b], "; expected 0 or more");
    elements += double(o.heads) * double(lengths[b]) * double(lengths[b]);
    keys += double(lengths[b]);
  }
  const auto whole = [](double x) { return int64_t(lesser(x, 9e18)); };
  if (elements != double(numel(scores))) {
    fail(TS_BAD_VALUE, "scores has ", numel(scores),
         " elements; expected heads * sum(seqlens^2) = ", whole(elements),
         ". seqlens holds lengths, not offsets");
  }
  if (present(per_key) && keys != double(numel(per_key))) {
    fail(TS_BAD_VALUE, "key_bias has ", numel(per_key),
         " elements; expected sum(seqlens) = ", whole(keys));
  }
}

void check_options(const TsSoftmaxOptions& o, const TsTensor& scores, const TsTensor& per_key,
                   TsDevice device) {
  check_scale(o.scale);
  check_dropout(o.dropout_p, o.seed, device);
  if (!present(o.seqlens)) {
    check_values("scores", scores, -1, "[..., queries, keys]");
    checked_band(o.band);
    return;
  }
  check_values("scores", scores, 1,
               "a flat tensor, one [heads, length, length] block after another");
  check_lengths("seqlens", o.seqlens);
  if (o.heads < 1 || o.heads > INT32_MAX)
    fail(TS_BAD_VALUE, "heads is ", o.heads, "; expected 1 to 2^31 - 1");
  if (present(per_key)) {
    check_bias_type("key_bias", per_key);
    if (per_key.rank != 1) {
      fail(TS_BAD_VALUE, "key_bias has shape ", shape_text(per_key),
           "; expected a flat tensor, one value per key");
    }
  }
  if (device == TS_CPU || (device == TS_CUDA && o.seqlens_on_host))
    check_packed_sizes(o, scores, per_key);
}

SoftmaxProblem describe(const TsSoftmaxOptions& o, const TsTensor& input, const TsTensor& per_key) {
  SoftmaxProblem p{};
  p.input = rows_of(input, input);
  p.scale = o.scale;
  p.elements = numel(input);
  p.dropout = dropout_of(o.dropout_p, o.seed);
  p.packed = present(o.seqlens);
  if (p.packed) {
    p.seqlens = integers(o.seqlens);
    p.seqlens_on_host = o.seqlens_on_host;
    p.heads = o.heads;
    p.key_count = present(per_key) ? numel(per_key) : -1;
  } else if (p.elements > 0) {
    p.width = input.shape[input.rank - 1];
    p.rows = p.elements / p.width;
    p.queries = Divisor(input.rank > 1 ? input.shape[input.rank - 2] : 1);
    p.band = checked_band(o.band);
  }
  return p;
}

}  // namespace

void check(const TsSoftmax& c, TsDevice device) {
  check_options(c.options, c.scores, c.bias, device);
  if (!present(c.options.seqlens)) {
    check_mask_and_bias(c.mask, c.bias, c.scores);
  } else if (present(c.mask)) {
    fail(TS_BAD_VALUE, "a packed softmax takes no mask; hide keys with -inf in key_bias");
  }
  if (present(c.sinks)) check_sinks(c.sinks, c.options, c.scores);
  if (device == TS_CHECK_ONLY) return;
  if (present(c.sink_weights) && !present(c.sinks)) fail(TS_BAD_VALUE, "sink_weights needs sinks");
  check_per_row("sink_weights", c.sink_weights, c.scores);
  check_output("out", c.out, c.scores, c.scores.dtype);
  if (present(c.probabilities))
    check_output("probabilities", c.probabilities, c.scores, c.scores.dtype);
}

void check(const TsSoftmaxBackward& c, TsDevice device) {
  check_options(c.options, c.probabilities, c.grad_key_bias, device);
  check_like("grad_out", c.grad_out, c.probabilities, "like the probabilities");
  if (present(c.sink_weights) && present(c.options.seqlens))
    fail(TS_BAD_VALUE, "a packed softmax takes no sink_weights");
  check_per_row("sink_weights", c.sink_weights, c.probabilities);
  if (device == TS_CHECK_ONLY) return;
  if (present(c.grad_sinks) && !present(c.sink_weights))
    fail(TS_BAD_VALUE, "grad_sinks needs sink_weights");
  check_per_row("grad_sinks", c.grad_sinks, c.probabilities);
  check_output("grad_scores", c.grad_scores, c.probabilities, c.probabilities.dtype);
  if (present(c.grad_logits) || present(c.grad_key_bias)) {
    check_output("grad_logits", c.grad_logits, c.probabilities, TS_FLOAT32);
  }
  if (present(c.grad_key_bias)) {
    if (!present(c.options.seqlens)) fail(TS_BAD_VALUE, "grad_key_bias needs seqlens");
    check_output("grad_key_bias", c.grad_key_bias, c.grad_key_bias, TS_FLOAT32);
  }
}

SoftmaxProblem describe(const TsSoftmax& c) {
  SoftmaxProblem p = describe(c.options, c.scores, c.bias);
  p.mask = rows_of(c.mask, c.scores);
  p.mask_hides = c.mask_hides;
  p.addend = rows_of(c.bias, p.packed ? c.bias : c.scores);
  p.out = static_cast<char*>(c.out.data);
  p.extra = static_cast<char*>(c.probabilities.data);
  if (present(c.sinks)) {
    TsTensor per_head = c.sinks;  // as [heads, 1, 1]
    per_head.rank = 3;
    per_head.shape[1] = per_head.shape[2] = 1;
    p.sinks = rows_of(per_head, c.scores);
    p.sink_weights = static_cast<float*>(c.sink_weights.data);
  }
  return p;
}

SoftmaxProblem describe(const TsSoftmaxBackward& c) {
  SoftmaxProblem p = describe(c.options, c.probabilities, c.grad_key_bias);
  p.backward = true;
  p.addend = rows_of(c.grad_out, c.probabilities);
  p.out = static_cast<char*>(c.grad_scores.data);
  p.extra = static_cast<char*>(c.grad_logits.data);
  p.grad_key_bias = static_cast<float*>(c.grad_key_bias.data);
  p.sink_weights = static_cast<float*>(c.sink_weights.data);
  p.grad_sinks = static_cast<float*>(c.grad_sinks.data);
  return p;
}

}  // namespace ts

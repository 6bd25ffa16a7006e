"""Softmax over the last axis."""

import math

from onnx_ops.graph.builder import BOOL, FLOAT, Attributes, Graph, Value
from onnx_ops.ops.masks import BAND, all_of, band
from onnx_ops.ops.schema import BIAS, BROADCAST, MASK, Input, Inputs, Operator, Option

SINKS = Input("sinks", "heads", prefix="Sunk", cast=FLOAT)
_ARGUMENTS = (Input("scores", BROADCAST), MASK, BIAS, Option("scale", 1.0), *BAND, SINKS)


def logits_of(g: Graph, scores: Value, visible: Value | None, bias: Value | None) -> Value:
    """Float32 scores with their bias, and -inf where a key is hidden. Hiding selects."""
    hidden = g.real(-math.inf)
    if bias is not None:
        bias = g.cast(bias, FLOAT)
        scores = g.op("Where", g.op("Equal", bias, hidden), hidden, g.op("Add", scores, bias))
    return scores if visible is None else g.op("Where", visible, scores, hidden)


def with_column(g: Graph, logits: Value, column: Value) -> Value:
    """One more logit at the end of each row. `column` broadcasts."""
    rows = g.op("Slice", g.op("Shape", logits), g.constant([0]), g.constant([-1]))
    zeros = g.op("ConstantOfShape", g.op("Concat", rows, g.constant([1]), axis=0))
    return g.op("Concat", logits, g.op("Add", zeros, column), axis=-1)


def per_head(g: Graph, values: Value) -> Value:
    return g.unsqueeze(g.cast(values, FLOAT), 1, 2)


def weights_of(g: Graph, logits: Value, sinks: Value | None = None) -> Value:
    """Softmax that gives zeros for a row with nothing visible. The heads are axis -3."""
    if sinks is not None:
        weights = weights_of(g, with_column(g, logits, per_head(g, sinks)))
        return g.op("Slice", weights, g.constant([0]), g.constant([-1]), g.constant([-1]))
    # Counted rather than found by ReduceMax, which may pass over a NaN.
    zero = g.real(0.0)
    each_visible = g.op("Where", g.op("Equal", logits, g.real(-math.inf)), zero, g.real(1.0))
    count = g.op("ReduceSum", each_visible, g.constant([-1]))
    return g.op("Where", g.op("Equal", count, zero), zero, g.op("Softmax", logits, axis=-1))


def probabilities(g: Graph, scores: Value, visible: Value | None, bias: Value | None) -> Value:
    return weights_of(g, logits_of(g, scores, visible, bias))


def mask_of(g: Graph, inputs: Inputs) -> Value | None:
    return g.cast(inputs["mask"], BOOL) if "mask" in inputs else None


def scaled(g: Graph, scores: Value, attributes: Attributes) -> Value:
    scores = g.cast(scores, FLOAT)
    return scores if attributes["scale"] == 1 else g.op("Mul", scores, g.real(attributes["scale"]))


def softmax(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    scores = inputs["scores"]
    in_band = band(g, scores, attributes)
    visible = all_of(g, mask_of(g, inputs), in_band)
    logits = logits_of(g, scaled(g, scores, attributes), visible, inputs.get("bias"))
    result = weights_of(g, logits, inputs.get("sinks"))
    if in_band is not None:  # which has two axes even if the scores have one
        result = g.op("Reshape", result, g.op("Shape", scores), allowzero=1)
    return [g.cast_like(result, scores)]


SOFTMAX = Operator("Softmax", _ARGUMENTS, softmax, lambda shapes: [shapes["scores"]])

"""Softmax over the last axis."""

import math

from onnx_ops.graph.builder import BOOL, FLOAT, Attributes, Graph, Value
from onnx_ops.ops.masks import BAND, all_of, band
from onnx_ops.ops.schema import BIAS, BROADCAST, MASK, Input, Inputs, Operator, Option

_ARGUMENTS = (Input("scores", BROADCAST), MASK, BIAS, Option("scale", 1.0), *BAND)


def probabilities(g: Graph, scores: Value, visible: Value | None, bias: Value | None) -> Value:
    """Softmax of float32 scores. Hiding selects, and a row with nothing visible gives zeros."""
    hidden, zero = g.real(-math.inf), g.real(0.0)
    if bias is not None:
        bias = g.cast(bias, FLOAT)
        scores = g.op("Where", g.op("Equal", bias, hidden), hidden, g.op("Add", scores, bias))
    if visible is not None:
        scores = g.op("Where", visible, scores, hidden)
    # Counted rather than found by ReduceMax, which may pass over a NaN.
    each_visible = g.op("Where", g.op("Equal", scores, hidden), zero, g.real(1.0))
    count = g.op("ReduceSum", each_visible, g.constant([-1]))
    return g.op("Where", g.op("Equal", count, zero), zero, g.op("Softmax", scores, axis=-1))


def mask_of(g: Graph, inputs: Inputs) -> Value | None:
    return g.cast(inputs["mask"], BOOL) if "mask" in inputs else None


def scaled(g: Graph, scores: Value, attributes: Attributes) -> Value:
    scores = g.cast(scores, FLOAT)
    return scores if attributes["scale"] == 1 else g.op("Mul", scores, g.real(attributes["scale"]))


def softmax(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    scores = inputs["scores"]
    in_band = band(g, scores, attributes)
    visible = all_of(g, mask_of(g, inputs), in_band)
    result = probabilities(g, scaled(g, scores, attributes), visible, inputs.get("bias"))
    if in_band is not None:  # which has two axes even if the scores have one
        result = g.op("Reshape", result, g.op("Shape", scores), allowzero=1)
    return [g.cast_like(result, scores)]


SOFTMAX = Operator("Softmax", _ARGUMENTS, softmax, lambda shapes: [shapes["scores"]])

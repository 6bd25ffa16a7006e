"""Softmax, dense and packed."""

import math
from collections.abc import Mapping

from onnx_ops.graph.builder import BOOL, FLOAT, INT64, Attributes, Graph, Value
from onnx_ops.ops.masks import all_of, band
from onnx_ops.ops.packing import compress, longest_of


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


def mask_of(g: Graph, inputs: Mapping[str, Value]) -> Value | None:
    return g.cast(inputs["mask"], BOOL) if "mask" in inputs else None


def _scaled(g: Graph, scores: Value, attributes: Attributes) -> Value:
    scores = g.cast(scores, FLOAT)
    return scores if attributes["scale"] == 1 else g.op("Mul", scores, g.real(attributes["scale"]))


def softmax(g: Graph, inputs: Mapping[str, Value], attributes: Attributes) -> list[Value]:
    scores = inputs["scores"]
    in_band = band(g, scores, attributes)
    visible = all_of(g, mask_of(g, inputs), in_band)
    result = probabilities(g, _scaled(g, scores, attributes), visible, inputs.get("bias"))
    if in_band is not None:  # which has two axes even if the scores have one
        result = g.op("Reshape", result, g.op("Shape", scores), allowzero=1)
    return [g.cast_like(result, scores)]


def packed_softmax(g: Graph, inputs: Mapping[str, Value], attributes: Attributes) -> list[Value]:
    """Gathers the rows into one matrix as wide as the longest, and packs the result again."""
    scores, lengths = inputs["scores"], g.cast(inputs["seqlens"], INT64)
    heads, zero = g.integer(attributes["heads"]), g.constant(0)
    longest = longest_of(g, lengths)

    def starts(sizes: Value) -> Value:
        return g.unsqueeze(g.op("CumSum", sizes, zero, exclusive=1), 1)

    # A [sequence, row] grid, from which each real row's facts are kept as a column.
    rows = g.op("Mul", lengths, heads)
    row_number = g.count_to(g.op("Mul", longest, heads))
    is_row = g.op("Less", row_number, g.unsqueeze(rows, 1))

    def per_row(grid: Value) -> Value:
        return g.unsqueeze(compress(g, g.op("Expand", grid, g.op("Shape", is_row)), is_row), 1)

    column, width = g.count_to(longest), g.unsqueeze(lengths, 1)
    is_key = g.op("Less", column, per_row(width))

    def gather(values: Value, first: Value) -> Value:
        index = g.op("Where", is_key, g.op("Add", per_row(first), column), zero)
        return g.op("Gather", values, index)

    row_start = g.op("Add", starts(g.op("Mul", rows, lengths)), g.op("Mul", row_number, width))
    bias = None
    if "bias" in inputs:
        # Like the last Reshape, this one fails unless the lengths describe the tensor.
        per_key = g.op("Reshape", inputs["bias"], g.op("ReduceSum", lengths), allowzero=1)
        bias = gather(g.cast(per_key, FLOAT), starts(lengths))
    padded = probabilities(g, gather(_scaled(g, scores, attributes), row_start), is_key, bias)
    result = g.op("Reshape", compress(g, padded, is_key), g.op("Shape", scores), allowzero=1)
    return [g.cast_like(result, scores)]

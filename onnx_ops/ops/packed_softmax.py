"""Softmax over a batch that has no padding."""

from onnx_ops.graph.builder import FLOAT, INT64, Attributes, Graph, Value
from onnx_ops.ops.packing import compress, longest_of
from onnx_ops.ops.schema import Input, Inputs, Operator, Option
from onnx_ops.ops.softmax import SOFTMAX, probabilities, scaled

_ARGUMENTS = (
    Input("scores", "scores"),
    Input("seqlens", "sequences"),
    Input("bias", "keys", prefix="Biased"),
    Option("scale", 1.0),
    Option("heads", 1),
)


def packed_softmax(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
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
    padded = probabilities(g, gather(scaled(g, scores, attributes), row_start), is_key, bias)
    result = g.op("Reshape", compress(g, padded, is_key), g.op("Shape", scores), allowzero=1)
    return [g.cast_like(result, scores)]


PACKED_SOFTMAX = Operator("PackedSoftmax", _ARGUMENTS, packed_softmax, SOFTMAX.shapes)

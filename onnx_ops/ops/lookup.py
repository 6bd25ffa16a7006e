"""Rows of a table, plus a residual. The kernel reads zeros for an index that is out of range."""

from onnx_ops.graph.builder import BOOL, FLOAT, INT64, Attributes, Graph, Value
from onnx_ops.graph.rounding import BLOCK_SIZE
from onnx_ops.ops.norm import RESIDUAL
from onnx_ops.ops.schema import OVERLAPS, Input, Inputs, Operator, Option, Shape, Shapes

_ARGUMENTS = (
    Input("table", "rows width"),
    Input("indices", "..."),  # with a residual, two axes are broadcast to its first two
    RESIDUAL,
    Option("zero_row", False),  # the index 0 gives zeros, and the table's rows count from 1
    OVERLAPS,
)


def lookup(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    table, indices = inputs["table"], inputs["indices"]

    def rows_of(matrix: Value) -> Value:
        if attributes["zero_row"] != 0:
            count = g.cast(g.cast(g.integer(attributes["zero_row"]), BOOL), INT64)
            zeros = g.op("Expand", g.real(0.0), g.shape(count, g.length(matrix, 1)))
            matrix = g.op("Concat", g.op("CastLike", zeros, matrix), matrix, axis=0)
        return g.cast(g.op("Gather", matrix, indices), FLOAT)

    rows = rows_of(table)
    if "scales" in inputs:
        blocks = g.op("Div", g.count_to(g.length(table, 1)), g.constant(BLOCK_SIZE))
        rows = g.op("Mul", rows, g.op("Gather", rows_of(inputs["scales"]), blocks, axis=-1))
    if "residual" in inputs:
        rows = g.op("Add", rows, g.cast(inputs["residual"], FLOAT))
    return [g.cast_like(rows, inputs.get("scales", table))]


def _shapes(shapes: Shapes) -> list[Shape]:
    indices, table = shapes["indices"], shapes["table"]
    own = None if indices is None or not table else [*indices, table[1]]
    return [shapes.get("residual", own)]


LOOKUP = Operator("Lookup", _ARGUMENTS, lookup, _shapes)
# Each block of a row shares a scale.
INT8_LOOKUP = Operator("Int8Lookup", (Input("scales", "rows blocks"), *_ARGUMENTS), lookup, _shapes)

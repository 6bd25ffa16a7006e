"""A layer norm or an RMS norm over the last axis, with float32 statistics."""

from collections.abc import Sequence

from onnx_ops.graph.builder import BOOL, FLOAT, Attributes, Graph, Value
from onnx_ops.ops.schema import OVERLAPS, Input, Inputs, Operator, Option

MOST_WIDTH = 8192  # TS_MAX_NORM_WIDTH
PIECE = 8  # the widths that these kernels take are multiples of it

ROWS = Input("x", "... width")
RESIDUAL = Input("residual", "... columns", prefix="Added")
EPSILON = Option("epsilon", 0.0)
NORM_OPTIONS = (EPSILON, Option("centred", False))


def halves(g: Graph, x: Value) -> Sequence[Value]:
    """Of the last axis."""
    half = g.op("Div", g.length(x, -1), g.constant(2))
    return g.node("Split", [x, g.shape(half, half)], {"axis": -1}, outputs=2)


def _mean(g: Graph, x: Value) -> Value:
    total = g.op("ReduceSum", x, g.constant([-1]))
    return g.op("Div", total, g.cast(g.length(x, -1), FLOAT))


def unit_rms(g: Graph, x: Value, attributes: Attributes) -> Value:
    variance = g.op("Add", _mean(g, g.op("Mul", x, x)), g.real(attributes["epsilon"]))
    return g.op("Div", x, g.op("Sqrt", variance))


def normed(g: Graph, x: Value, weights: Value, attributes: Attributes) -> Value:
    """In float32. `weights` has a row for the scale, and may have one for the shift."""
    x = g.cast(x, FLOAT)
    if attributes["centred"] != 0:
        is_centred = g.cast(g.integer(attributes["centred"]), BOOL)
        x = g.op("Sub", x, g.op("Where", is_centred, _mean(g, x), g.real(0.0)))
    padded = g.op("Pad", weights, g.constant([0, 0, 1, 0]))
    scale, shift = (g.op("Gather", padded, g.constant(row)) for row in (0, 1))
    return g.op("Add", g.op("Mul", unit_rms(g, x, attributes), scale), shift)


def with_residual(g: Graph, result: Value, inputs: Inputs) -> Value:
    """From float32 to the type of `x`."""
    if "residual" in inputs:
        result = g.op("Add", result, g.cast(inputs["residual"], FLOAT))
    return g.cast_like(result, inputs["x"])


def norm(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [with_residual(g, normed(g, inputs["x"], inputs["norm"], attributes), inputs)]


NORM = Operator(
    "Norm",
    (ROWS, Input("norm", "rows width"), RESIDUAL, *NORM_OPTIONS, OVERLAPS),
    norm,
    lambda shapes: [shapes["x"]],
)

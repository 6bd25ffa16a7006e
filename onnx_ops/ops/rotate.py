"""Orders a row's heads as `q | k | v`, and gives q and k any RMS norms and rotary positions."""

from onnx_ops.graph.builder import BOOL, FLOAT, Attributes, Graph, Value
from onnx_ops.ops.norm import EPSILON, OVERLAPS, ROWS, halves, unit_rms
from onnx_ops.ops.schema import Input, Inputs, Operator, Option

MOST_HEAD_SIZE = 256
_ARGUMENTS = (
    ROWS,
    # Half a row of cosines, then the sines. So many of a head's first elements turn.
    Input("angles", "positions turned"),
    Input("positions", "..."),
    Input("sources", "heads"),  # which head of x goes there
    Input("norms", "rows size", prefix="Normed"),  # the queries' scale, then the keys'
    Option("q_heads", 0),
    Option("k_heads", 0),
    EPSILON,
    Option("interleaved", False),  # neighbours turn together, not the two halves of what turns
    OVERLAPS,
)


def _turned(g: Graph, heads: Value, inputs: Inputs, attributes: Attributes) -> Value:
    """`heads` are `[rows, heads, size]`. What does not turn has itself as partner, at angle 0."""
    two, width = g.constant(2), g.length(inputs["angles"], 1)
    columns, half = g.count_to(g.length(heads, 2)), g.op("Div", width, two)
    # An element's partner is this far away.
    is_interleaved = g.cast(g.integer(attributes["interleaved"]), BOOL)
    reach = g.op("Where", is_interleaved, g.constant(1), g.op("Max", half, g.constant(1)))
    is_first = g.op("Equal", g.op("Mod", g.op("Div", columns, reach), two), g.constant(0))
    turns = g.op("Less", columns, width)
    partners = g.op("Add", columns, g.op("Where", is_first, reach, g.op("Neg", reach)))
    others = g.op("Gather", heads, g.op("Where", turns, partners, columns), axis=2)

    pairs = g.op("Where", is_interleaved, g.op("Div", columns, two), g.op("Mod", columns, reach))
    pairs = g.op("Where", turns, pairs, half)
    positions = g.op("Reshape", inputs["positions"], g.constant([-1, 1]))
    cos, sin = (
        g.op("Gather", g.op("Pad", part, g.constant([0] * 5 + [1]), g.real(still)), pairs, axis=2)
        for part, still in zip(
            halves(g, g.op("Gather", inputs["angles"], positions)), (1.0, 0.0), strict=True
        )
    )
    sin = g.op("Where", is_first, g.op("Neg", sin), sin)
    return g.op("Add", g.op("Mul", heads, cos), g.op("Mul", others, sin))


def rotate(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    x, count = inputs["x"], g.length(inputs["sources"], 0)
    size = g.op("Div", g.length(x, -1), count)
    given = g.reshape(g.cast(x, FLOAT), g.constant(-1), count, size)
    heads = given = g.op("Gather", given, inputs["sources"], axis=1)
    numbers, q_heads = g.unsqueeze(g.count_to(count), 1), g.integer(attributes["q_heads"])
    if "norms" in inputs:
        q_scale, k_scale = (g.op("Gather", inputs["norms"], g.constant(row)) for row in (0, 1))
        scales = g.op("Where", g.op("Less", numbers, q_heads), q_scale, k_scale)
        heads = g.op("Mul", unit_rms(g, heads, attributes), scales)
    is_q_or_k = g.op("Less", numbers, g.op("Add", q_heads, g.integer(attributes["k_heads"])))
    result = g.op("Where", is_q_or_k, _turned(g, heads, inputs, attributes), given)
    return [g.cast_like(g.op("Reshape", result, g.op("Shape", x)), x)]


ROTATE = Operator("Rotate", _ARGUMENTS, rotate, lambda shapes: [shapes["x"]])

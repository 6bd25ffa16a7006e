"""RMS norms and rotary positions for q and k in rows of `q | k | v`: alone, or before attention."""

from onnx_ops.graph.builder import BOOL, FLOAT, Attributes, Graph, Value
from onnx_ops.ops.attention import HEAD_COUNTS
from onnx_ops.ops.cached_attention import STACKED_CACHED_ATTENTION
from onnx_ops.ops.norm import EPSILON, ROWS, halves, unit_rms
from onnx_ops.ops.schema import OVERLAPS, Input, Inputs, Operator, Option

MOST_HEAD_SIZE = 256
# A row of angles is half cosines, then the sines. So many of a head's first elements turn.
_PLACES = Input("angles", "positions turned"), Input("positions", "...")
_NORMS = Input("norms", "rows size", prefix="Normed")  # the queries' scale, then the keys'
# With `interleaved` neighbours turn together, not the two halves of what turns.
_OPTIONS = EPSILON, Option("interleaved", False)
_SOURCES = Input("sources", "heads")  # which head of x goes there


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


def _rotated(
    g: Graph, given: Value, q_heads: Value, k_heads: Value, inputs: Inputs, attributes: Attributes
) -> Value:
    """`given` is `[rows, heads, size]` in float32."""
    heads, numbers = given, g.unsqueeze(g.count_to(g.length(given, 1)), 1)
    if "norms" in inputs:
        q_scale, k_scale = (g.op("Gather", inputs["norms"], g.constant(row)) for row in (0, 1))
        scales = g.op("Where", g.op("Less", numbers, q_heads), q_scale, k_scale)
        heads = g.op("Mul", unit_rms(g, heads, attributes), scales)
    is_q_or_k = g.op("Less", numbers, g.op("Add", q_heads, k_heads))
    return g.op("Where", is_q_or_k, _turned(g, heads, inputs, attributes), given)


def rotate(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    x, count = inputs["x"], g.length(inputs["sources"], 0)
    heads = g.reshape(g.cast(x, FLOAT), g.constant(-1), count, g.op("Div", g.length(x, -1), count))
    heads = g.op("Gather", heads, inputs["sources"], axis=1)
    q_heads, k_heads = (g.integer(attributes[option.name]) for option in HEAD_COUNTS)
    result = _rotated(g, heads, q_heads, k_heads, inputs, attributes)
    return [g.cast_like(g.op("Reshape", result, g.op("Shape", x)), x)]


def rotary_cached_attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    qkv, (k_heads, size) = inputs["qkv"], (g.length(inputs["k_cache"], axis) for axis in (1, 3))
    count = g.op("Div", g.length(qkv, 2), size)
    q_heads = g.op("Sub", count, g.op("Add", k_heads, k_heads))
    heads = g.reshape(g.cast(qkv, FLOAT), g.constant(-1), count, size)
    result = _rotated(g, heads, q_heads, k_heads, inputs, attributes)
    qkv = g.cast_like(g.op("Reshape", result, g.op("Shape", qkv)), qkv)
    return STACKED_CACHED_ATTENTION.lower(g, {**inputs, "qkv": qkv}, attributes)


ROTATE = Operator(
    "Rotate",
    (ROWS, *_PLACES, _SOURCES, _NORMS, *HEAD_COUNTS, *_OPTIONS, OVERLAPS),
    rotate,
    lambda shapes: [shapes["x"]],
)
# Its heads are in order, and all of one size.
ROTARY_CACHED_ATTENTION = Operator(
    "RotaryCachedAttention",
    (
        *(a for a in STACKED_CACHED_ATTENTION.arguments if a.name not in ("bias", "alibi_slopes")),
        *(*_PLACES, _NORMS, *_OPTIONS),
    ),
    rotary_cached_attention,
    STACKED_CACHED_ATTENTION.shapes,
    STACKED_CACHED_ATTENTION.outputs,
)

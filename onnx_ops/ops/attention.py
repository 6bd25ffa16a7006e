"""Attention over a padded batch, and what all the attention operators share."""

from collections.abc import Callable

from onnx_ops.graph.builder import BOOL, FLOAT, Attribute, Attributes, Graph, Ref, Value
from onnx_ops.ops.masks import BAND, all_of, band
from onnx_ops.ops.schema import BIAS, MASK, Input, Inputs, Operator, Option, Shape, Shapes
from onnx_ops.ops.softmax import mask_of, probabilities

HEADS_FIRST = (0, 1, 2, 3)
TOKENS_FIRST = (0, 2, 1, 3)  # its own inverse

PERM = Option("perm", HEADS_FIRST)
QKV = (
    Input("q", "batch heads queries size"),
    Input("k", "batch key_heads keys size"),
    Input("v", "batch key_heads keys value_size"),
)
# Every attention operator ends with these, so an argument for them all is one more line here.
SHARED: tuple[Input | Option, ...] = (
    Option("scale", 1.0),
    Option("default_scale", False),  # 1 / sqrt(size) in place of `scale`
    Option("softcap", 0.0),
)


def permuted(g: Graph, value: Value, perm: Attribute) -> Value:
    return value if perm == HEADS_FIRST else g.op("Transpose", value, perm=perm)


def _scale(g: Graph, q: Value, attributes: Attributes) -> Value:
    by_default = attributes["default_scale"]
    if by_default == 0:
        return g.real(attributes["scale"])
    if (size := g.size(q, 3)) is not None:
        default = g.real(max(size, 1) ** -0.5)
    else:
        head_size = g.cast(g.op("Max", g.length(q, 3), g.constant(1)), FLOAT)
        default = g.op("Div", g.real(1.0), g.op("Sqrt", head_size))
    if isinstance(by_default, Ref):
        return g.op(
            "Where", g.cast(g.integer(by_default), BOOL), default, g.real(attributes["scale"])
        )
    return default


def _capped(g: Graph, scores: Value, softcap: Attribute) -> Value:
    if softcap == 0:
        return scores
    cap = g.real(softcap)
    capped = g.op("Mul", g.op("Tanh", g.op("Div", scores, cap)), cap)
    if isinstance(softcap, Ref):
        return g.op("Where", g.op("Greater", cap, g.real(0.0)), capped, scores)
    return capped


def attend(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    visible: Callable[[Value], Value | None],
    inputs: Inputs,
    attributes: Attributes,
) -> Value:
    """Float32 attention. `visible(scores)` hides keys by position."""
    batch, heads, queries = (g.length(q, axis) for axis in range(3))
    ungrouped = g.size(q, 1) is not None and g.size(q, 1) == g.size(k, 1)

    def product(left: Value, right: Value) -> Value:
        """Query heads that share a key head become more rows, so K and V are not repeated."""
        if ungrouped:
            return g.op("MatMul", left, right)
        kv_heads = g.length(right, 1)
        rows = g.op("Div", g.op("Mul", heads, queries), g.op("Max", kv_heads, g.constant(1)))
        grouped = g.op("MatMul", g.reshape(left, batch, kv_heads, rows, g.length(left, 3)), right)
        return g.reshape(grouped, batch, heads, queries, g.length(right, 3))

    scores = product(g.cast(q, FLOAT), g.op("Transpose", g.cast(k, FLOAT), perm=(0, 1, 3, 2)))
    scores = _capped(g, g.op("Mul", scores, _scale(g, q, attributes)), attributes["softcap"])
    mask = all_of(g, mask_of(g, inputs), visible(scores))
    return product(probabilities(g, scores, mask, inputs.get("bias")), g.cast(v, FLOAT))


def attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    q, k, v = (permuted(g, inputs[name], attributes["perm"]) for name in "qkv")
    out = attend(g, q, k, v, lambda scores: band(g, scores, attributes), inputs, attributes)
    return [g.cast_like(permuted(g, out, attributes["perm"]), inputs["q"])]


def output_shapes(shapes: Shapes) -> list[Shape]:
    q, v = shapes["q"], shapes["v"]
    return [q and [*q[:-1], v[-1] if v else None]]


ATTENTION = Operator(
    "Attention", (*QKV, MASK, BIAS, PERM, *BAND, *SHARED), attention, output_shapes
)

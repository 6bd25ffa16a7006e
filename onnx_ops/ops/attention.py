"""Attention over a padded batch, and what all the attention operators share."""

import math
from collections.abc import Callable

import numpy as np

from onnx_ops.graph.builder import BOOL, FLOAT, Attribute, Attributes, Graph, Ref, Value
from onnx_ops.ops.masks import BAND, all_of, band, diagonal_of
from onnx_ops.ops.schema import BIAS, MASK, Input, Inputs, Operator, Option, Shape, Shapes
from onnx_ops.ops.softmax import SINKS, logits_of, mask_of, per_head, weights_of, with_column

HEADS_FIRST = (0, 1, 2, 3)
TOKENS_FIRST = (0, 2, 1, 3)  # its own inverse

PERM = Option("perm", HEADS_FIRST)
QKV = (
    Input("q", "batch heads queries size"),
    Input("k", "batch key_heads keys size"),
    Input("v", "batch key_heads keys value_size"),
)
HEAD_COUNTS = Option("q_heads", 0), Option("k_heads", 0)  # in a row of `q | k | v`
# Every attention operator ends with these, so an argument for them all is one more line here.
SHARED: tuple[Input | Option, ...] = (
    Option("scale", 1.0),
    Option("default_scale", False),  # 1 / sqrt(size) in place of `scale`
    Option("softcap", 0.0),
    SINKS,
    Input("alibi_slopes", "heads", prefix="Sloped", cast=FLOAT),
    Option("invariant", False),  # which only our kernels can keep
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


def _log_sum_exp(g: Graph, logits: Value, sinks: Value | None) -> Value:
    """Of each row, as a column. ReduceLogSumExp differs between runtimes on a row of -inf."""
    logits = with_column(g, logits, g.real(-math.inf) if sinks is None else per_head(g, sinks))
    pivot = g.op("Max", g.row_max(logits), g.real(float(np.finfo(np.float32).min)))
    sums = g.op("ReduceSum", g.op("Exp", g.op("Sub", logits, pivot)), g.constant([-1]))
    return g.op("Add", g.op("Log", sums), pivot)


def attend(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    visible: Callable[[Value], Value | None],
    positions: Callable[[], Value],
    inputs: Inputs,
    attributes: Attributes,
) -> list[Value]:
    """Float32 attention, and if it is asked for, the lse as a column.

    `visible(scores)` hides keys by position. `positions()` are the queries', as a column.
    """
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
    if "alibi_slopes" in inputs:
        steps = g.op("Sub", g.count_to(g.length(k, 2)), positions())
        distance = g.op("Abs", g.op("Cast", steps, to=FLOAT))
        scores = g.op("Sub", scores, g.op("Mul", distance, per_head(g, inputs["alibi_slopes"])))
    mask, sinks = all_of(g, mask_of(g, inputs), visible(scores)), inputs.get("sinks")
    logits = logits_of(g, scores, mask, inputs.get("bias"))
    out = product(weights_of(g, logits, sinks), g.cast(v, FLOAT))
    return [out, _log_sum_exp(g, logits, sinks)] if attributes.get("return_lse") else [out]


def attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    q, k, v = (permuted(g, inputs[name], attributes["perm"]) for name in "qkv")

    def positions() -> Value:
        queries = g.length(q, 2)
        first = diagonal_of(g, queries, g.length(k, 2), attributes["top_left"])
        return g.unsqueeze(g.op("Range", first, g.op("Add", first, queries), g.constant(1)), 1)

    out, *lse = attend(g, q, k, v, lambda s: band(g, s, attributes), positions, inputs, attributes)
    out = g.cast_like(permuted(g, out, attributes["perm"]), inputs["q"])
    return [out, *(g.squeeze(column, 3) for column in lse)]


def output_shapes(shapes: Shapes) -> list[Shape]:
    q, v = shapes["q"], shapes["v"]
    return [q and [*q[:-1], v[-1] if v else None]]


def with_lse(operator: Operator) -> Operator:
    """The same operator with one more output, whose shape `perm` does not change."""

    def shapes(given: Shapes) -> list[Shape]:
        q = given["q"]
        return [*operator.shapes(given), q and [None] * (len(q) - 1)]

    return Operator(
        f"{operator.base_name}WithLse",
        operator.arguments,
        lambda g, inputs, attributes: operator.lower(g, inputs, {**attributes, "return_lse": 1}),
        shapes,
        (*operator.outputs, "lse"),
    )


ATTENTION = Operator(
    "Attention", (*QKV, MASK, BIAS, PERM, *BAND, *SHARED), attention, output_shapes
)

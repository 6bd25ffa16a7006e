"""Attention with a cache, from q, k and v or from one tensor that stacks them."""

import math

from onnx_ops.graph.builder import FLOAT, INT64, Attributes, Graph, Value
from onnx_ops.ops.attention import PERM, QKV, SHARED, TOKENS_FIRST, attend, output_shapes, permuted
from onnx_ops.ops.masks import LEFT, band_around
from onnx_ops.ops.schema import BIAS, MASK, OVERLAPS, Input, Inputs, Operator, Shape, Shapes

_ARGUMENTS = (
    Input("k_cache", "batch key_heads capacity size", written=True),
    Input("v_cache", "batch key_heads capacity value_size", written=True),
    Input("lengths", "batch"),
    *(MASK, BIAS, LEFT, *SHARED),
)
_OUTPUTS = ("out", "k_present", "v_present")


def cached_attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    q, k, v = (permuted(g, inputs[name], attributes["perm"]) for name in "qkv")
    zero = g.constant(0)
    lengths = g.unsqueeze(g.cast(inputs["lengths"], INT64), 1, 2, 3)  # [batch, 1, 1, 1]
    steps, slots = g.count_to(g.length(q, 2)), g.count_to(g.length(inputs["k_cache"], 2))
    positions = g.op("Add", lengths, g.unsqueeze(steps, 1))  # [batch, 1, queries, 1]

    # Sizes are counted from the ranges: a shape used as data would need a copy to the GPU, which
    # a CUDA graph cannot capture.
    def count(items: Value) -> Value:
        ones = g.op("Cast", g.op("Equal", items, items), to=INT64)
        return g.op("ReduceSum", ones, keepdims=0)

    room = g.op("Sub", count(slots), count(steps))
    fits = g.op("Not", g.op("Or", g.op("Less", lengths, zero), g.op("Greater", lengths, room)))
    targets = g.op("Where", fits, positions, zero)

    def append(cache: Value, new: Value) -> Value:
        """A sequence that does not fit writes slot 0 back over itself."""
        index = g.op("Expand", targets, g.op("Shape", new))
        old = g.op("GatherElements", cache, index, axis=2)
        update = g.op("Where", fits, g.cast(new, FLOAT), g.cast(old, FLOAT))
        return g.op("ScatterElements", cache, index, g.cast_like(update, cache), axis=2)

    k_present, v_present = append(inputs["k_cache"], k), append(inputs["v_cache"], v)
    # Weight 0 times a stale NaN is NaN, so values past the end are deselected too.
    filled = g.op("Less", g.unsqueeze(slots, 1), g.op("Add", lengths, count(steps)))
    values = g.op("Where", filled, g.cast(v_present, FLOAT), g.real(0.0))

    visible = band_around(g, positions, slots, attributes["window_left"], 0)
    results = attend(
        g, q, k_present, values, lambda _: visible, lambda: positions, inputs, attributes
    )
    out, *lse = (g.op("Where", fits, result, g.real(math.nan)) for result in results)
    out = g.cast_like(permuted(g, out, attributes["perm"]), inputs["q"])
    return [out, k_present, v_present, *(g.squeeze(column, 3) for column in lse)]


def stacked_cached_attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    """The caches give the heads and sizes of k and v, and q is the rest."""
    qkv = inputs["qkv"]
    batch, tokens, width = (g.length(qkv, axis) for axis in range(3))
    kv_heads = g.length(inputs["k_cache"], 1)
    size, v_size = (g.length(inputs[cache], 3) for cache in ("k_cache", "v_cache"))
    k_width, v_width = (g.op("Mul", kv_heads, n) for n in (size, v_size))
    q_width = g.op("Sub", width, g.op("Add", k_width, v_width))
    heads = g.op("Div", q_width, size)
    q, k, v = g.node("Split", [qkv, g.shape(q_width, k_width, v_width)], {"axis": 2}, outputs=3)
    parts = {
        "q": g.reshape(q, batch, tokens, heads, size),
        "k": g.reshape(k, batch, tokens, kv_heads, size),
        "v": g.reshape(v, batch, tokens, kv_heads, v_size),
    }
    out, *presents = cached_attention(g, {**inputs, **parts}, {**attributes, "perm": TOKENS_FIRST})
    return [g.reshape(out, batch, tokens, g.op("Mul", heads, v_size)), *presents]


def _shapes(shapes: Shapes) -> list[Shape]:
    if "qkv" in shapes:
        shapes = {**shapes, "q": shapes["qkv"], "v": None}
    return [*output_shapes(shapes), shapes["k_cache"], shapes["v_cache"]]


CACHED_ATTENTION = Operator(
    "CachedAttention", (*QKV, PERM, *_ARGUMENTS), cached_attention, _shapes, _OUTPUTS
)
_QKV = Input("qkv", "batch queries width")
STACKED_CACHED_ATTENTION = Operator(
    "StackedCachedAttention",
    (_QKV, *_ARGUMENTS, OVERLAPS),
    stacked_cached_attention,
    _shapes,
    _OUTPUTS,
)

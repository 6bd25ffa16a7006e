"""Attention: padded, packed and with a cache."""

import math
from collections.abc import Callable, Mapping

from onnx_ops.graph.builder import BOOL, FLOAT, INT64, Attribute, Attributes, Graph, Ref, Value
from onnx_ops.ops.masks import all_of, band, band_around
from onnx_ops.ops.packing import Padding
from onnx_ops.ops.softmax import mask_of, probabilities

HEADS_FIRST = (0, 1, 2, 3)
TOKENS_FIRST = (0, 2, 1, 3)  # its own inverse


def _permuted(g: Graph, value: Value, perm: Attribute) -> Value:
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


def _attend(
    g: Graph,
    q: Value,
    k: Value,
    v: Value,
    visible: Callable[[Value], Value | None],
    inputs: Mapping[str, Value],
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


def attention(g: Graph, inputs: Mapping[str, Value], attributes: Attributes) -> list[Value]:
    q, k, v = (_permuted(g, inputs[name], attributes["perm"]) for name in "qkv")
    out = _attend(g, q, k, v, lambda scores: band(g, scores, attributes), inputs, attributes)
    return [g.cast_like(_permuted(g, out, attributes["perm"]), inputs["q"])]


def packed_attention(g: Graph, inputs: Mapping[str, Value], attributes: Attributes) -> list[Value]:
    """Pads each sequence to the longest, so the scores take batch * longest^2, not tokens^2."""
    queries, keys = (Padding(g, inputs[f"cu_seqlens_{x}"], g.length(inputs[x], 0)) for x in "qk")
    q, k, v = (
        grid.pad(g.cast(inputs[name], FLOAT))
        for grid, name in ((queries, "q"), (keys, "k"), (keys, "v"))
    )
    positions = g.op("Add", queries.positions, g.op("Sub", keys.lengths, queries.lengths))
    in_band = band_around(
        g,
        g.unsqueeze(positions, 1, 3),
        keys.positions,
        attributes["window_left"],
        attributes["window_right"],
    )
    visible = all_of(g, g.unsqueeze(keys.is_real, 1, 2), in_band)
    out = _attend(g, q, k, v, lambda _: visible, inputs, attributes)
    return [g.cast_like(queries.pack(out), inputs["q"])]


def cached_attention(g: Graph, inputs: Mapping[str, Value], attributes: Attributes) -> list[Value]:
    q, k, v = (_permuted(g, inputs[name], attributes["perm"]) for name in "qkv")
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
    out = _attend(g, q, k_present, values, lambda _: visible, inputs, attributes)
    out = _permuted(g, g.op("Where", fits, out, g.real(math.nan)), attributes["perm"])
    return [g.cast_like(out, inputs["q"]), k_present, v_present]


def stacked_cached_attention(
    g: Graph, inputs: Mapping[str, Value], attributes: Attributes
) -> list[Value]:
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

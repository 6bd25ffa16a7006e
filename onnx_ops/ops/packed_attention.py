"""Attention within each sequence of a batch that has no padding."""

import math

from onnx_ops.graph.builder import FLOAT, Attributes, Graph, Value
from onnx_ops.ops.attention import HEAD_COUNTS, SHARED, attend, output_shapes
from onnx_ops.ops.masks import LEFT, RIGHT, all_of, band_around
from onnx_ops.ops.packing import Padding
from onnx_ops.ops.schema import Input, Inputs, Operator

_INPUTS = (
    Input("q", "tokens heads size"),
    Input("k", "key_tokens key_heads size"),
    Input("v", "key_tokens key_heads value_size"),
    Input("cu_seqlens_q", "offsets"),
    Input("cu_seqlens_k", "offsets"),
)


def packed_results(g: Graph, queries: Padding, results: list[Value], inputs: Inputs) -> list[Value]:
    """What `attend` gave, with the tokens end to end. The rows after them see no key."""
    packed = [g.cast_like(queries.pack(results[0]), inputs["q"])]
    for lse in results[1:]:
        has_sinks = "sinks" in inputs
        empty = g.unsqueeze(g.cast(inputs["sinks"], FLOAT), 1) if has_sinks else g.real(-math.inf)
        packed.append(g.squeeze(queries.pack(lse, empty), 2))
    return packed


def packed_attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    """Pads each sequence to the longest, so the scores take batch * longest^2, not tokens^2."""
    queries, keys = (Padding(g, inputs[f"cu_seqlens_{x}"], g.length(inputs[x], 0)) for x in "qk")
    q, k, v = (
        grid.pad(g.cast(inputs[name], FLOAT))
        for grid, name in ((queries, "q"), (keys, "k"), (keys, "v"))
    )
    positions = g.op("Add", queries.positions, g.op("Sub", keys.lengths, queries.lengths))
    positions = g.unsqueeze(positions, 1, 3)
    left, right = attributes["window_left"], attributes["window_right"]
    in_band = band_around(g, positions, keys.positions, left, right)
    visible = all_of(g, g.unsqueeze(keys.is_real, 1, 2), in_band)
    results = attend(g, q, k, v, lambda _: visible, lambda: positions, inputs, attributes)
    return packed_results(g, queries, results, inputs)


def stacked_packed_attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    """From `[1, tokens, q | k | v]` to `[1, tokens, width]`. All heads have one size."""
    qkv, tokens = inputs["qkv"], g.length(inputs["qkv"], 1)
    q_heads, k_heads = (g.integer(attributes[option.name]) for option in HEAD_COUNTS)
    count = g.op("Add", q_heads, g.op("Add", k_heads, k_heads))
    size = g.op("Div", g.length(qkv, 2), count)
    heads = g.reshape(qkv, tokens, count, size), g.shape(q_heads, k_heads, k_heads)
    parts = dict(zip("qkv", g.node("Split", heads, {"axis": 1}, outputs=3), strict=True))
    (out,) = packed_attention(g, {**inputs, **parts}, attributes)
    return [g.reshape(out, g.constant(1), tokens, g.op("Mul", q_heads, size))]


PACKED_ATTENTION = Operator(
    "PackedAttention", (*_INPUTS, LEFT, RIGHT, *SHARED), packed_attention, output_shapes
)
STACKED_PACKED_ATTENTION = Operator(
    "StackedPackedAttention",
    (Input("qkv", "one tokens width"), *_INPUTS[3:], *HEAD_COUNTS, LEFT, RIGHT, *SHARED),
    stacked_packed_attention,
    lambda shapes: [shapes["qkv"] and [*shapes["qkv"][:2], None]],
)

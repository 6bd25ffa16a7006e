"""Attention within each sequence of a batch that has no padding."""

from onnx_ops.graph.builder import FLOAT, Attributes, Graph, Value
from onnx_ops.ops.attention import SHARED, attend, output_shapes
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


def packed_attention(g: Graph, inputs: Inputs, attributes: Attributes) -> list[Value]:
    """Pads each sequence to the longest, so the scores take batch * longest^2, not tokens^2."""
    queries, keys = (Padding(g, inputs[f"cu_seqlens_{x}"], g.length(inputs[x], 0)) for x in "qk")
    q, k, v = (
        grid.pad(g.cast(inputs[name], FLOAT))
        for grid, name in ((queries, "q"), (keys, "k"), (keys, "v"))
    )
    positions = g.op("Add", queries.positions, g.op("Sub", keys.lengths, queries.lengths))
    left, right = attributes["window_left"], attributes["window_right"]
    in_band = band_around(g, g.unsqueeze(positions, 1, 3), keys.positions, left, right)
    visible = all_of(g, g.unsqueeze(keys.is_real, 1, 2), in_band)
    out = attend(g, q, k, v, lambda _: visible, inputs, attributes)
    return [g.cast_like(queries.pack(out), inputs["q"])]


PACKED_ATTENTION = Operator(
    "PackedAttention", (*_INPUTS, LEFT, RIGHT, *SHARED), packed_attention, output_shapes
)

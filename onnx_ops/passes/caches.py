"""The check that an exported model hands on every cache that it updates."""

import onnx_ir as ir

from onnx_ops.ops.functions import fused_nodes
from onnx_ops.ops.table import DOMAIN, VARIANTS

CACHE_RULE = (
    "to export cached_attention or paged_attention, make each cache an input of forward of its "
    "own, not a view or a buffer, and return it; otherwise the exported model would go on using a "
    "stale cache"
)


def is_cached_attention(node: ir.Node) -> bool:
    """Whether its cache is contiguous or in pages."""
    is_ours = node.domain == DOMAIN and node.op_type in VARIANTS
    return is_ours and bool(VARIANTS[node.op_type][0].caches)


def _is_returned(present: ir.Value) -> bool:
    return present.is_graph_output() or any(
        _is_returned(node.outputs[0]) if node.op_type == "Identity" else is_cached_attention(node)
        for node in present.consumers()
    )


def check_caches_are_returned(model: ir.Model) -> None:
    for node in filter(is_cached_attention, fused_nodes(model)):
        count = len(VARIANTS[node.op_type][0].caches)
        presents = node.outputs[1 : 1 + count]
        if len(presents) != count or not all(map(_is_returned, presents)):
            raise ValueError(f"forward does not return a cache that it updates: {CACHE_RULE}")

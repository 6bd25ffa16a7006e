"""Passes over a freshly exported model that holds fused nodes."""

import onnx_ir as ir

from onnx_ops.functions import fused_nodes
from onnx_ops.lowering.attention import HEADS_FIRST, TOKENS_FIRST
from onnx_ops.operators import CACHED_ATTENTION, DOMAIN

CACHE_RULE = (
    "to export cached_attention, make each cache an input of forward of its own, not a view or a "
    "buffer, and return it; otherwise the exported model would go on using a stale cache"
)


def _swaps_heads_and_tokens(node: ir.Node | None) -> bool:
    if node is None or (node.domain, node.op_type) != ("", "Transpose"):
        return False
    return tuple(node.attributes.get_ints("perm", ())) == TOKENS_FIRST


def absorb_transposes(model: ir.Model) -> None:
    """Lets attention read and write `[batch, tokens, heads, size]` where the model has that.

    PyTorch's four transposes around attention are views; in ONNX each would be a copy.
    """
    for node in fused_nodes(model):
        if tuple(node.attributes.get_ints("perm", ())) != HEADS_FIRST or node.graph is None:
            continue
        out = node.outputs[0]
        before = [value.producer() for value in node.inputs[:3] if value is not None]
        after = list(out.consumers())
        if out.is_graph_output() or len(after) != 1 or after[0].graph is not node.graph:
            continue
        if not all(map(_swaps_heads_and_tokens, before + after)):
            continue
        node.attributes["perm"] = ir.AttrInt64s("perm", TOKENS_FIRST)
        for index, transpose in enumerate(before):
            assert transpose is not None
            node.replace_input_with(index, transpose.inputs[0])
            result = transpose.outputs[0]
            if not result.uses() and not result.is_graph_output() and transpose.graph is not None:
                transpose.graph.remove(transpose, safe=True)
        result = after[0].outputs[0]
        result.replace_all_uses_with(out, replace_graph_outputs=True)
        node.graph.remove(after[0], safe=True)
        out.name, out.shape = result.name, result.shape


def _is_cached_attention(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type.endswith(CACHED_ATTENTION.base_name)


def _is_returned(present: ir.Value) -> bool:
    return present.is_graph_output() or any(
        _is_returned(node.outputs[0]) if node.op_type == "Identity" else _is_cached_attention(node)
        for node in present.consumers()
    )


def check_caches_are_returned(model: ir.Model) -> None:
    for node in filter(_is_cached_attention, fused_nodes(model)):
        presents = node.outputs[1:]
        if len(presents) != 2 or not all(map(_is_returned, presents)):
            raise ValueError(f"forward does not return a cache that it updates: {CACHE_RULE}")

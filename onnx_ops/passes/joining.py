"""Lets attention rotate q and k as it appends to its cache, which saves a launch a layer."""

import re

import onnx_ir as ir

from onnx_ops.graph.patterns import replace
from onnx_ops.ops.table import DOMAIN
from onnx_ops.passes.parts import is_private

_ATTENTION = re.compile("(Masked)?(Sunk)?Stacked(CachedAttention|PagedAttention)")


def join_rotations(graph: ir.Graph) -> None:
    """Where `Rotate` keeps the heads in their order, and values are as wide as keys."""
    for node in list(graph):
        found = _ATTENTION.fullmatch(node.op_type) if node.domain == DOMAIN else None
        if not found or not (rotate := _rotation_before(node)):
            continue
        *prefixes, base = found.groups("")
        x, angles, positions, _, *norms = rotate.inputs
        required = len(node.inputs) - sum(map(bool, prefixes))
        attributes = {**node.attributes}
        attributes |= {name: rotate.attributes[name] for name in ("epsilon", "interleaved")}
        if not rotate.attributes.get_int("overlaps"):
            attributes.pop("overlaps", None)
        joined = ir.Node(
            DOMAIN,
            "".join([*prefixes, "Normed" * len(norms), "Rotary", base]),
            [x, *node.inputs[1:required], angles, positions, *node.inputs[required:], *norms],
            attributes,
            num_outputs=len(node.outputs),
        )
        replace(node, joined, node.outputs)
        graph.remove([node, rotate], safe=True)


def _rotation_before(attention: ir.Node) -> ir.Node | None:
    qkv, *caches = attention.inputs[:3]
    node = qkv.producer() if qkv and is_private(qkv) else None
    if node is None or node.domain != DOMAIN or not node.op_type.endswith("Rotate"):
        return None
    sources = node.inputs[3].const_value if node.inputs[3] else None
    is_in_order = sources is not None and sources.numpy().tolist() == [*range(sources.size)]
    k_size, v_size = (cache.shape[3] if cache and cache.shape else None for cache in caches)
    return node if is_in_order and isinstance(k_size, int) and k_size == v_size else None
